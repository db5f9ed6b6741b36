"""A cache miss: lock, look again, compile in a private folder, publish with one rename."""

import contextlib
import errno
import os
import re
import shlex
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from cake_jit.errors import BuildError
from cake_jit.jit import cache, entry, folders, host, locks, ninja
from cake_jit.jit.jobs import job_limit
from cake_jit.jit.program import Unit
from cake_jit.jit.toolchain import Recipe, recipe_for
from cake_jit.settings import log

# Told of each unit when it is settled: whether this process built it, and its error if it failed.
Report = Callable[[Unit, bool, BuildError | None], None]

_BATCH = 128  # each unit of a batch holds a lock file open
_DIAGNOSTIC = re.compile(r"\b(error|fatal|Killed|No space left)\b", re.IGNORECASE)


def build(units: Sequence[Unit], jobs: int | None, report: Report) -> None:
    """Builds those of `units` that no other process has built by the time their locks are held."""
    root = folders.prepare_cache()
    recipes = {unit: recipe_for(unit) for unit in units}
    jobs = jobs or job_limit()
    ordered = sorted(recipes, key=lambda unit: unit.key)  # one order for all, so no deadlock
    for start in range(0, len(ordered), _BATCH):
        with contextlib.ExitStack() as held:
            steps = []
            for unit in ordered[start : start + _BATCH]:
                held.enter_context(locks.holding(root, unit.key, unit))
                if cache.look_up(unit).entry:
                    report(unit, False, None)
                else:
                    steps.append((unit, recipes[unit]))
            try:
                if steps:
                    _compile(root, steps, jobs, report)
            except OSError as error:
                raise BuildError(
                    f"cannot write to the cache {root}: {error.strerror}; make room, or set "
                    "CAKE_JIT_CACHE_DIR to another folder"
                ) from error


@contextlib.contextmanager
def work_folder(root: Path) -> Iterator[Path]:
    """A private folder on the cache's file system."""
    folder = Path(tempfile.mkdtemp(prefix="build-", dir=root / folders.WORK))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _compile(root: Path, steps: list[tuple[Unit, Recipe]], jobs: int, report: Report) -> None:
    started = time.monotonic()

    def finished(step: int, status: int) -> None:
        unit, recipe = steps[step]
        folder = work / str(step)
        if status != 0 or not (folder / recipe.binary).is_file():
            report(unit, True, _failure(root, folder, unit, recipe, status))
            return
        _seal(folder, unit, recipe)
        _publish(folder, root / unit.arch / unit.hash / recipe.build_id)
        log.info("built %s with %s in %.2f s", unit, recipe.compiler, time.monotonic() - started)
        report(unit, True, None)

    with work_folder(root) as work:
        for step, (unit, recipe) in enumerate(steps):
            log.debug("compiling %s: %s", unit, shlex.join(recipe.command))
            for name, data in unit.files.items():
                file = work / str(step) / "src" / name
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(data)
        ninja.run(work, [recipe.command for _, recipe in steps], jobs, finished)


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
        "main": f"src/{unit.main}",
        "binary": recipe.binary,
        "compiler": recipe.compiler,
        "flags": recipe.flags,
        "needs": needs,
    }
    entry.seal(folder, [recipe.binary, entry.LOG, *(f"src/{name}" for name in unit.files)], fields)


def _publish(folder: Path, target: Path) -> None:
    for _ in range(4):
        try:
            folders.make_folder(target.parent)
            folder.rename(target)
        except FileNotFoundError:
            continue  # a prune removed the empty parent
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise
            if not _set_aside_if_corrupt(target, folder.with_name(f"{folder.name}.corrupt")):
                return  # a builder with no lock got there first
        else:
            return


def _set_aside_if_corrupt(target: Path, aside: Path) -> bool:
    try:
        cache.checked(target)
    except entry.CorruptEntry:
        with contextlib.suppress(FileNotFoundError):
            target.rename(aside)
        return True
    except entry.UnusableEntry:
        pass
    return False


def _failure(root: Path, folder: Path, unit: Unit, recipe: Recipe, status: int) -> BuildError:
    output = ""
    with contextlib.suppress(OSError):
        output = (folder / entry.LOG).read_text(errors="replace")
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    if status == 128 + signal.SIGKILL or "Killed signal" in output:
        cause = "the compiler was killed, probably for memory; free some, or lower MAX_JOBS"
    elif shutil.disk_usage(folder).free < 1 << 16:
        cause = f"the disk of {root} is full"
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
        where = f"The log could not be kept: {error.strerror}"
    return BuildError(f"building {unit} failed: {cause or f'exit status {status}'}\n{where}")
