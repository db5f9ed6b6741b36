"""`prewarm`, `warmup`, `is_supported` and usage records."""

import re
import shlex
import sys

import pytest
import torch
from processes import ONE_CALL, SIX_FORMS, cli, entries, finish, forked, start
from support import BWD_BOTH, FIXTURES, FORMS, FWD_ROW, SHIPPED, normals

import cake_jit
from cake_jit.routing.devices import target_of
from cake_jit.routing.usage import Use, read_uses

HEADER = "# cake_jit usage record, version 1\n"
FLAGS = ["adjusted", "gated", "interleaved", "match_eager", "weighted", "skip_padding"]
DEFAULTS = {"dtype": "bf16", "activation": "silu"} | {flag: flag == "gated" for flag in FLAGS}
LINE = f"{FWD_ROW.name} {' '.join(f'{k}={v}'.lower() for k, v in DEFAULTS.items())}\n"


@pytest.mark.slow
def test_prewarm_builds_every_size_route_of_the_default_options():
    result = cake_jit.prewarm("9.0; cpu", SIX_FORMS)
    expected = {
        f"{arch}/{program.hash}"
        for arch in ("sm_90a", "cpu")
        for form in FORMS
        for gpu in ("", "NVIDIA H200")
        for rows in (31, 32)
        for program in SHIPPED.spans(form.name, arch, {}, gpu, rows).programs
    }
    (binding,) = {*result.built, *result.cached} - expected
    assert binding.startswith("host/")
    assert len(result.built + result.cached) == len(expected) + 1
    assert cake_jit.prewarm(["sm_90a", "cpu"], SIX_FORMS, check=True).built == ()


def test_check_builds_nothing(empty_cache):
    with pytest.raises(cake_jit.NotPrebuiltError, match="and 6 more are not in any cache"):
        cake_jit.prewarm("cpu", SIX_FORMS, check=True)
    assert not empty_cache.exists()


def test_a_forbidden_compile_gives_the_command_that_fixes_it(quick_cache, monkeypatch):
    monkeypatch.setenv("CAKE_JIT_NO_COMPILE", "1")
    with pytest.raises(cake_jit.NotPrebuiltError, match="CAKE_JIT_NO_COMPILE is set") as error:
        BWD_BOTH.call(*normals(4, 32))
    assert not quick_cache.exists()
    cli(*shlex.split(re.search("cake-jit (.*)", str(error.value))[1]))
    BWD_BOTH.call(*normals(4, 32))


def test_a_recorded_run_is_served_at_every_size_with_no_compiler(device, quick_cache, tmp_path):
    record = tmp_path / "new/usage.txt"
    x = f"torch.ones(rows, 2048, device='{device}').bfloat16()"
    call = f"cake_jit.silu_and_mul_mxfp8_quantize({x})"
    forked(f"import torch, cake_jit; rows = 1; {call}", env={"CAKE_JIT_RECORD": record})
    assert record.read_text() == HEADER + LINE
    arch = target_of(device).arch
    cli("prewarm", "--arch", arch, "--from", record)
    assert len(entries(quick_cache)) == len(SHIPPED.programs(FWD_ROW.name, arch, {}))
    forked(
        f"""
        import shutil, torch, cake_jit
        cake_jit.warmup("{device}", record="{record}")
        assert torch.ops.cake_jit.silu_and_mul_mxfp8_quantize
        shutil.rmtree("{quick_cache}")  # all is loaded
        for rows in (1, 100, 3000, 40000):
            {call}
        """,
        env={"CAKE_JIT_NO_COMPILE": "yes", "CAKE_JIT_RECORD": tmp_path / "second.txt"},
    )


