"""Finds a form's fastest programs at some shapes.

Heats time every candidate a few times. The best few of each shape then meet the routed program in a
final at every shape. Before that program counts as beaten, it must lose a rematch too.
PyTorch's way enters like a program whose hash is "torch", but is neither built nor judged.
"""

import dataclasses
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from cake_jit.errors import CakeJitError, RouteError
from cake_jit.jit import cache
from cake_jit.jit.build import try_build
from cake_jit.jit.program import Program
from cake_jit.ops.workload import Shape, spell_shape
from cake_jit.routing.devices import target_of
from cake_jit.routing.dispatch import bind
from cake_jit.routing.record import TORCH
from cake_jit.routing.table import Table
from cake_jit.tuning import bench, race
from cake_jit.tuning.cover import Point
from cake_jit.tuning.journal import Journal
from cake_jit.tuning.ledger import Measurement
from cake_jit.tuning.race import Entrant, name_of
from cake_jit.tuning.subject import Subject, is_out_of_memory

_HEAT_ROUNDS, _FINALISTS_PER_SHAPE = 3, 5
_BUILD_BATCH = 128
_LARGEST_REFERENCE = 2**23  # beyond this size, the routed program's bytes stand in, if exact


@dataclass
class Result:
    programs: dict[str, Entrant] = field(default_factory=dict)  # all that entered, by hash
    rejected: dict[str, str] = field(default_factory=dict)  # why, by hash
    skipped: list[Shape] = field(default_factory=list)  # for want of memory
    points: list[Point] = field(default_factory=list)  # in order of size
    beaten: list[bool] = field(default_factory=list)  # for each point
    measurements: list[Measurement] = field(default_factory=list)  # of every finalist


@dataclass
class _Event:
    shape: Shape
    size: int
    entrants: list[str]  # the routed program first
    rounds: int = 0


