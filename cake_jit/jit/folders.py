"""Where the caches are, and whether their native code can be trusted."""

import os
import stat
from pathlib import Path

from cake_jit import settings
from cake_jit.errors import BuildError, os_errors_as, suppress_os_errors

# The writable cache holds these beside one folder for each architecture.
LOCKS, LOGS, WORK, CORRUPT = "locks", "logs", "tmp", "corrupt"

_ADVICE = "set CAKE_JIT_CACHE_DIR to a folder of your own"


def configured_cache() -> Path | None:
    """None for a user with no home folder."""
    default = settings.user_path("XDG_CACHE_HOME", "~/.cache", "cake_jit")
    return settings.path("CAKE_JIT_CACHE_DIR") or default


def writable_cache() -> Path | None:
    """The cache, or this user's own part of it if anyone can write there."""
    folder = configured_cache()
    return folder and (_private_part(folder) if _is_open_to_all(folder) else folder)


def prebuilt_caches() -> list[Path]:
    return settings.split_paths(settings.variable("CAKE_JIT_PREBUILT"))


def search_path() -> list[Path]:
    """Every folder that may hold entries, in the order that they are searched."""
    roots = []
    for folder in filter(None, [*prebuilt_caches(), configured_cache()]):
        roots.append(folder)
        if _is_open_to_all(folder):  # filled by this user, or by root in an init container
            roots += [_private_part(folder), folder / "user-0"]
    return list(dict.fromkeys(roots))


def usable_cache() -> Path:
    """The writable cache, if builds could go there. Writes nothing."""
    root = writable_cache()
    if root is None:
        raise BuildError(f"there is no home folder to keep the cache in; {_ADVICE}")
    for folder in (root / WORK, root / LOCKS):
        nearest = nearest_existing(folder)
        if not os.access(nearest, os.W_OK | os.X_OK) or not nearest.is_dir():
            raise BuildError(f"cannot write to the cache {root}, at {nearest}; {_ADVICE}")
    if root.exists() and (reason := distrust(root)):
        raise BuildError(f"the cache {root} is not safe for native code: {reason}; {_ADVICE}")
    return root


def prepare_cache() -> Path:
    """Creates the writable cache."""
    root = usable_cache()
    with os_errors_as(BuildError, f"cannot write to the cache {root}", _ADVICE):
        make_folder(root / LOCKS)
        make_folder(root / WORK)
    return usable_cache()  # another user may have been quicker


def lock_file(root: Path, key: str) -> Path:
    """It is never deleted, since that would admit a second holder."""
    return root / LOCKS / f"{key}.lock"


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))


def is_noexec(path: Path) -> bool:
    with suppress_os_errors():
        return bool(os.statvfs(path).f_flag & os.ST_NOEXEC)
    return False


def make_folder(folder: Path) -> None:
    """Follows the umask, but never lets every user write."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(0o775, exist_ok=True)


def distrust(folder: Path) -> str | None:
    """Says how any user could have replaced what `folder` holds, or returns None."""
    if _is_open_to_all(folder):
        return f"any user can write to {folder}"
    return distrust_contents(folder)


def distrust_contents(folder: Path) -> str | None:
    """The same, for things in `folder` that are this user's own."""
    for path in {folder, Path(os.path.realpath(folder))}:
        for child in (path, *path.parents[:-1]):
            if _is_open_to_all(child.parent) and child.lstat().st_uid not in (0, os.geteuid()):
                return f"{child} belongs to another user, in a folder that any user can write to"
    return None


def _private_part(folder: Path) -> Path:
    return folder / f"user-{os.geteuid()}"


def _is_open_to_all(folder: Path) -> bool:
    with suppress_os_errors():
        return bool(folder.stat().st_mode & stat.S_IWOTH)
    return False
