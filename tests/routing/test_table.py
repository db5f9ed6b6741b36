"""Which record wins."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import SIX_FORMS
from support import FIXTURES, FORMS, FWD_ROW, SHIPPED, assert_same, normals

import cake_jit
from cake_jit import RouteError, settings
from cake_jit.jit import arch as archs
from cake_jit.routing import catalog
from cake_jit.routing.route_file import RouteFile
from cake_jit.routing.table import Table

FORM = FWD_ROW.name


def write(file, *records):
    """Each record is (arch, further lines, tile_cols)."""
    text = "".join(
        f'[[route]]\nform = "{FORM}"\narch = "{arch}"\n{more}\nparams = {{ tile_cols = {cols} }}\n'
        for arch, more, cols in records
    )
    file.write_text(f"version = 1\n{text}")
    return file


def test_every_form_has_a_route_everywhere():
    assert SHIPPED.matching(SIX_FORMS) == [form.name for form in FORMS]
    for form in SHIPPED.forms():
        for arch in ["cpu", *map(archs.from_capability, archs.FIRST_CUDA)]:
            assert cake_jit.route(form, arch, 0).min_size == 0


def test_shipped_records_keep_the_rules():
    for file in settings.ROUTES.glob("*.toml"):
        assert RouteFile(file).records(SHIPPED, check_rules=True)


@pytest.mark.parametrize("form", SHIPPED.matching(["gated_mlp.*", "gated_gemm.*"]))
def test_fp32_passes_over_hoppers_16_bit_kernels(form):
    assert SHIPPED.spans(form, "sm_90a", {"dtype": "fp16"}).programs
    assert not SHIPPED.spans(form, "sm_90a", {"dtype": "fp32"}).programs


def test_shipped_thresholds():
    spans = SHIPPED.spans(FORM, "sm_90a", {})
    assert len(spans.starts) > 1
    for start, below, above in zip(spans.starts[1:], spans.routes, spans.routes[1:], strict=False):
        assert cake_jit.route(FORM, "9.0", start - 1).program.hash == below.program.hash
        assert cake_jit.route(FORM, "9.0", start).program.hash == above.program.hash
        assert below.program.hash != above.program.hash


def test_layers_come_before_sizes(tmp_path):
    file = write(
        tmp_path / "mine.toml",
        ("cuda", "min_size = 100\nmax_size = 999", 256),
        ("sm_90", "min_size = 10\nmax_size = 199", 512),
    )
    spans = Table([file]).spans(FORM, "sm_90a", {})
    mine = {1: f"{file}, record 1", 2: f"{file}, record 2"}
    assert [spans.at(size).source for size in (10, 199, 200, 999)] == [
        mine[n] for n in (2, 2, 1, 1)
    ]
    for size in (9, 1000, 2**40):
        assert spans.at(size).source == cake_jit.route(FORM, "sm_90a", size).source


def test_when_wins_at_equal_min_size(tmp_path):
    records = [
        ("cpu", "", 32),
        ("cpu", 'when = { dtype = "bf16" }', 64),
        ("cpu", "min_size = 5", 128),
    ]
    spans = Table([write(tmp_path / "mine.toml", *records)]).spans(FORM, "cpu", {})
    assert [spans.at(size).params["tile_cols"] for size in (4, 5)] == [64, 128]


@pytest.mark.parametrize("more", ["", "min_size = 64", 'when = { dtype = "bf16" }'])
def test_a_tie_names_both_records(tmp_path, more):
    write(tmp_path / "a.toml", ("sm_90a", more, 32))
    write(tmp_path / "b.toml", ("cpu", "", 32), ("8.9 9.0", more, 64))
    with pytest.raises(RouteError, match=r"a.toml, record 1 and .*b.toml, record 2 both route"):
        Table([tmp_path])


def test_the_sweep_agrees_with_the_rule_as_written(tmp_path):
    generator = random.Random(0)
    for _ in range(30):
        ranges = [
            (arch, low, low + generator.randrange(30))
            for arch in ("sm_80", "cuda")
            for low in generator.sample(range(50), 5)
        ]
        records = [(arch, f"min_size = {low}\nmax_size = {high}", 64) for arch, low, high in ranges]
        file = write(tmp_path / "mine.toml", *records)
        spans = Table([file]).spans(FORM, "sm_80", {})
        for size in range(90):
            admitted = [
                (arch == "sm_80", low, f"{file}, record {number}")
                for number, (arch, low, high) in enumerate(ranges, 1)
                if low <= size <= high
            ]
            shipped = cake_jit.route(FORM, "sm_80", size).source
            assert spans.at(size).source == (max(admitted)[2] if admitted else shipped)


def test_version_1_files_load():
    table = Table([FIXTURES / "routes_v1.toml"])
    spans = table.spans(FORM, "sm_89", {})
    assert [spans.at(n).params["tile_cols"] == 64 for n in (2**20, 2**22, 2**22 + 1)] == [1, 1, 0]
    assert table.spans("gated_act.mxfp8_bwd_both", "cpu", {}).at(0).params["tile_rows"] == 32


def test_a_users_record_reaches_the_op(tmp_path, monkeypatch, quick_cache):
    monkeypatch.setenv("CAKE_JIT_ROUTES", str(write(tmp_path / "mine.toml", ("cpu", "", 32))))
    x, _ = normals(8, 64)
    assert_same(FWD_ROW.call(x, None), FWD_ROW.expected(x, None))
    built = [folder.name for folder in (quick_cache / "cpu").iterdir()]
    assert built == [FWD_ROW.program("cpu", tile_cols=32).hash]


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        (("gated_act.mxfp8_fwd_rows", "cpu", 1), {}, ValueError, f"did you mean '{FORM}'"),
        ((None, "cpu", 1), {}, TypeError, "form must be a string"),
        ((FORM, "sm_75", 1), {}, ValueError, "unknown architecture 'sm_75'"),
        ((FORM, "cpu", -1), {}, ValueError, "size must be at least 0"),
        ((FORM, "cpu", 1.5), {}, TypeError, "size must be an integer"),
        ((FORM, "cpu", 1), {"dtpye": "bf16"}, ValueError, "did you mean 'dtype'"),
        ((FORM, "cpu", 1), {"dtype": "fp4"}, ValueError, 'dtype must be one of "bf16"'),
    ],
)
def test_bad_arguments(arguments, options, error, words):
    with pytest.raises(error, match=words):
        cake_jit.route(*arguments, **options)


def test_a_family_that_a_slower_thread_also_reads_is_not_replaced(monkeypatch):
    table, read = Table(), catalog.read_family
    reading, may_finish = threading.Event(), threading.Event()

    def read_slowly_once(folder):
        if not reading.is_set():
            reading.set()
            may_finish.wait(60)
        return read(folder)

    monkeypatch.setattr(catalog, "read_family", read_slowly_once)
    with ThreadPoolExecutor(1) as pool:
        slower = pool.submit(table.family_of, FORM)
        reading.wait(60)
        first = table.family_of(FORM)
        may_finish.set()
        assert slower.result() is first
