"""Shapes as they come: the widths of real models, with a seeded draw of ragged token counts."""

import itertools
import random
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cake_jit.ops.workload import Shape

# The hidden and intermediate widths of dense models.
LAYERS: list[Shape] = [
    (896, 4864),  # Qwen2.5 0.5B
    (1024, 3072),  # Qwen3 0.6B
    (1536, 8960),  # Qwen2.5 1.5B
    (2048, 8192),  # Llama 3.2 1B
    (2304, 9216),  # Gemma 2 2B
    (2560, 9728),  # Qwen3 4B
    (3584, 18944),  # Qwen2.5 7B
    (4096, 11008),  # Llama 2 7B
    (4096, 14336),  # Llama 3 8B, Mistral 7B
    (5120, 13824),  # Qwen2.5 14B
    (5376, 21504),  # Gemma 3 27B
]
_EXPERTS = [(2048, 768), (2880, 2880), (7168, 2048)]  # Qwen3 30B-A3B, gpt-oss, DeepSeek V3
_LARGE = [(8192, 28672), (12288, 28672), (16384, 53248)]  # Llama 70B, Mistral Large 2, Llama 405B
HIDDEN = sorted({hidden for hidden, _ in [*LAYERS, *_EXPERTS, *_LARGE]})
INTERMEDIATE = sorted({width for _, width in [*LAYERS, *_EXPERTS, *_LARGE]})
# Llama 2, Mistral 0.3, GPT-2, DeepSeek V2, Llama 3, DeepSeek V3, Qwen3, gpt-oss, Gemma 2 and 3.
VOCABULARIES = [32000, 32768, 50257, 102400, 128256, 129280, 151936, 201088, 256000, 262144]

DECODE_ROWS = 128  # the most that count as decode
LEAST_ELEMENTS, MOST_ELEMENTS = 2**24, 2**28

_HELD_OUT_SHAPES = 24
_TUNING_MULTIPLES = (16, 1)  # of the tokens in each octave: a padded batch, and any
_TRIES = 32  # widths for each shape, and token counts for each width


class _Tokens(NamedTuple):
    """The token counts that may go before some widths."""

    fewest: int
    most: int
    widths: Shape


class Draw(NamedTuple):
    """Two shapes in each octave of sizes for tuning, or 24 in all that are held out of it.

    A shape's checksum says which of the two draws may have it, so they never share one.
    """

    held_out: bool = False
    multiple: int = 1  # of the token counts that are held out

    def by_elements(
        self, widths: Sequence[int], least: int = LEAST_ELEMENTS, most: int = MOST_ELEMENTS
    ) -> list[Shape]:
        """Tokens x width, for a form whose size is their product, from above `least` to `most`."""
        return self._take(
            [_Tokens(low // each + 1, high // each, (each,)) for each in widths]
            for low, high in _octaves(least, most)
        )

    def by_width(self, widths: Sequence[int], decode: bool = False) -> list[Shape]:
        """Tokens x width, for a form whose size is the width: for prefill, or else for decode."""

        def tokens(width: int) -> _Tokens:
            if decode:
                return _Tokens(1, DECODE_ROWS, (width,))
            fewest = max(LEAST_ELEMENTS // width, DECODE_ROWS) + 1
            return _Tokens(fewest, MOST_ELEMENTS // width, (width,))

        octaves = itertools.groupby(sorted(widths), octave_of)
        return self._take(list(map(tokens, octave)) for _, octave in octaves)

    def by_tokens(self, layers: Sequence[Shape], least: int, most: int) -> list[Shape]:
        """Tokens x a layer's widths, for a form whose size is the tokens, above `least`."""
        return self._take(
            [_Tokens(low + 1, high, each) for each in layers] for low, high in _octaves(least, most)
        )

    def _take(self, octaves: Iterator[list[_Tokens]]) -> list[Shape]:
        """Within an octave the widths take turns, so that few shapes have many of them."""
        generator, shapes = random.Random(self.held_out), list[Shape]()
        turns = [itertools.cycle(generator.sample(each, len(each))) for each in octaves]

        def add(choices: Iterator[_Tokens], multiple: int) -> bool:
            for fewest, most, widths in itertools.islice(choices, _TRIES):
                if counts := range(fewest + -fewest % multiple, most + 1, multiple):
                    for tokens in generator.choices(counts, k=_TRIES):
                        shape = (tokens, *widths)
                        if _is_held_out(shape) == self.held_out and shape not in shapes:
                            shapes.append(shape)
                            return True
            return False

        if self.held_out:
            for choices in turns * _HELD_OUT_SHAPES:
                if len(shapes) < _HELD_OUT_SHAPES:
                    add(choices, self.multiple)
        else:
            for choices, multiple in itertools.product(turns, _TUNING_MULTIPLES):
                if not add(choices, multiple):  # few tokens have no such multiple
                    add(choices, 1)
        return shapes


def _is_held_out(shape: Shape) -> bool:
    return zlib.crc32(repr(shape).encode()) % 2 == 1


def octave_of(size: int) -> tuple[int, int]:
    """The sizes from above one power of two up to the next, both inclusive."""
    last = 1 << (size - 1).bit_length() if size else 0
    return min(last // 2 + 1, last), last


def _octaves(least: int, most: int) -> Iterator[tuple[int, int]]:
    while least < most:
        last = min(octave_of(least + 1)[1], most)
        yield least, last
        least = last