def test_many_processes_append_a_line_once(tmp_path):
    code = """
from cake_jit.routing import table, usage
for form in table.current_table().matching("gated_act.*"):
    usage.note(usage.Use(form, {}))
"""
    env = {"CAKE_JIT_RECORD": tmp_path / "usage.txt"}
    for process in [start(sys.executable, "-c", code, env=env) for _ in range(8)]:
        finish(process)
    assert len((tmp_path / "usage.txt").read_text().splitlines()) == 1 + len(
        SHIPPED.matching("gated_act.*")
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_that_someone_edited_is_added_to(tmp_path, monkeypatch, encoding):
    file = tmp_path / "usage.txt"
    file.write_bytes("# mine\r\nmxfp8_bwd_both".encode(encoding))
    monkeypatch.setenv("CAKE_JIT_RECORD", str(file))
    cake_jit.load(FWD_ROW.name, "cpu", 1)
    assert read_uses(file, SHIPPED) == [
        Use(BWD_BOTH.name, {}),
        Use(FWD_ROW.name, DEFAULTS),
    ]


def test_a_record_that_cannot_be_written_does_not_stop_a_call(tmp_path):
    assert "cannot add" in forked(ONE_CALL, env={"CAKE_JIT_RECORD": tmp_path}).stderr


def test_version_1_records_load_even_when_concatenated(tmp_path):
    data = (FIXTURES / "usage_v1.txt").read_bytes()
    (tmp_path / "all.txt").write_bytes(data.rstrip() + b"\xef\xbb\xbf" + data)
    backward = [form for form in SHIPPED.forms() if "bwd" in form]
    assert BWD_BOTH.name in backward
    once = [Use(FWD_ROW.name, {"dtype": "bf16"}), *(Use(form, {}) for form in backward)]
    assert read_uses(tmp_path / "all.txt", SHIPPED) == once * 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\ngated_act.mxfp8_fwd_rwo", "line 2: unknown form .* did you mean"),
        ("mxfp8_fwd_row dtype=fp4", 'line 1: option dtype must be one of "bf16"'),
        ("mxfp8_fwd_row dtpye=bf16", "did you mean 'dtype'"),
        ("mxfp8_fwd_row mxfp8_fwd_col", "expected NAME=VALUE"),
        ("mxfp8_fwd_row dtype=bf16 dtype=bf16", "given twice"),
        (HEADER.replace("1", "2") + LINE, "format version 2"),
        (HEADER, "names none of the chosen forms"),
        pytest.param("#" * (5 << 20), "larger than the limit of 4 MiB", id="oversized"),
        (None, "cannot be read: No such file"),
    ],
)
def test_a_bad_record_is_named(tmp_path, text, words):
    if text is not None:
        (tmp_path / "usage.txt").write_text(text)
    with pytest.raises(ValueError, match=f"usage.txt.*{words}"):
        cake_jit.prewarm("cpu", record=tmp_path / "usage.txt")


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"forms": []}, "at least one form"),
        ({"forms": "*nothing*"}, "unknown form"),
        ({"jobs": 0}, "jobs must be a positive integer"),
        ({"dtpye": "bf16"}, "did you mean 'dtype'"),
    ],
)
def test_bad_arguments(keywords, words):
    with pytest.raises(ValueError, match=words):
        cake_jit.prewarm("cpu", **keywords)


def test_is_supported_builds_and_writes_nothing(device, empty_cache):
    support = cake_jit.is_supported(device)
    assert support
    assert support.reason is None
    assert not empty_cache.exists()


@pytest.mark.parametrize(
    ("arguments", "env", "words"),
    [
        (["meta"], {}, "must be the CPU or an NVIDIA GPU"),
        (["cuda:99"], {}, "no CUDA device|must be one of"),
        ([object()], {}, "device must be like"),
        (["cpu", "nothing"], {}, "unknown form"),
        (["cpu", None], {}, "form"),
        (["cpu"], {"CAKE_JIT_NO_COMPILE": "1"}, "cake-jit prewarm --arch cpu"),
        (["cpu"], {"CAKE_JIT_NO_COMPILE": "perhaps"}, "must be 1 or 0"),
        (["cpu"], {"CXX": "/missing"}, "names no program"),
        (["cpu"], {"CAKE_JIT_CACHE_DIR": "/dev/null/x"}, "cannot write to the cache"),
        (["cpu"], {"CAKE_JIT_ROUTES": "/missing.toml"}, "missing.toml: cannot be read"),
    ],
)
def test_is_supported_gives_a_reason(empty_cache, monkeypatch, arguments, env, words):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    support = cake_jit.is_supported(*arguments)
    assert not support
    assert re.search(words, support.reason)


def test_a_gpu_that_is_too_old_is_not_supported(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 99)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5))
    assert "is sm_75; sm_80 or later" in cake_jit.is_supported("cuda:98").reason


def test_a_prebuilt_form_is_supported_with_no_compiler(monkeypatch):
    cake_jit.prewarm("cpu", FWD_ROW.name)
    monkeypatch.setenv("CXX", "/missing")
    assert cake_jit.is_supported("cpu", FWD_ROW.name, dtype="bf16")
