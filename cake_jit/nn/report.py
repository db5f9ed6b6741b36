"""What `patch` did."""

import re
from collections import defaultdict
from dataclasses import dataclass, field


@dataclass(frozen=True, repr=False)
class PatchReport:
    """Each field is keyed by the names of `model.named_modules()`.

    Attributes:
        patched: How each patched module now runs.
        skipped: Why a module that looked like a candidate was left alone.
        fallbacks: Why a module last took a slower path than `patched` says, or without a setting
            that was asked for. It grows while the model runs.
    """

    patched: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    fallbacks: dict[str, str] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, dict[str, str]]) -> None:
        vars(self).update({"fallbacks": {}} | state)  # which version 0.1.0 did not have

    def __repr__(self) -> str:
        lines = [f"Patched {_modules(len(self.patched))}", *_lines(self.patched)]
        if self.skipped:
            lines += [f"Skipped {_modules(len(self.skipped))}", *_lines(self.skipped)]
        if self.fallbacks:
            lines += [f"Fallbacks in {_modules(len(self.fallbacks))}", *_lines(self.fallbacks)]
        return "\n".join(lines)


def _modules(count: int) -> str:
    return "1 module" if count == 1 else f"{count} modules"


def _lines(notes: dict[str, str]) -> list[str]:
    """One line for all the layers that have the same to say."""
    groups = defaultdict(list)
    for name, note in notes.items():
        groups[re.sub(r"\b\d+\b", "*", name), note].append(name or "(the model)")
    return [
        f"  {names[0] if len(names) == 1 else f'{pattern} ({len(names)})'}: {note}"
        for (pattern, note), names in groups.items()
    ]
