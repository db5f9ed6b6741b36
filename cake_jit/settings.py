"""Environment variables, the logger, and where the package's data lies."""

import functools
import logging
import os
from pathlib import Path

from cake_jit.errors import CakeJitError

log = logging.getLogger("cake_jit")

_PACKAGE = Path(__file__).parent
# A wheel holds the data inside the package, and a checkout beside it.
_DATA = _PACKAGE if (_PACKAGE / "csrc_templates").is_dir() else _PACKAGE.parent
TEMPLATES = _DATA / "csrc_templates"
ROUTES = _DATA / "routes"


def variable(name: str) -> str | None:
    """An empty variable counts as unset."""
    return os.environ.get(name) or None


def path(name: str) -> Path | None:
    value = variable(name)
    return _absolute(value) if value else None


def user_path(xdg_variable: str, default: str, name: str) -> Path | None:
    """`name` in one of the XDG base folders. None for a user with no home folder."""
    base = variable(xdg_variable) or ""
    if not os.path.isabs(base):
        base = os.path.expanduser(default)
    return Path(base, name) if os.path.isabs(base) else None


def split_paths(value: str | None) -> list[Path]:
    """Splits a variable that is separated like `PATH`."""
    return [_absolute(part) for part in (value or "").split(os.pathsep) if part]


def flag(name: str) -> bool:
    value = (variable(name) or "0").strip().lower()
    if value not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise CakeJitError(f"{name} must be 1 or 0, got {variable(name)!r}")
    return value in ("1", "true", "yes", "on")


def _absolute(text: str) -> Path:
    return _anchored(os.path.expanduser(text))


@functools.cache
def _anchored(text: str) -> Path:
    """A relative path keeps its first meaning, wherever the process goes afterwards."""
    try:
        return Path(text).absolute()
    except FileNotFoundError:
        raise CakeJitError(
            f"a variable names the relative path {text!r}, but the working folder has been "
            "deleted; give an absolute path"
        ) from None


def _configure_logger() -> None:
    name = variable("CAKE_JIT_LOG")
    if name is None:
        return
    levels = logging.getLevelNamesMapping()
    level = int(name) if name.isdecimal() else levels.get(name.strip().upper())
    if level is None:
        log.warning("CAKE_JIT_LOG must be debug, info, warning or error; ignoring %r", name)
        return
    log.setLevel(level)
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("cake_jit[%(process)d] %(message)s"))
        log.addHandler(handler)
        log.propagate = False


_configure_logger()
