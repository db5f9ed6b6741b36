"""What `patch` did."""

import re
from collections import defaultdict
from dataclasses import dataclass, field


@dataclass(frozen=True, repr=False)
class PatchReport:
    """Both fields are keyed by the names of `model.named_modules()`.

    Attributes:
        patched: How each patched module now runs.
        skipped: Why a module that looked like a candidate was left alone.
    """

    patched: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = [f"Patched {_modules(len(self.patched))}", *_lines(self.patched)]
        if self.skipped:
            lines += [f"Skipped {_modules(len(self.skipped))}", *_lines(self.skipped)]
        return "\n".join(lines)


def _modules(count: int) -> str:
    return f"{count} module{'s' * (count != 1)}"


def _lines(notes: dict[str, str]) -> list[str]:
    """One line for all the layers that have the same to say."""
    groups = defaultdict(list)
    for name, note in notes.items():
        groups[re.sub(r"\b\d+\b", "*", name), note].append(name or "(the model)")
    return [
        f"  {names[0] if len(names) == 1 else f'{pattern} ({len(names)})'}: {note}"
        for (pattern, note), names in groups.items()
    ]
