"""What a worker says it took over, and what it left."""

import logging
from collections import Counter
from dataclasses import dataclass, field

from cake_jit.errors import CakeJitError, Refusal, reraise_interrupt

log = logging.getLogger("vllm.cake_jit")  # under vLLM's handler, so that it shows among its lines


@dataclass
class Report:
    taken: dict[str, list[str]] = field(default_factory=dict)  # each part's modules
    left: Counter[tuple[str, str]] = field(default_factory=Counter)  # by part and reason
    remarks: list[str] = field(default_factory=list)

    def log(self, model: str) -> None:
        taken = ", ".join(f"{part} ({len(names)})" for part, names in self.taken.items())
        sentences = [f"cake_jit takes over in {model}: {taken or 'nothing'}."]
        for (part, reason), count in self.left.items():
            sentences.append(f"It leaves {part} ({count}) to vLLM: {reason}.")
        log.info("%s", " ".join(sentences + self.remarks))


def explain(error: Exception) -> str:
    """An error that is not ours comes from a name or a signature that vLLM has changed."""
    reraise_interrupt(error)
    if isinstance(error, Refusal | CakeJitError):
        return str(error)
    log.debug("cake_jit met an error in vLLM's hooks", exc_info=error)
    return f"this vLLM's hooks differ ({type(error).__name__}: {error})"
