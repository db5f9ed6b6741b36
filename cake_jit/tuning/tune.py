"""Finds the fastest implementation at some shapes, of one form or of several together.

Heats time every candidate a few times. The best few of each size then meet the routed program in a
final at every shape. Before that program counts as beaten, it must lose a rematch too.
The PyTorch fallback enters like a program whose hash is "torch", but is neither built nor judged.

Drawn shapes only stand for their like, so those of an octave of sizes are judged together, by the
worst of them.
"""

import dataclasses
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cake_jit.errors import CakeJitError, RouteError
from cake_jit.jit import cache
from cake_jit.jit.build import try_build
from cake_jit.jit.program import Program
from cake_jit.ops.shapes import octave_of
from cake_jit.ops.workload import Shape, spell_shape
from cake_jit.routing.devices import Target
from cake_jit.routing.dispatch import bind
from cake_jit.routing.record import TORCH, Implementation
from cake_jit.routing.table import Table
from cake_jit.tuning import bench, race
from cake_jit.tuning.cover import Point, worst_case
from cake_jit.tuning.journal import Journal
from cake_jit.tuning.ledger import Measurement
from cake_jit.tuning.race import Candidate, name_of
from cake_jit.tuning.subject import Subject, is_out_of_memory

_HEAT_ROUNDS, _FINALISTS_PER_SIZE = 3, 5
_BUILD_BATCH = 128
_LARGEST_REFERENCE = 2**23  # beyond this size, the routed program's bytes stand in, if exact
_ROUTED = Implementation("routed")  # each form's own route, where those differ


@dataclass
class Trial:
    """One subject at one shape."""

    subject: Subject
    shape: Shape
    size: int
    rows: int | None
    routed: Candidate
    candidates: dict[Implementation, Candidate]  # the routed one first
    rounds: int = 0
    measurements: dict[str, Measurement] = field(default_factory=dict)  # the finalists', by hash


