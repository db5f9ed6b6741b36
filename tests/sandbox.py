"""Runs a command in a mount namespace of its own, as a container would. It takes root.

Nothing that it mounts is seen outside.
"""

import argparse
import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

NOBODY = 54321  # has no passwd entry
MS_RDONLY, MS_NOEXEC, MS_REMOUNT, MS_BIND = 1, 8, 32, 4096


def command(*options):
    """The words that go before a command. Skips the test where there can be no namespace."""
    import pytest

    unshare = shutil.which("unshare")
    if os.geteuid() or not unshare or subprocess.run([unshare, "--mount", "true"]).returncode:
        pytest.skip("needs root and mount namespaces")
    return [unshare, "--mount", sys.executable, __file__, *options, "--"]


def mount(source, target, kind="", flags=0, data=""):
    libc = ctypes.CDLL(None, use_errno=True)
    source, target, kind, data = map(os.fsencode, (source, target, kind, data))
    if libc.mount(source, target, kind, ctypes.c_ulong(flags), data):
        raise OSError(ctypes.get_errno(), f"cannot mount {target}")


def expose(folders):
    """Makes folders reachable by any user, as an image's are, and hides what lay beside them."""
    handles = {folder: os.open(folder, os.O_PATH) for folder in sorted(folders)}
    for folder, handle in handles.items():
        for parent in reversed(folder.parents):
            if parent.exists() and not parent.stat().st_mode & 1:
                mount("tmpfs", parent, "tmpfs", data="mode=755")
        if not folder.exists():
            folder.mkdir(parents=True)
            mount(f"/proc/self/fd/{handle}", folder, flags=MS_BIND)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--tiny", help="mount 64 KiB here")
    parser.add_argument("--noexec", help="mount a noexec file system here")
    parser.add_argument("--image", type=Path, help="be a nobody, with this read-only, no compilers")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    if args.tiny:
        mount("tmpfs", args.tiny, "tmpfs", data="size=64k,mode=755")
    if args.noexec:
        mount("tmpfs", args.noexec, "tmpfs", MS_NOEXEC, "mode=755")
    if args.image:
        search = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        for name in ("g++", "c++", "gcc", "clang++", "nvcc", "ninja"):
            while program := shutil.which(name, path=search):
                mount(os.devnull, program, flags=MS_BIND)
        needed = [args.image, sys.prefix, sys.base_prefix, *filter(os.path.isdir, sys.path)]
        expose({Path(folder).resolve() for folder in needed})
        mount(args.image, args.image, flags=MS_BIND)
        mount("", args.image, flags=MS_REMOUNT | MS_BIND | MS_RDONLY)
        os.chdir("/")
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
        for name in ("HOME", "USER", "LOGNAME", "XDG_CACHE_HOME"):
            os.environ.pop(name, None)
    os.execvp(args.command[0], args.command)


if __name__ == "__main__":
    main()
