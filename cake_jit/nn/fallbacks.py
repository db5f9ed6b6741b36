"""How a module says that it falls back from what was reported or asked for."""

from typing import Any

from torch.compiler import is_dynamo_compiling

from cake_jit.errors import CakeJitError
from cake_jit.settings import log


class Fallbacks:
    """Those of one call of `patch`. `by_module` is its report's `fallbacks`."""

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict
        self.by_module: dict[str, str] = {}
        self._logged: set[str] = set()

    def note(self, name: str, cause: str, instead: str) -> None:
        """Warns once for each cause, however many modules and calls have it."""
        self.by_module[name] = f"{cause}, so {instead}"
        if cause not in self._logged:
            self._logged.add(cause)
            log.warning("%s falls back: %s, so %s", name or "the model", cause, instead)


class Reporter:
    """Speaks for the module `name`."""

    def __init__(self, name: str = "", fallbacks: Fallbacks | None = None) -> None:
        self.name, self.fallbacks = name, fallbacks or Fallbacks()

    def fall_back(self, cause: str, instead: str = "its own code runs") -> None:
        """Call it before taking the slower path."""
        if self.fallbacks.strict:
            raise CakeJitError(
                f"{self.name or 'the model'} would fall back, which strict=True forbids: "
                f"{cause}, so {instead}"
            )
        if is_dynamo_compiling():
            from torch._dynamo.comptime import comptime

            comptime(_note_while_tracing)
        else:
            self.note(cause, instead)

    def note(self, cause: str, instead: str) -> None:
        self.fallbacks.note(self.name, cause, instead)


def _note_while_tracing(context: Any) -> None:
    """Traced code cannot log. Nor may it read the module's name, or layers would share no graph."""
    reporter = context.get_local("self")._i_will_not_complain_if_bc_breaks_VariableTracker().value
    cause, instead = (context.get_local(name).as_python_constant() for name in ("cause", "instead"))
    reporter.note(cause, f"{instead}, as in any layer that shares its compiled graph")
