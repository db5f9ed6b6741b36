"""The hash of the code that a program runs on its device, which ties a measurement to it.

Unlike the program's own hash, it leaves out the binding, comments and layout.
"""

import functools
import re

from cake_jit.jit.program import Program, finish_hash, sources_of, start_hash

_TOKEN = re.compile(
    rb"""
      (?P<comment> //[^\n]* | /\*.*?\*/ )
    | (?:u8|[uUL])? R"(?P<delimiter>[^\s(]*)\( .*? \)(?P=delimiter)"
    | (?:u8|[uUL])? (?: "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*' )
    | \.?\d (?:[eEpP][-+]|['\w.])*
    | \w+
    | <<=? | >>=? | -> | :: | \+\+ | -- | && | \|\| | \#\# | [-+*/%&|^<>=!]=
    | \n | \S
    """,
    re.VERBOSE | re.DOTALL,
)


def kernel_hash(program: Program) -> str:
    family, backend = program.family, program.backend
    sources = sources_of(family, family.backends[backend].kernel)
    files = {name: _tokens(source) for name, source in sources.items()}
    return finish_hash(start_hash(backend, files), program.config_header)


@functools.cache
def _tokens(source: bytes) -> bytes:
    """C++ tokens with one space between them, and a line break only where it ends a directive."""
    text = re.sub(rb"\\\r?\n", b"", source) + b"\n"
    tokens: list[bytes] = []
    in_directive = False
    for match in _TOKEN.finditer(text):
        token = match[0]
        if match["comment"] or (token == b"\n" and not in_directive):
            continue
        if token in (b"#", b"\n"):
            in_directive = token == b"#"
        if tokens[-2:] == [b"#", b"define"] and text.startswith(b"(", match.end()):
            token += b"("  # after a space, it would start the macro's body
        tokens.append(token)
    return b" ".join(tokens)