class Tuner:
    def __init__(
        self, subject: Subject, table: Table, journal: Journal, say: Callable[[str], None]
    ) -> None:
        self._subject, self._table, self._journal, self._say = subject, table, journal, say
        self._device, self._target = subject.device, target_of(subject.device)
        self._result = Result()

    def run(self, shapes: Sequence[Shape]) -> Result:
        events = sorted(filter(None, map(self._enter, shapes)), key=lambda event: event.size)
        self._qualify({event.entrants[0] for event in events})
        finalists = {event.entrants[0] for event in events}
        for event in events:
            finalists.update(self._run_heat(event))
        for size in dict.fromkeys(event.size for event in events):
            self._run_final([event for event in events if event.size == size], finalists)
        return self._result

    def _enter(self, shape: Shape) -> _Event | None:
        spans = self._table.spans(self._subject.form, self._target.arch, self._subject.options)
        try:
            workload = self._subject.workload(shape)
            routed = spans.at(workload.size).program
            if workload.torch or routed is None:
                self._subject.check_torch(workload)
            # Tuning also holds a copy of the outputs and the floor's buffers.
            workload.outputs[0].new_empty(
                2 * workload.bytes_moved // workload.outputs[0].element_size()
            )
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._result.skipped.append(shape)
            return None
        entrants = [routed, *self._subject.candidates(workload.size)]
        entrants += [None] if workload.torch else []
        self._result.programs |= {name_of(each): each for each in entrants}
        return _Event(shape, workload.size, list(dict.fromkeys(map(name_of, entrants))))

    def _qualify(self, routed: set[str]) -> None:
        hashes = sorted(self._result.programs.keys() - {TORCH})
        for start in range(0, len(hashes), _BUILD_BATCH):
            batch = hashes[start : start + _BUILD_BATCH]
            self._result.rejected |= self._step("build", (), batch, self._build_and_check)
        self._require(routed)

    def _run_heat(self, event: _Event) -> list[str]:
        heat = self._step("heat", event.shape, self._sound(event.entrants), self._heat)
        self._result.rejected |= heat["rejected"]
        self._require(event.entrants[:1])
        event.rounds = race.rounds_for(min(heat["times"].values()), self._device)
        return sorted(heat["times"], key=heat["times"].get)[:_FINALISTS_PER_SHAPE]

    def _run_final(self, events: list[_Event], finalists: set[str]) -> None:
        """Routes know only the size, so shapes of one size are judged together."""
        finalists = finalists.intersection(*(event.entrants for event in events))
        hashes = [each for each in self._sound(events[0].entrants) if each in finalists]
        point, measurements = self._contest("final", events, hashes)
        beaten = point.is_worth_changing
        if beaten:
            pair = [point.incumbent, min(point.times, key=point.times.__getitem__)]
            beaten = self._contest("rematch", events, pair)[0].is_worth_changing
        self._result.points.append(point)
        self._result.beaten.append(beaten)
        self._result.measurements += measurements

    def _contest(
        self, name: str, events: list[_Event], hashes: list[str]
    ) -> tuple[Point, list[Measurement]]:
        races = [self._step(name, each.shape, hashes, self._race, each.rounds) for each in events]
        measurements = [Measurement(**fields) for each in races for fields in each["measurements"]]
        times = {
            hash: statistics.geometric_mean(
                m.microseconds for m in measurements if m.entrant == hash
            )
            for hash in hashes
        }
        return Point(
            events[0].size, times, max(each["noise"] for each in races), hashes[0]
        ), measurements

    def _sound(self, hashes: Iterable[str]) -> list[str]:
        return [each for each in hashes if each not in self._result.rejected]

    def _require(self, routed: Iterable[str]) -> None:
        for hash in routed:
            if reason := self._result.rejected.get(hash):
                raise CakeJitError(f"the routed program of {self._subject.form}, {hash}, {reason}")

    # Steps. Each returns what JSON can hold, and is not repeated when a run resumes.

    def _step(
        self, name: str, shape: Shape, hashes: list[str], compute: Callable[..., Any], *more: int
    ) -> Any:
        def announced() -> Any:
            where = f" at {spell_shape(shape)}" if shape else ""
            self._say(f"{self._subject.form}: {name} of {len(hashes)} programs{where}")
            return compute(shape, [self._result.programs[each] for each in hashes], *more)

        where = [self._subject.form, self._subject.options, bench.hardware(self._device)]
        return self._journal.step([*where, name, shape, hashes], announced)

    def _build_and_check(self, _: Shape, programs: list[Program]) -> dict[str, str]:
        bindings, kernels = zip(*(each.units(self._target.arch) for each in programs), strict=True)
        cache.obtain(list(dict.fromkeys(bindings)))
        failures = try_build([unit for unit in kernels if not cache.look_up(unit).entry])
        rejected = {unit.hash: f"does not compile: {why}" for unit, why in failures.items()}
        judges = [
            race.Judge(case, self._subject.reference(case)) for case in self._subject.hard_cases()
        ]
        for program in (each for each in programs if each.hash not in rejected):
            try:
                bind(program, self._target)
            except RouteError as error:
                rejected[program.hash] = f"does not load: {error}"
            else:
                if not all(judge.accepts(program, self._device) for judge in judges):
                    rejected[program.hash] = "differs from the reference on a hard case"
        return rejected

    def _heat(self, shape: Shape, entrants: list[Entrant]) -> dict[str, Any]:
        workload, routed = self._subject.workload(shape), entrants[0]
        if routed and not workload.tolerance and workload.size > _LARGEST_REFERENCE:
            bind(routed, self._target)(*workload.arguments)
            judge, standard = race.Judge(workload, workload.outputs), "the routed program"
        else:
            judge = race.Judge(workload, self._subject.reference(workload))
            standard = "the reference"
        sound = [each for each in entrants if each is None or judge.accepts(each, self._device)]
        del judge
        reason = f"differs from {standard} at {spell_shape(shape)}"
        if workload.tolerance:
            reason += f" by more than {workload.tolerance:g}"
        _, timings = race.race(sound, workload, self._device, _HEAT_ROUNDS)
        return {
            "rejected": {name_of(each): reason for each in entrants if each not in sound},
            "times": {name_of(e): t.microseconds for e, t in zip(sound, timings, strict=True)},
        }

    def _race(self, shape: Shape, entrants: list[Entrant], rounds: int) -> dict[str, Any]:
        workload = self._subject.workload(shape)
        floor, timings = race.race(entrants, workload, self._device, rounds)
        measurements = [
            bench.measurement(self._subject, shape, workload, each or TORCH, timing, floor)
            for each, timing in zip(entrants, timings, strict=True)
        ]
        return {
            "measurements": list(map(dataclasses.asdict, measurements)),
            "noise": race.noise(timings, rounds, self._device),
        }
