"""From timings to the fewest records that are within noise of the best."""

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cake_jit.routing.record import MAX_SIZE, Implementation, Record, winners

LEAST_NOISE = 0.005
# A change must gain this much more than it takes to tie, so that a second run undoes nothing.
LEAST_GAIN, GAIN_OVER_NOISE = 0.02, 2


class Point(NamedTuple):
    """The timings at one size, or the worst of those in the octave that ends at it."""

    size: int
    times: Mapping[Implementation, float]
    noise: float  # relative
    incumbent: Implementation
    beaten: bool = False  # in a final and a rematch

    def regret(self, candidate: Implementation) -> float:
        return self.times.get(candidate, math.inf) / min(self.times.values()) - 1

    def is_near_best(self, candidate: Implementation) -> bool:
        return self.regret(candidate) <= max(self.noise, LEAST_NOISE)

    @property
    def is_worth_changing(self) -> bool:
        return self.regret(self.incumbent) > max(GAIN_OVER_NOISE * self.noise, LEAST_GAIN)


class Choice(NamedTuple):
    min_size: int
    max_size: int
    candidate: Implementation


class Neighbours(NamedTuple):
    """The records that stay in the layer, by which of the new records' calls they admit."""

    general: list[Record]  # all
    rivals: list[Record]  # some, and of those some were measured
    bystanders: list[Record]  # only some that were not measured


def worst_case(timings: Sequence[Mapping[Implementation, float]]) -> dict[Implementation, float]:
    """Each candidate's largest time, over some shapes, relative to the fastest at that shape."""
    return {
        each: max(times[each] / min(times.values()) for times in timings) for each in timings[0]
    }


def cover(points: Sequence[Point], changing: Sequence[bool]) -> list[Choice]:
    """Covers the points that are changing, in order of size, and no other measured point."""
    best: dict[int, tuple[int, float, list[Choice]]] = {len(points): (0, 0.0, [])}
    for first in reversed(range(len(points))):
        if not changing[first]:
            best[first] = best[first + 1]
            continue
        options = []
        for candidate in points[first].times:
            regret = 0.0
            for last in range(first, len(points)):
                point = points[last]
                is_allowed = changing[last] or candidate == point.incumbent
                if not is_allowed or not point.is_near_best(candidate):
                    break
                regret += point.regret(candidate)
                count, later_regret, later = best[last + 1]
                choice = Choice(points[first].size, point.size, candidate)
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
        Choice(starts[sizes.index(low)], starts[sizes.index(high) + 1] - 1, candidate)
        for low, high, candidate in choices
    ]


def overlay(old: Sequence[Record], new: Sequence[Record], neighbours: Neighbours) -> list[Record]:
    """Records that route as `new` does wherever it applies, and elsewhere as `old` did.

    A general neighbour that starts inside a record would outrank it, so that record is repeated
    from there, or from the next size if it would not win there. Rivals are outranked likewise
    where `new` applies. Bystanders are only kept from a tie.
    """
    general, rivals, bystanders = neighbours
    staying = set(map(id, general))
    pieces: list[Record] = []
    for start, end, record in winners([new, [*old, *general]]):
        if record is None or id(record) in staying:
            continue
        last = pieces[-1] if pieces and pieces[-1].max_size == start - 1 else None
        if last and (last.params, last.use) == (record.params, record.use):
            start = pieces.pop().min_size
        pieces.append(record._replace(min_size=start, max_size=end))
    outranking = general + [
        r for r in rivals if any(n.overlaps(r.min_size, r.min_size) for n in new)
    ]
    has_when = bool(new[0].when)
    taken = {each.min_size for each in outranking if each.when or not has_when}
    taken |= {each.min_size for each in rivals + bystanders if bool(each.when) == has_when}
    thresholds = sorted(each.min_size for each in outranking)
    records = []
    for piece in pieces:
        inside = slice(*(bisect.bisect(thresholds, n) for n in (piece.min_size, piece.max_size)))
        starts, start = set(), piece.min_size
        for threshold in [piece.min_size, *thresholds[inside]]:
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
