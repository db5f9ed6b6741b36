"""Runs six MXFP8 forms from an empty cache: route, cold build, warm hit, bytes and speed."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # nothing here needs it
    import torch

import cake_jit
from cake_jit import reference
from cake_jit.routing.devices import target_of
from cake_jit.tuning import bench, timer

SIDES = {"row": (True, False), "col": (False, True), "both": (True, True)}
FORMS = [f"gated_act.mxfp8_{direction}_{sides}" for direction in ("fwd", "bwd") for sides in SIDES]
ROW = "{:<25} {:<20} {:>7} {:>8} {:>6} {:>10} {:>7} {:>8}"


def call(module, form, x, grad):
    rowwise, colwise = SIDES[form.rpartition("_")[2]]
    if "fwd" in form:
        return module.silu_and_mul_mxfp8_quantize(x, rowwise=rowwise, colwise=colwise)
    return module.silu_and_mul_mxfp8_quantize_backward(x, grad, rowwise=rowwise, colwise=colwise)


def load_seconds(form, device, size):
    start = time.perf_counter()
    cake_jit.load(form, device, size)
    return time.perf_counter() - start


def show(device, shape):
    (rows, k), arch = shape, target_of(device).arch
    x, grad = (torch.randn(rows, n, dtype=torch.bfloat16, device=device) for n in (2 * k, k))
    print(f"{bench.hardware(device)}, {arch}, M x K = {rows} x {k}\n\nRoutes")
    routes = {form: cake_jit.route(form, arch, rows * k) for form in FORMS}
    for form, route in routes.items():
        params = " ".join(f"{name}={value}" for name, value in route.params.items())
        print(f"{form:<25} from size {route.min_size:<10} {params}", flush=True)

    cold = [load_seconds(form, device, rows * k) for form in FORMS]
    again = [sys.executable, __file__, "--device", str(device), "--load-only", str(rows * k)]
    forbidden = {**os.environ, "CAKE_JIT_NO_COMPILE": "1"}
    warm = json.loads(subprocess.check_output(again, env=forbidden))

    print(
        "\n"
        + ROW.format("", "program", "cold s", "warm ms", "bytes", "time us", "GB/s", "of floor")
    )
    all_equal = True
    for form, built, hit in zip(FORMS, cold, warm, strict=True):
        pairs = zip(call(cake_jit, form, x, grad), call(reference, form, x, grad), strict=True)
        equal = all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)
        all_equal &= equal
        (speed,) = bench.bench(bench.subject_of(form, device), shape, rounds=11)
        cells = [f"{built:.2f}", f"{hit * 1000:.1f}", "equal" if equal else "DIFFER"]
        cells += [f"{speed.microseconds:.1f}", f"{speed.gigabytes_per_second:.0f}"]
        print(ROW.format(form, routes[form].program.hash, *cells, f"{speed.share_of_floor:.0%}"))
    print(
        "\ncold: build and load; the first also builds the binding that all six share."
        "\nwarm: load in a new process that may not compile; the first also imports tvm-ffi."
        "\nbytes: all four outputs against the PyTorch reference."
        f"\ntime: {timer.method(device)}."
        "\nfloor: a copy that moves as many bytes."
    )
    return all_equal


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--load-only", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    target_of(args.device)
    device = torch.empty(1, device=args.device).device
    if args.load_only:
        print(json.dumps([load_seconds(form, device, args.load_only) for form in FORMS]))
        return 0
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(CAKE_JIT_CACHE_DIR=cache, CAKE_JIT_PREBUILT="", CAKE_JIT_NO_COMPILE="")
        return 0 if show(device, (16384, 7168) if device.type == "cuda" else (1024, 2048)) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (cake_jit.CakeJitError, ValueError) as error:
        sys.exit(f"demo: {error}")
