"""A cache miss: lock, look again, compile in a private folder, publish with one rename.

A lock only saves work: builds are private and published by rename, so they are safe without one.
"""

import contextlib
import errno
import os
import re
import shlex
import shutil
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cake_jit import locks
from cake_jit.errors import (
    BuildError,
    ToolchainError,
    os_errors_as,
    reraise_interrupt,
    suppress_os_errors,
)
from cake_jit.jit import entry, folders, host, ninja, scratch
from cake_jit.jit.jobs import job_limit
from cake_jit.jit.lookup import look_up
from cake_jit.jit.program import Unit
from cake_jit.jit.toolchain import Recipe, recipe_for
from cake_jit.settings import log

# Told of each unit when it is in the cache, and whether this process built it.
Progress = Callable[[Unit, bool], None]

GIVE_UP_SECONDS = 600.0  # on another builder

_BATCH = 128  # each unit of a batch holds a lock file open
_DIAGNOSTIC = re.compile(r"\b(error|fatal|Killed|No space left)\b", re.IGNORECASE)


def build(units: Sequence[Unit], jobs: int | None = None, progress: Progress | None = None) -> None:
    """Builds those of `units` that no other process has built by the time their locks are held.

    A failure is raised at the end, so that all else is kept.
    """
    if failures := try_build(units, jobs, progress):
        others = f"\n{len(failures) - 1} more failed." if len(failures) > 1 else ""
        raise BuildError(f"{next(iter(failures.values()))}{others}")


def try_build(
    units: Sequence[Unit], jobs: int | None = None, progress: Progress | None = None
) -> dict[Unit, str]:
    """Like `build`, but returns why each unit that did not compile failed."""
    folders.usable_cache()
    recipes = {unit: recipe_for(unit) for unit in units}
    builder = _Builder(
        folders.prepare_cache(), recipes, jobs or job_limit(), progress or (lambda *_: None)
    )
    ordered = sorted(recipes, key=lambda unit: unit.key)  # one order for all, so no deadlock
    advice = "make room, or set CAKE_JIT_CACHE_DIR to another folder"
    with os_errors_as(BuildError, f"cannot write to the cache {builder.root}", advice):
        for start in range(0, len(ordered), _BATCH):
            builder.run(ordered[start : start + _BATCH])
    return builder.failures


@dataclass
class _Builder:
    root: Path
    recipes: dict[Unit, Recipe]
    jobs: int
    progress: Progress
    failures: dict[Unit, str] = field(default_factory=dict)

    def run(self, batch: list[Unit]) -> None:
        with contextlib.ExitStack() as stack:
            locked: dict[Unit, bool] = {}
            for unit in batch:
                file = folders.lock_file(self.root, unit.key)
                held = stack.enter_context(locks.holding(file, GIVE_UP_SECONDS, f"build {unit}"))
                if held is False:
                    log.warning("giving up on %s and building %s here", file, unit)
                if self._is_cached(unit):
                    self.progress(unit, False)
                else:
                    locked[unit] = bool(held)
            if locked:
                first = next(iter(locked))
                work = stack.enter_context(scratch.work_folder(self.root, first.key, locked[first]))
                self._compile(work, list(locked))

    def _is_cached(self, unit: Unit) -> bool:
        """A cubin must be as new as this compiler's, and need no newer driver."""
        recipe = self.recipes[unit]
        found = look_up(unit, recipe.cuda_major).entry
        return found is not None and found.cuda_release >= entry.cuda_release_of(recipe.compiler)

    def _compile(self, work: Path, units: list[Unit]) -> None:
        started = time.monotonic()

        def finished(step: int, status: int) -> None:
            unit, folder = units[step], work / str(step)
            recipe = self.recipes[unit]
            if status != 0 or not (folder / recipe.binary).is_file():
                self.failures[unit] = _failure(self.root, folder, unit, recipe, status)
                return
            _seal(folder, unit, recipe)
            _publish(self.root, folder, unit, recipe)
            seconds = time.monotonic() - started
            log.info("built %s with %s in %.2f s", unit, recipe.compiler, seconds)
            self.progress(unit, True)

        for step, unit in enumerate(units):
            log.debug("compiling %s: %s", unit, shlex.join(self.recipes[unit].command))
            for name, data in unit.files.items():
                file = work / str(step) / "src" / name
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(data)
        try:
            ninja.run(work, [self.recipes[unit].command for unit in units], self.jobs, finished)
        except BuildError:
            _raise_if_full(work)
            raise


def _seal(folder: Path, unit: Unit, recipe: Recipe) -> None:
    needs = dict(recipe.needs)
    if recipe.binary.endswith(".so"):
        needs |= host.runtime_needs((folder / recipe.binary).read_bytes())
    fields = {
        "arch": unit.arch,
        "hash": unit.hash,
        "name": unit.name,
        "options": unit.options,
        "params": unit.params,
        "sources": [f"src/{name}" for name in unit.sources],
        "binary": recipe.binary,
        "compiler": recipe.compiler,
        "flags": recipe.flags,
        "needs": needs,
    }
    entry.seal(folder, [recipe.binary, entry.LOG, *(f"src/{name}" for name in unit.files)], fields)
    if reason := host.unmet(needs):
        # Typically a conda Python, whose libstdc++ is older than the system compiler's.
        raise ToolchainError(
            f"{recipe.compiler} built {unit}, but it cannot be used here: {reason}. Set CXX to a "
            "compiler of this environment, or update the environment's libstdc++."
        )


def _publish(root: Path, folder: Path, unit: Unit, recipe: Recipe) -> None:
    target = root / unit.arch / unit.hash / recipe.build_id
    for _ in range(4):
        try:
            folders.make_folder(target.parent)
            if reason := folders.distrust_contents(target.parent):
                raise BuildError(f"the cache {root} is not safe for native code: {reason}")
            folder.rename(target)
            return
        except FileNotFoundError:
            continue  # a prune removed the empty parent
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise
            if entry.fault_of(target) is None:
                return  # a builder with no lock got there first
            with contextlib.suppress(FileNotFoundError):
                scratch.set_aside(root, unit.key, target)


def _raise_if_full(folder: Path) -> None:
    """On a full disk, the log that would say so is cut short too."""
    if shutil.disk_usage(folder).free < 1 << 16:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _failure(root: Path, folder: Path, unit: Unit, recipe: Recipe, status: int) -> str:
    _raise_if_full(folder)
    output = ""
    with suppress_os_errors():
        output = (folder / entry.LOG).read_text(errors="replace")
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    if status == 128 + signal.SIGKILL or "Killed signal" in output:
        cause = "the compiler was killed, probably for memory; free some, or lower MAX_JOBS"
    else:
        cause = next(filter(_DIAGNOSTIC.search, lines), None) or "\n".join(lines[:3])
    kept = root / folders.LOGS / f"{unit.key}.log"
    try:
        folders.make_folder(kept.parent)
        draft = folder / "failure.log"
        draft.write_bytes(os.fsencode(f"{shlex.join(recipe.command)}\n") + output.encode())
        draft.rename(kept)
        where = f"The log is {kept}"
    except OSError as error:
        reraise_interrupt(error)
        where = f"The log could not be kept: {error.strerror}"
    return f"building {unit} failed: {cause or f'exit status {status}'}\n{where}"
