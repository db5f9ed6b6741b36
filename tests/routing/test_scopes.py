"""Records for a GPU model, or for some numbers of rows."""

import pytest
import scaled
import torch
import ways
from processes import cli, entries, python
from routing.pretend import H100, H200, hoppers
from support import FIXTURES

import cake_jit
from cake_jit import RouteError
from cake_jit.families.gated_act.op import QUANTIZE
from cake_jit.families.gated_act.plan import Settings
from cake_jit.routing import devices, dispatch, gpu_names
from cake_jit.routing.selection import programs_of, select
from cake_jit.routing.table import Table

FORM = "scaled.fwd"


def record(threads, more=""):
    params = f"params = {{ threads = {threads}, per_thread = 1 }}"
    return f'form = "{FORM}"\narch = "sm_90a"\n{more}\n{params}'


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv("CAKE_JIT_ROUTES", str(file := scaled.make(tmp_path)))
    return lambda *records: scaled.write(file, scaled.FALLBACK, *records)


def threads(device=None, rows=None, size=100):
    return cake_jit.route(FORM, "sm_90a", size, device=device, rows=rows).params["threads"]


@pytest.mark.parametrize(
    ("pattern", "gpu", "expected"),
    [
        ("H100", H100, True),
        ("h100 80gb", H100, True),
        (H200, H200, True),
        ("A100", "NVIDIA A100-SXM4-80GB", True),
        ("H[12]00", H200, True),
        ("*H100*HBM3", H100, True),
        ("H20", H200, False),
        ("H200", "NVIDIA GH200 480GB", False),
        ("H100 PCIe", H100, False),
        ("*", "", False),
    ],
)
def test_a_pattern_matches_whole_words(pattern, gpu, expected):
    assert gpu_names.matches(pattern, gpu) == expected


def test_version_2_keeps_its_meaning():
    table = Table([FIXTURES / "routes_v2.toml"])
    calls = [("", None), (H100, 64), (H100, 65), (H200, 64), (H200, 1023), (H200, 1024)]
    found = [table.spans("rms_norm.fwd", "sm_90a", {}, *call).at(4096) for call in calls]
    assert [each.params["row_threads"] for each in found] == [256, 512, 256, 512, 256, 1024]


def test_a_device_outranks_rows_and_sizes_within_its_own_bounds(write):
    device = record(512, 'device = "H200"\nmax_size = 100')
    write(record(128, "min_size = 50\nwhen = { width = 1 }"), record(256, "max_rows = 8"), device)
    assert [threads(), threads(H100), threads(H200), threads(H200, size=101)] == [
        128,
        128,
        512,
        128,
    ]
    assert [threads(H100, 8), threads(H100, 9), threads(H200, 8)] == [256, 128, 512]


def test_a_device_does_not_outrank_an_earlier_layer(write):
    write(record(128), record(512, 'device = "H200"').replace("sm_90a", "cuda"))
    assert threads(H200) == 128
    assert cake_jit.route(FORM, "sm_89", 1, device=H200).params["threads"] == 512


@pytest.mark.parametrize(
    ("winner", "loser"),
    [
        ('device = "H100 80GB"', 'device = "H100"'),
        ('device = "H100"', 'device = "H[12]0*"'),
        ('device = "80GB"', 'device = "H100"'),
        ("min_rows = 4", "max_rows = 8"),
        ("max_rows = 8", "max_rows = 16"),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_the_narrower_of_two_scopes_wins(write, winner, loser, order):
    write(*[record(128, winner), record(512, f"{loser}\nmin_size = 50")][::order])
    assert threads(H100, 8) == 128


@pytest.mark.parametrize(
    ("records", "words"),
    [
        ([record(128, "device = 200")], "record 2: device must be text .* got 200"),
        ([record(128, 'device = ["H200"]')], "device must be text"),
        ([record(128, 'device = " "')], "device must be text"),
        ([record(128, 'device = "cuda:0"')], "names a GPU model"),
        ([scaled.record(FORM, 'device = "H200"')], "a record for cpu cannot have one"),
        ([record(128, "max_rows = -1")], "max_rows must be a whole number"),
        ([record(128, "min_rows = true")], "min_rows must be a whole number"),
        ([record(128, "min_rows = 9\nmax_rows = 8")], "max_rows 8 is below min_rows 9"),
        ([record(128, 'device = "H200"'), record(256, 'device = "h200"')], "both route"),
    ],
)
def test_a_bad_scope_is_refused_by_name(write, records, words):
    with pytest.raises(RouteError, match=words):
        Table([write(*records)])


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"rows": -1}, ValueError, "rows must be at least 0"),
        ({"rows": "8"}, TypeError, "rows must be an integer"),
        ({"device": torch.device("cuda")}, ValueError, "device must be text"),
    ],
)
def test_bad_arguments_are_named(write, arguments, error, words):
    with pytest.raises(error, match=words):
        threads(**arguments)


def test_a_form_needs_a_record_for_every_call(write):
    file = scaled.write(write(), record(128, 'device = "H200"'))
    with pytest.raises(RouteError, match="record 1 is passed over, as it is only for device=H200"):
        Table([file]).spans(FORM, "sm_90a", {}, H100)


