"""Route files as people save and type them."""

import tomllib

import pytest
from support import FIXTURES, FWD_ROW

from cake_jit import RouteError, textfile
from cake_jit.jit.family_file import read_family
from cake_jit.routing.table import Table

TEXT = (FIXTURES / "routes_v1.toml").read_text()


def routes_of(tmp_path, data):
    (tmp_path / "mine.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    spans = Table([tmp_path]).spans(FWD_ROW.name, "sm_90a", {})
    return spans.starts, [route.program.hash for route in spans.routes]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_newlines(tmp_path, encoding, newline):
    saved = f"# größe\n{TEXT}".replace("\n", newline).encode(encoding)
    assert routes_of(tmp_path, saved) == routes_of(tmp_path, TEXT)


@pytest.mark.parametrize(
    ("old", "new"),
    [('"2^20"', size) for size in ("1_048_576", '"1_048_576"', '"2**20"', "0x100000", "1048576.0")]
    + [("= 64", '= "64"'), ("version = 1", 'version = "1"'), (" = ", "\N{NO-BREAK SPACE}= ")]
    + [('["sm_89", "9.0"]', arch) for arch in ('"8.9+PTX; SM90"', "9.0", "90", '[8.9, "9.0a"]')],
)
def test_spellings(tmp_path, old, new):
    assert routes_of(tmp_path, TEXT.replace(old, new)) == routes_of(tmp_path, TEXT)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("min_size", "minsize", "record 1: unknown key 'minsize'; did you mean 'min_size'"),
        (
            "bwd_both",
            "bwd_bth",
            "record 2: unknown form .* did you mean 'gated_act.mxfp8_bwd_both'",
        ),
        ("tile_cols", "tile_col", "record 1: unknown param 'tile_col'; did you mean 'tile_cols'"),
        ("dtype", "type", "record 1: unknown option 'type'; did you mean 'dtype'"),
        ("tile_cols = 64", "tile_cols = 65", "record 1: param tile_cols must be one of 32, 64"),
        ("rows_per_thread = 2", "rows_per_thread = true", "record 1: param rows_per_thread must"),
        ("tile_cols = 64", "tile_cols = 2048", "record 1: impossible params: .* 1024 threads"),
        ('"9.0"', '"9.5"', "record 1: unknown architecture '9.5'"),
        ('"9.0"', '"cpu"', "record 1: unknown param 'rows_per_thread'"),
        ('"2^20"', '"1M"', "record 1: min_size must be a whole number"),
        ('"2^20"', "-1", "record 1: min_size must be a whole number"),
        ('"2^20"', '"2^30"', "record 1: max_size 4194304 is below min_size"),
        ('"2^20"', "2^20", "line 7"),
        ('arch = "cpu"', "", "record 2: `arch` is missing"),
        ("version = 1", "version = 3", "format version 3, but this cake_jit reads up to 2"),
        ("version = 1", "", "must begin with `version = 2`"),
        ("[[route]]", "[[routes]]", "unknown key 'routes'; did you mean 'route'"),
        ("version = 1", 'version = 1\ntemplates = "nowhere"', "a folder with a family.toml"),
        pytest.param('"2^20"', "[" * 9 + "]" * 9, "nests deeper", id="nested"),
        pytest.param('"2^20"', "[" * 10**5 + "]" * 10**5, "nests deeper", id="deeply nested"),
        pytest.param("# A", "#" * (5 << 20), "larger than the limit of 4 MiB", id="oversized"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, old, new, words):
    with pytest.raises(RouteError, match=f"mine.toml.*{words}"):
        routes_of(tmp_path, TEXT.replace(old, new))


def test_other_bytes_are_refused(tmp_path):
    with pytest.raises(RouteError, match="line 1 is not UTF-8"):
        routes_of(tmp_path, f"# größe\n{TEXT}".encode("latin-1"))


def test_a_folder_gives_its_toml_files_once(tmp_path):
    for name in ("a.TOML", ".a.toml", "a.toml~", "a.jsonl"):
        (tmp_path / name).write_text(TEXT)
    assert Table([tmp_path, tmp_path / "a.TOML"]).user_files == [tmp_path / "a.TOML"]


@pytest.mark.parametrize("line", ["KEY = 1", "[KEY]", "[[KEY]]", "x = { KEY = 1 }", "KEY"])
@pytest.mark.parametrize("part", ["a.", '"#" . ', "'\"'.\t", "1-_."])
def test_a_long_dotted_key_is_refused_before_it_is_parsed(tmp_path, monkeypatch, line, part):
    monkeypatch.setattr(tomllib, "loads", lambda text: pytest.fail("it was parsed"))
    before = 'version = 1  # it\'s """\nx = [\'\\\', "\\\\", """\n""""]\n'
    (file := tmp_path / "family.toml").write_text(before + line.replace("KEY", part * 10**5 + "a"))
    for read in (lambda: Table([file]), lambda: read_family(tmp_path)):
        with pytest.raises(RouteError, match=r"family\.toml: nests deeper than the limit of 8"):
            read()


@pytest.mark.parametrize(
    "line",
    [
        "# DOTS",
        "x = 1 # it's DOTS",
        'x = "DOTS"',
        'x = "\\"DOTS"',
        "x = ['\\', 'DOTS']",
        'x = """\n"" DOTS\\"""\nDOTS""""',
        "x = '''\n'' DOTS\nDOTS''''",
        '"DOTS" = 1',
        "x = [8.0, 8.6, 8.9, 9.0, 10.0, 10.3, 10.7, 12.0, 12.1, 07:32:00.5]",
        "a.b.c.d.e.f.g.h = 1.5",
    ],
)
def test_other_dots_are_no_nesting(line):
    text = f"version = 1\n{line}\n".replace("DOTS", "a." * 20)
    assert textfile.parse_toml(text, 1) == tomllib.loads(text)
