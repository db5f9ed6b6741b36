"""`cake-jit prewarm`, `show` and `doctor`"""

import json
import os
import pty
import re

import pytest
from processes import CLI, PREWARM_ONE, cli, finish, start
from support import BWD_BOTH, FWD_ROW, SHIPPED

import cake_jit
from cake_jit.jit import cache
from cake_jit.routing.devices import target_of

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
ROUTED = cake_jit.route(FWD_ROW.name, "cpu", 0).program


def count_forms(device):
    arch = target_of(device).arch
    return sum(bool(SHIPPED.spans(form, arch, {}).programs) for form in SHIPPED.forms())


def test_prewarm_prints_plain_lines_to_a_log(quick_cache):
    result = cli(*PREWARM_ONE, "--option", "dtype=BF16", "--json")
    assert json.loads(result.stdout)["built"] == [f"cpu/{ROUTED.hash}"]
    assert re.fullmatch(r"\[0/2, 0 s\] .*\n\[2/2, \d+ s\] built gated_act.*\n", result.stderr)
    assert cli(*PREWARM_ONE, "--check").stdout == "all 2 entries are cached\n"


def test_prewarm_redraws_one_line_on_a_terminal(quick_cache):
    screen, terminal = pty.openpty()
    finish(start(*CLI, *PREWARM_ONE, stderr=terminal))
    shown = os.read(screen, 4096)
    assert b"\r\x1b[K[2/2" in shown
    assert b"\n" not in shown


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["prewarm"], 2, "required: --arch"),
        (["prewarm", "--arch", "9.0", "7.5;8.0"], 1, "unknown architecture '7.5'"),
        (["prewarm", "--arch=cpu", "--option=dtype"], 1, "must be like dtype=bf16"),
        (["prewarm", "--arch=cpu", "--option=dtype=bf16,fp4"], 1, "got 'fp4'"),
        (["prewarm", "--arch=cpu", "--from=/missing"], 1, "/missing: cannot be read"),
        (["prewarm", "--arch=cpu", "-j0"], 2, "positive integer"),
        (["prewarm", "--arch=8.9+PTX,SM90", "--check"], 1, "prewarm --arch sm_89"),
        (["show", "../x"], 1, "hex digits"),
        (["show", "00000"], 1, "no cache holds 00000"),
        (["show", ROUTED.hash], 1, "cake-jit prewarm --arch cpu"),
        (["cache"], 2, "required"),
        ([], 2, "required"),
    ],
)
def test_failures_have_a_message_and_no_traceback(empty_cache, arguments, status, words):
    result = cli(*arguments, "--json", status=status)
    assert words in json.loads(result.stdout)["error"]
    assert result.stderr.startswith("cake-jit: ")


def test_show():
    route = cake_jit.route(BWD_BOTH.name, "sm_90a", 2**30)
    cache.obtain(route.program.units("sm_90a"))
    (build,) = json.loads(cli("show", route.program.hash[:8], "--arch=9.0", "--json").stdout)[
        "builds"
    ]
    assert [os.path.basename(path) for path in build["sources"]] == [
        "config.h",
        "kernel.cu",
        "binding.cc",
    ]
    assert "--fmad=false" in build["flags"]
    tile = route.params["tile_rows"] * route.params["tile_cols"]
    rows_per_thread = route.params["rows_per_thread"] * route.params["batches"]
    names = [kernel["kernel"] for kernel in build["kernels"]]
    assert names == ["gated_act_aligned", "gated_act_any", "gated_act_whole"]  # sum_rows is empty
    for kernel in build["kernels"]:
        assert kernel["threads"] == tile // 8 // rows_per_thread
        staged = 2 * tile * 2 + 4 * tile // 32  # two tiles, four of scales
        realigned = tile if kernel["kernel"] == "gated_act_aligned" else 0
        assert kernel["shared_bytes"] == staged + realigned
        assert 16 <= kernel["registers"] <= 255
    text = cli("show", route.program.hash, "--source").stdout
    assert "spill bytes" in text
    assert 'constexpr const char* stage = "bwd";' in text


def test_doctor_on_a_healthy_host(empty_cache):
    report = json.loads(cli("doctor", "--json", env={"CAKE_JIT_CACHEDIR": "x"}).stdout)
    assert report["problems"] == []
    assert "did you mean 'CAKE_JIT_CACHE_DIR'" in report["warnings"][0]
    for device, words in report["devices"].items():
        assert words.endswith(f": {count_forms(device)} of {count_forms(device)} forms")
    assert not empty_cache.exists()


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"PATH": "/missing"}, "install g++"),
        ({"CAKE_JIT_NO_COMPILE": "1"}, "cake-jit prewarm --arch cpu"),
        ({"CAKE_JIT_PREBUILT": "/missing"}, "CAKE_JIT_PREBUILT names /missing"),
        ({"CAKE_JIT_ROUTES": "/missing.toml"}, "/missing.toml: cannot be read"),
    ],
)
def test_doctor_says_what_is_wrong(empty_cache, env, words):
    assert re.search(
        f"(?s)Problem: .*{re.escape(words)}", cli("doctor", env=env | NO_GPU, status=1).stdout
    )


def test_doctor_is_content_with_an_image_that_holds_some_forms(quick_cache):
    cli(*PREWARM_ONE)
    output = cli("doctor", env={"PATH": "/missing", "CAKE_JIT_NO_COMPILE": 1, **NO_GPU}).stdout
    assert f": 1 of {count_forms('cpu')} forms" in output
    assert "install g++" not in output
