"""What the hash that ties a measurement to a kernel covers."""

import shutil

import pytest
from support import ROOT

from cake_jit.jit.family_file import read_family
from cake_jit.jit.kernel_hash import kernel_hash
from cake_jit.jit.program import Program


@pytest.fixture
def hash_of(tmp_path):
    folder = shutil.copytree(ROOT / "scripts/examples/axpy", tmp_path / "axpy")

    def compute(text, file="args.h", backend="cpu", **params):
        (folder / file).write_bytes(text.encode())
        return kernel_hash(Program(read_family(folder), "axpy.f32", backend, {}, params))

    return compute


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("int a;", "// it's \"new\nint /* \n */ a;  // too"),
        ("f(a, b);", "f(\r\n\ta ,b\r\n) ;\r\n"),
        ("int a;", "// a comment \\\n that goes on\nint a;"),
        ("#define A(x) x + 1\nint a;", "# define A(x) \\\r\n  x+1  // one more\n\nint a;"),
        ("#endif", "#endif\n"),
        ("a = 1'000; b = '\"';", "a = 1'000; /* ' */ b = '\"'; // \""),
    ],
)
def test_comments_and_layout_do_not_count(hash_of, one, other):
    assert hash_of(one) == hash_of(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("int a;", "inta;"),
        ("a++ + b", "a + ++b"),
        ("a & &b", "a && b"),
        ('asm("a b");', 'asm("a  b");'),
        ('asm("\\" // a");', 'asm("\\" // b");'),
        ('R"x(" \n /* a */ )")x"', 'R"x(" \n /* b */ )")x"'),
        ("/* */ a /* */", "/* */ b /* */"),
        ("#define A\nint a;", "#define A int a;"),
        ("#define A(x)", "#define A (x)"),
    ],
)
def test_what_the_compiler_sees_counts(hash_of, one, other):
    assert hash_of(one) != hash_of(other)


def test_params_count_but_not_the_binding_or_the_other_backend(hash_of):
    before = hash_of("")
    assert hash_of("int a;", "binding.cc") == hash_of("int a;", "kernel.cu") == before
    assert hash_of("", chunk=1024) != before


def test_the_compile_settings_count(hash_of, monkeypatch):
    before = hash_of("")
    monkeypatch.setattr("cake_jit.jit.program._SETTINGS", {"cpu": "fast math"})
    assert hash_of("") != before