@dataclass
class Tuner:
    table: Table
    former: Table  # before this run wrote to it
    target: Target
    journal: Journal
    say: Callable[[str], None]
    by_octave: bool = False
    trials: list[Trial] = field(default_factory=list)  # in order of size
    rejected: dict[str, str] = field(default_factory=dict)  # why, by hash
    skipped: list[Shape] = field(default_factory=list)  # for want of memory

    def run(self, shapes: Mapping[Subject, Sequence[Shape]]) -> list[Point]:
        """Routes know only the size, so the trials of one size are judged together."""
        by_size: dict[int, list[Trial]] = {}
        for subject in shapes:
            for shape in dict.fromkeys(shapes[subject]):
                if trial := self._enter(subject, shape):
                    by_size.setdefault(self._size_of(trial), []).append(trial)
        groups = [by_size[size] for size in sorted(by_size)]
        groups = [group for group in groups if {each.subject for each in group} == set(shapes)]
        for group in groups:
            _keep_common_candidates(group)
            self.trials += group
        for subject in shapes:
            self._qualify([trial for trial in self.trials if trial.subject is subject])
        finalists = {next(iter(trial.candidates)) for trial in self.trials}
        for group in groups:
            finalists.update(self._run_heats(group))
        return [self._run_final(group, finalists) for group in groups]

    def _size_of(self, trial: Trial) -> int:
        return octave_of(trial.size)[1] if self.by_octave else trial.size

    def _enter(self, subject: Subject, shape: Shape) -> Trial | None:
        try:
            workload = subject.workload(shape)
            routed = bench.routed(self.table, subject, workload.size, workload.rows).program
            if workload.torch or routed is None:
                subject.check_torch(workload)
            # Tuning also holds a copy of the outputs and the floor's buffers.
            output = workload.outputs[0]
            output.new_empty(2 * workload.bytes_moved // output.element_size())
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self.skipped.append(shape)
            return None
        # Decode may be best served by the program that prefill's new record has just displaced.
        former = bench.routed(self.former, subject, workload.size, workload.rows).program
        programs = [routed, former or routed, *subject.candidates(workload.size)]
        if workload.torch:
            programs.append(None)
        candidates = {Implementation.of(each, subject.form): each for each in programs}
        return Trial(subject, shape, workload.size, workload.rows, routed, candidates)

    def _qualify(self, trials: list[Trial]) -> None:
        programs = {p.hash: p for trial in trials for p in trial.candidates.values() if p}
        hashes = sorted(programs)
        for start in range(0, len(hashes), _BUILD_BATCH):
            batch = [programs[each] for each in hashes[start : start + _BUILD_BATCH]]
            self.rejected |= self._step("build", trials[0], batch, self._build_and_check)

    def _run_heats(self, trials: list[Trial]) -> list[Implementation]:
        heats = list(map(self._run_heat, trials))
        scores = self._scores(trials, heats, self._sound(trials))
        return sorted(scores, key=scores.__getitem__)[:_FINALISTS_PER_SIZE]

    def _run_heat(self, trial: Trial) -> dict[str, float]:
        self._require_routed()
        sound = self._sound([trial])
        heat = self._step("heat", trial, [trial.candidates[each] for each in sound], self._heat)
        self.rejected |= heat["rejected"]
        self._require_routed()
        times: dict[str, float] = heat["times"]
        trial.rounds = race.rounds_for(min(times.values()), trial.subject.device)
        return times

    def _run_final(self, trials: list[Trial], finalists: set[Implementation]) -> Point:
        entered = [each for each in self._sound(trials) if each in finalists]
        point = self._contest("final", trials, entered)
        beaten = point.is_worth_changing
        if beaten:
            pair = [point.incumbent, min(point.times, key=point.times.__getitem__)]
            beaten = self._contest("rematch", trials, pair).is_worth_changing
        times = {each: time for each, time in point.times.items() if each != _ROUTED}
        if not times:
            raise RouteError(f"no candidate at size {point.size} suits all of the chosen forms")
        return point._replace(times=times, beaten=beaten)

    def _contest(self, name: str, trials: list[Trial], entered: list[Implementation]) -> Point:
        times, noise = [], 0.0
        for trial in trials:
            result = self._step(name, trial, [trial.candidates[e] for e in entered], self._race)
            taken = {hash: Measurement(**fields) for hash, fields in result["taken"].items()}
            trial.measurements = trial.measurements or taken  # a rematch's are not kept
            times.append({hash: each.microseconds for hash, each in taken.items()})
            noise = max(noise, result["noise"])
        scores = self._scores(trials, times, entered)
        return Point(self._size_of(trials[0]), scores, noise, entered[0])

    def _scores(
        self, trials: list[Trial], times: list[dict[str, float]], entered: list[Implementation]
    ) -> dict[Implementation, float]:
        """The lowest is best. `times` has each trial's, by hash."""
        timings = [
            {each: taken[name_of(trial.candidates[each])] for each in entered}
            for trial, taken in zip(trials, times, strict=True)
        ]
        if self.by_octave:
            return worst_case(timings)
        return {each: statistics.geometric_mean(t[each] for t in timings) for each in entered}

    def _sound(self, trials: list[Trial]) -> list[Implementation]:
        return [
            each
            for each in trials[0].candidates
            if all(name_of(trial.candidates[each]) not in self.rejected for trial in trials)
        ]

    def _require_routed(self) -> None:
        for trial in self.trials:
            if reason := self.rejected.get(hash := name_of(trial.routed)):
                raise CakeJitError(f"the routed program of {trial.subject.form}, {hash}, {reason}")

    # Steps. Each returns what JSON can hold, and is not repeated when a run resumes.

    def _step(
        self, name: str, trial: Trial, candidates: Iterable[Candidate], compute: Callable[..., Any]
    ) -> Any:
        subject, distinct = trial.subject, {name_of(each): each for each in candidates}

        def announced() -> Any:
            where = "" if name == "build" else f" at {spell_shape(trial.shape)}"
            self.say(f"{subject.form}: {name} of {len(distinct)} programs{where}")
            return compute(trial, list(distinct.values()))

        key = [subject.form, subject.options, bench.hardware(subject.device), trial.shape]
        return self.journal.step([name, *key, *distinct], announced)

    def _build_and_check(self, trial: Trial, programs: list[Program]) -> dict[str, str]:
        subject = trial.subject
        bindings, kernels = zip(*(each.units(self.target.arch) for each in programs), strict=True)
        cache.obtain(list(dict.fromkeys(bindings)))
        failures = try_build(list(cache.survey(kernels)[1]))
        rejected = {unit.hash: f"does not compile: {why}" for unit, why in failures.items()}
        judges = [race.Judge(case, subject.reference(case)) for case in subject.hard_cases()]
        for program in (each for each in programs if each.hash not in rejected):
            try:
                bind(program, self.target)
            except RouteError as error:
                rejected[program.hash] = f"does not load: {error}"
            else:
                if not all(judge.accepts(program, subject.device) for judge in judges):
                    rejected[program.hash] = "differs from the reference on a hard case"
        return rejected

    def _heat(self, trial: Trial, candidates: list[Candidate]) -> dict[str, Any]:
        workload, device = trial.subject.workload(trial.shape), trial.subject.device
        if trial.routed and not workload.tolerance and workload.size > _LARGEST_REFERENCE:
            bind(trial.routed, self.target)(*workload.arguments)
            judge, standard = race.Judge(workload, workload.outputs), "the routed program"
        else:
            judge = race.Judge(workload, trial.subject.reference(workload))
            standard = "the reference"
        sound = [each for each in candidates if each is None or judge.accepts(each, device)]
        del judge
        reason = f"differs from {standard} at {spell_shape(trial.shape)}"
        if workload.tolerance:
            reason += f" by more than {workload.tolerance:g}"
        _, timings = race.race(sound, workload, device, _HEAT_ROUNDS)
        return {
            "rejected": {name_of(each): reason for each in candidates if each not in sound},
            "times": {name_of(e): t.microseconds for e, t in zip(sound, timings, strict=True)},
        }

    def _race(self, trial: Trial, candidates: list[Candidate]) -> dict[str, Any]:
        subject, workload = trial.subject, trial.subject.workload(trial.shape)
        floor, timings = race.race(candidates, workload, subject.device, trial.rounds)
        taken = {}
        for each, timing in zip(candidates, timings, strict=True):
            one = bench.measurement(subject, trial.shape, workload, each or TORCH, timing, floor)
            taken[name_of(each)] = dataclasses.asdict(one)
        return {"taken": taken, "noise": race.noise(timings, trial.rounds, subject.device)}


def _keep_common_candidates(trials: list[Trial]) -> None:
    """One record must serve them all."""
    common = [e for e in trials[0].candidates if all(e in trial.candidates for trial in trials)]
    routes_differ = len({next(iter(trial.candidates)) for trial in trials}) > 1
    for trial in trials:
        routed = {_ROUTED: trial.routed} if routes_differ else {}
        trial.candidates = routed | {each: trial.candidates[each] for each in common}