def test_an_option_called_rows_is_still_the_option(write, monkeypatch):
    records = scaled.record(FORM, "when = { rows = 2 }"), scaled.record(FORM, "max_rows = 8", 4096)
    option = "rows = { values = [1, 2], default = 1 }"
    scaled.edit(write(*records).with_name("family.toml"), "[options]", f"[options]\n{option}")
    program = cake_jit.route(FORM, "cpu", 1, rows=2).program
    assert (program.options["rows"], program.params["chunk"]) == (2, 1024)
    monkeypatch.setattr(dispatch, "bind", lambda program, _: program.hash)
    assert cake_jit.load(FORM, "cpu", 1, rows=2) == program.hash
    assert cake_jit.find(FORM, "cpu", 1, rows=2) == (FORM, program.hash)


def test_load_and_find_look_up_each_gpus_name(write, monkeypatch):
    write(record(128), record(512, 'device = "H200"'), record(256, "max_rows = 8"))
    hoppers(monkeypatch, H100, H200)
    monkeypatch.setattr(dispatch, "bind", lambda program, _: program.params["threads"])
    assert [cake_jit.load(FORM, index, 1) for index in (0, 1)] == [128, 512]
    assert cake_jit.load(FORM, "cuda:0", 1, rows=8) == 256
    assert cake_jit.find(FORM, "cuda:0", 1, rows=8) == (FORM, 256)
    assert devices.gpu_name(devices.target_of("cpu")) == ""


@pytest.mark.slow
def test_prewarm_and_prune_take_every_device_and_a_gpu_needs_only_its_own(
    write, empty_cache, monkeypatch
):
    records = [record(128), record(256, "min_rows = 9"), record(512, 'device = "H200"')]
    write(*records)
    code = f"""
        import sys, cake_jit
        cake_jit.prewarm("sm_90a", "{FORM}")
        assert "torch" not in sys.modules
    """
    python(code)
    calls = [{}, {"rows": 9}, {"device": H200}]
    built = {cake_jit.route(FORM, "sm_90a", 1, **call).program.hash for call in calls}
    assert len(built) == 3

    def kernels():
        return {each.parts[-2] for each in entries(empty_cache) if each.parts[-3] == "sm_90a"}

    cli("cache", "prune", "--unused")
    assert kernels() == built
    write(*records[:2])  # this process keeps the table that it has read
    cli("cache", "prune", "--unused")
    assert len(kernels()) == 2

    hoppers(monkeypatch, H100, H200)
    monkeypatch.setenv("CAKE_JIT_NO_COMPILE", "1")
    assert [bool(cake_jit.is_supported(index, FORM)) for index in (0, 1)] == [True, False]


def test_prewarm_follows_a_use_from_one_pattern_to_another(tmp_path, monkeypatch):
    ways.family(tmp_path / "one")
    use = ways.record("one.a", 'device = "H100"\nuse = "one.b"', "sm_90a")
    used = ways.record("one.b", 'device = "80GB"\nparams = { threads = 128 }', "sm_90a", min_rows=9)
    monkeypatch.setenv("CAKE_JIT_ROUTES", str(ways.routes(tmp_path, use, used)))
    found = programs_of(select("one.a", None, {}), "sm_90a")
    assert {(each.form, each.params["threads"]) for each in found} == {
        ("one.a", 256),
        ("one.b", 256),
        ("one.b", 128),
    }
    assert cake_jit.route("one.a", "sm_90a", 1, device=H100, rows=9).params["threads"] == 128


def test_a_usage_record_made_at_some_rows_serves_all(write, tmp_path, monkeypatch):
    write(scaled.record(FORM, "max_rows = 8"))
    monkeypatch.setenv("CAKE_JIT_RECORD", str(usage := tmp_path / "usage.txt"))
    monkeypatch.setattr(dispatch, "bind", lambda *_: None)
    cake_jit.load(FORM, "cpu", 1, rows=100)
    assert "rows" not in usage.read_text()
    programs = programs_of(select("*", usage, {}), "cpu")
    assert sorted(each.params["chunk"] for each in programs) == [1024, 16384]


def test_a_multiple_of_the_rows_chooses_a_record(write):
    write(record(128), record(256, "rows_multiple = 32"), record(512, "rows_multiple = 128"))
    found = [threads(rows=rows) for rows in (None, 31, 48, 32, 96, 128, 384)]
    assert found == [128, 128, 128, 256, 256, 512, 512]
    programs = programs_of(select(FORM, None, {}), "sm_90a")
    assert {each.params["threads"] for each in programs} == {128, 256, 512}
    explained = cli("routes", "explain", f"--form={FORM}", "--arch=9.0", "--size=9", "--rows=96")
    assert "rows are not a multiple of 128" in explained.stdout


@pytest.mark.parametrize("multiple", ["0", "48", "true"])
def test_a_multiple_is_a_power_of_two(write, multiple):
    write(record(128, f"rows_multiple = {multiple}"))
    with pytest.raises(RouteError, match="rows_multiple must be a"):
        threads()


def test_a_colwise_quantizer_states_its_padded_rows():
    x = torch.zeros(2, 21, 32)
    counts = torch.zeros(2, dtype=torch.int32)

    def rows(counts=None, **settings):
        return QUANTIZE.plan((x, None, None, None, counts, None, None, Settings(**settings))).rows

    assert rows() is None
    assert [rows(colwise=True), rows(colwise=True, pad_to=32)] == [42, 64]
    assert rows(counts, colwise=True) == 21
