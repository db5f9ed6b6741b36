"""The package as it is installed."""

import ast
import sys
import zipfile

import pytest
from processes import python, run
from support import FWD_ROW, ROOT

import cake_jit


def test_a_wheel_built_from_the_sdist_works_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-d", tmp_path, "-t"]
    run(*build, "sdist", cwd=ROOT)
    run("tar", "xf", *tmp_path.glob("*.tar.gz"), "--strip-components=1", cwd=tmp_path)
    run(*build, "wheel", cwd=tmp_path)
    site = tmp_path / "a site's $folder"
    zipfile.ZipFile(*tmp_path.glob("*.whl")).extractall(site)
    assert sorted(path.name.partition("-")[0] for path in site.iterdir()) == ["cake_jit"] * 2

    output = python(
        f"""
        import torch, cake_jit
        q = cake_jit.silu_and_mul_mxfp8_quantize(torch.full((1, 64), 32.0).bfloat16())
        assert cake_jit.dequantize(q.row_output, q.row_scales).unique().tolist() == [1024]
        route = cake_jit.route("{FWD_ROW.name}", "sm_90a", 0)
        print(route.program.hash, route.source)
        """,
        cwd="/",
        # ninja is in the environment's own folder, which is not on this PATH.
        env={
            "PYTHONPATH": ":".join([str(site), *sys.path[1:]]),
            "PATH": "/usr/bin:/bin",
            "CAKE_JIT_CACHE_DIR": tmp_path / "cache",
        },
    ).stdout
    assert output.startswith(f"{cake_jit.route(FWD_ROW.name, 'sm_90a', 0).program.hash} {site}")


def test_type_checkers_and_the_lazy_loader_see_the_same_names():
    tree = ast.parse((ROOT / "cake_jit/__init__.py").read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    declared = {alias.name: node.module for node in imports for alias in node.names}
    assert sorted(declared) == sorted(cake_jit.__all__)
    assert {name: getattr(cake_jit, name).__module__ for name in cake_jit.__all__} == declared
    assert set(cake_jit.__all__) <= set(dir(cake_jit))
    with pytest.raises(AttributeError, match="no attribute 'nothing'"):
        _ = cake_jit.nothing


LAYERS = ["jit", "routing", "reference", "ops", "tuning", "cli"]


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_imports_run_one_way(layer):
    for file in (ROOT / "cake_jit" / layer).rglob("*.py"):
        text = file.read_text()
        assert not [
            above for above in LAYERS[LAYERS.index(layer) + 1 :] if f"cake_jit.{above}" in text
        ]
        assert layer not in ("jit", "routing") or "gated_act" not in text
