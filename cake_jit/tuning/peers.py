"""Chooses the peers that are timed beside us."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase

import torch

from cake_jit.ops.workload import Function
from cake_jit.settings import log
from cake_jit.tuning.timer import Call


class Peers:
    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._patterns = patterns
        self.unmatched = set(patterns)
        self.left_out: dict[str, str] = {}  # why, by name

    def calls(
        self, peers: Mapping[str, Function], bind: Callable[[Function], Call]
    ) -> dict[str, Call]:
        """The chosen ones that run here. `bind` gives a peer its own copy of the inputs."""
        if self._patterns and peers:
            torch.compiler.reset()  # after a few shapes, a compiled function would run eagerly
        calls = {}
        for name, peer in peers.items():
            if matched := {each for each in self._patterns if fnmatchcase(name, each)}:
                self.unmatched -= matched
                try:
                    call = bind(peer)
                    call()
                    calls[name] = call
                except Exception as error:  # another library's, which may be missing or unfit
                    reason = f"{type(error).__name__}: {error}".splitlines()[0]
                    if self.left_out.get(name) != reason:
                        log.warning("leaving out the peer %s: %s", name, reason)
                    self.left_out[name] = reason
        return calls
