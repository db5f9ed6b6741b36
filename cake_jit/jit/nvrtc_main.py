"""NVRTC as a command: `nvrtc_main.py LIBRARY [OUTPUT SOURCE OPTION...]`.

With a library alone, it prints the version and the compute capabilities that it compiles for.
ninja runs it as a script, which keeps a second NVRTC out of the caller's process.
"""

import ctypes
import os
import sys


def _load(path: str) -> tuple[ctypes.CDLL, int, int]:
    nvrtc = ctypes.CDLL(path)
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    # NVRTC opens its built-ins by name, and pip's folder is not on the search path.
    name = f"libnvrtc-builtins.so.{major.value}.{minor.value}"
    builtins = os.path.join(os.path.dirname(path), name)
    if os.path.exists(builtins):
        ctypes.CDLL(builtins)
    return nvrtc, major.value, minor.value


def _capabilities(nvrtc: ctypes.CDLL) -> list[int]:
    count = ctypes.c_int()
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    numbers = (ctypes.c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(numbers)
    return list(numbers)


def _fetch(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{what}"](program, buffer)
    return buffer.raw


def _compile(nvrtc: ctypes.CDLL, output: str, source: str, *options: str) -> int:
    with open(source, "rb") as file:
        text = file.read()
    program = ctypes.c_void_p()
    argv = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
    status = nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), text, os.fsencode(source), 0, None, None
    ) or nvrtc.nvrtcCompileProgram(program, len(options), argv)
    sys.stdout.buffer.write(_fetch(nvrtc, program, "ProgramLog").rstrip(b"\0"))
    if status:
        nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
        sys.stdout.buffer.write(b"error: %s\n" % nvrtc.nvrtcGetErrorString(status))
        return 1
    with open(output, "wb") as cubin:
        cubin.write(_fetch(nvrtc, program, "CUBIN"))
    return 0


def main(library: str, *arguments: str) -> int:
    nvrtc, major, minor = _load(library)
    if arguments:
        return _compile(nvrtc, *arguments)
    print(f"release {major}.{minor}", *(f"compute_{number}" for number in _capabilities(nvrtc)))
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
