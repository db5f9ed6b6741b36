"""How a record's `device` is matched against a GPU's name, such as "NVIDIA H100 80GB HBM3"."""

import fnmatch
import functools
import re


def parse(value: object, name: str) -> str:
    """Reads a GPU's name, or a pattern for one."""
    text = " ".join(value.split()) if isinstance(value, str) else ""
    if not text or not text.isprintable() or re.fullmatch(r"cpu|cuda(:\d+)?", text):
        raise ValueError(f'{name} must be text that names a GPU model, like "H200", got {value!r}')
    return text


@functools.lru_cache(1024)
def matches(pattern: str, gpu: str) -> bool:
    """Whether some run of whole words matches, in any case. Spaces and hyphens part the words."""
    pattern, gpu = pattern.lower(), gpu.lower()
    words = list(re.finditer(r"[^\s-]+", gpu))
    runs = (gpu[first.start() : last.end()] for i, first in enumerate(words) for last in words[i:])
    return any(fnmatch.fnmatchcase(run, pattern) for run in runs)


@functools.lru_cache(1024)
def rank(pattern: str) -> tuple[int, str]:
    """The lowest wins: the most characters that are no wildcards, then the first in order."""
    return -len(re.sub(r"\[[^\[\]]+\]|[*?]", "", pattern)), pattern.lower()


def model_of(gpu: str) -> str:
    return gpu.removeprefix("NVIDIA ")
