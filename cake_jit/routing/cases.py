"""The kinds of call that records' devices and rows tell apart."""

from collections.abc import Collection, Sequence

from cake_jit.routing.record import MAX_SIZE, Scope

Case = frozenset[Scope]  # the scopes that admit a call


class Cases:
    """Of one form on one architecture. `scopes` has its own, then those of each form it uses."""

    def __init__(self, scopes: Sequence[Collection[Scope]]) -> None:
        self._devices = [{each.device for each in of_form} for of_form in scopes]
        self._scopes = {each for of_form in scopes for each in of_form}

    def of(self, gpu: str, rows: int | None) -> Case:
        return frozenset([each for each in self._scopes if each.admits(gpu, rows)])

    def every(self, gpu: str | None = None) -> list[Case]:
        """Those of any number of rows, on this GPU or else on any."""
        bounds = {n for each in self._scopes for n in (each.min_rows, each.max_rows + 1)}
        multiples = {1, *(each.rows_multiple for each in self._scopes)}
        # Of two multiples in a row, one is a multiple of no higher power of two.
        near = {n + -n % m + step for n in bounds for m in multiples for step in (0, m)}
        counts = [None, *sorted(n for n in near if n <= MAX_SIZE)]
        if gpu is not None:
            return list(dict.fromkeys(self.of(gpu, rows) for rows in counts))
        cases = (
            frozenset(s for s in self._scopes if s.device in devices and s.admits_rows(rows))
            for devices in self._device_sets()
            for rows in counts
        )
        return list(dict.fromkeys(cases))

    def _device_sets(self) -> list[frozenset[str]]:
        """A name may match any of the patterns, but only one of each form decides a call."""
        sets = [frozenset([""])]
        for devices in self._devices:
            sets += [each | {device} for each in sets for device in sorted(devices)]
            sets = list(dict.fromkeys(sets))
        return sets
