"""From timings to the fewest records that are within noise of the best."""

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cake_jit.routing.record import MAX_SIZE, Record, winners

LEAST_NOISE = 0.005
# A change must gain this much more than it takes to tie, so that a second run undoes nothing.
LEAST_GAIN, GAIN_OVER_NOISE = 0.02, 2


class Point(NamedTuple):
    """The timings at one size. Programs are named by their hashes."""

    size: int
    times: Mapping[str, float]
    noise: float  # relative
    incumbent: str

    def regret(self, program: str) -> float:
        return self.times.get(program, math.inf) / min(self.times.values()) - 1

    def is_near_best(self, program: str) -> bool:
        return self.regret(program) <= max(self.noise, LEAST_NOISE)

    @property
    def is_worth_changing(self) -> bool:
        return self.regret(self.incumbent) > max(GAIN_OVER_NOISE * self.noise, LEAST_GAIN)


class Choice(NamedTuple):
    min_size: int
    max_size: int
    program: str


def cover(points: Sequence[Point], changing: Sequence[bool]) -> list[Choice]:
    """Covers the points that are changing, in order of size, and no other measured point."""
    best: dict[int, tuple[int, float, list[Choice]]] = {len(points): (0, 0.0, [])}
    for first in reversed(range(len(points))):
        if not changing[first]:
            best[first] = best[first + 1]
            continue
        options = []
        for program in points[first].times:
            regret = 0.0
            for last in range(first, len(points)):
                point = points[last]
                if not (
                    point.is_near_best(program) and (changing[last] or program == point.incumbent)
                ):
                    break
                regret += point.regret(program)
                count, later_regret, later = best[last + 1]
                choice = Choice(points[first].size, point.size, program)
                options.append((count + 1, regret + later_regret, [choice, *later]))
        best[first] = min(options)
    return best[0][2]


def widen(choices: Sequence[Choice], sizes: Sequence[int]) -> list[Choice]:
    """Stretches each choice halfway to the neighbouring measured sizes, or to the ends."""

    def threshold(below: int, above: int) -> int:
        power = 1 << round(math.log2(max(1, below) * above) / 2)
        return power if below < power <= above else above

    starts = [0, *map(threshold, sizes, sizes[1:]), MAX_SIZE + 1]
    return [
        Choice(starts[sizes.index(low)], starts[sizes.index(high) + 1] - 1, program)
        for low, high, program in choices
    ]


def paint(
    old: Sequence[Record],
    new: Sequence[Record],
    others: Sequence[Record],
    rivals: Sequence[Record] = (),
    bystanders: Sequence[Record] = (),
) -> list[Record]:
    """Records that route as `new` does wherever it applies, and elsewhere as `old` did.

    `others` stay in the layer. One that starts inside a record would outrank it, so that record
    is repeated from there, or from the next size if it would not win there.

    `rivals` and `bystanders` stay too, but admit only some of the options that `new` does. Rivals
    are outranked where `new` applies. Bystanders are only kept from a tie.
    """
    staying = set(map(id, others))
    pieces: list[Record] = []
    for start, end, record in winners([new, [*old, *others]]):
        if record is None or id(record) in staying:
            continue
        if pieces and pieces[-1].max_size == start - 1 and pieces[-1].way == record.way:
            start = pieces.pop().min_size
        pieces.append(record._replace(min_size=start, max_size=end))
    outranking = [
        *others,
        *(r for r in rivals if any(each.min_size <= r.min_size <= each.max_size for each in new)),
    ]
    rank = bool(new[0].when)
    taken = {each.min_size for each in outranking if bool(each.when) >= rank}
    taken |= {each.min_size for each in [*rivals, *bystanders] if bool(each.when) == rank}
    thresholds = sorted(each.min_size for each in outranking)
    records = []
    for piece in pieces:
        first, last = (bisect.bisect(thresholds, size) for size in (piece.min_size, piece.max_size))
        starts, start = set(), piece.min_size
        for threshold in [piece.min_size, *thresholds[first:last]]:
            start = max(start, threshold)
            while start in taken and start < piece.max_size:
                start += 1
            starts.add(start)
        records += [piece._replace(min_size=start) for start in sorted(starts)]
    # A record needs no max_size if later ones take over from there to the end.
    covered_from = MAX_SIZE + 1
    for index, record in reversed(list(enumerate(records))):
        if record.max_size + 1 >= covered_from:
            records[index], covered_from = record._replace(max_size=MAX_SIZE), record.min_size
    return records
