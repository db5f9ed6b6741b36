"""The package as it is installed."""

import ast
import graphlib
import importlib.util
import re
import sys
import zipfile
from pathlib import Path

import pytest
from processes import python, run
from support import FWD_ROW, ROOT

import cake_jit


@pytest.mark.slow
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


# Each may import itself and those on earlier lines.
LAYERS = [
    ["errors", "scalars"],
    ["settings"],
    ["locks"],
    ["textfile", "activation", "formats", "quantized"],
    ["jit", "numerics"],
    ["routing"],
    ["ops"],
    ["families"],
    ["reference"],
    ["tuning", "nn", "losses"],
    ["warming"],
    ["integrations"],
    ["patching", "cli"],
    ["__init__", "__main__"],
]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names}


def imported(source, package):
    """The full names, wherever in the file they are imported, and however."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom():
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)
            case ast.Attribute(value=ast.Name(id="cake_jit")):  # the package loads these lazily
                yield f"cake_jit.{node.attr}"
            case ast.Call(args=[ast.Constant(name) | ast.JoinedStr([ast.Constant(name), *_]), *_]):
                if ast.unparse(node.func).endswith(("import_module", "__import__")):
                    yield name


def forbidden_imports(source, path):
    """`path` is within the package. The result names layers."""
    own, found = path.parts[0].removesuffix(".py"), set()
    for name in imported(source, ".".join(["cake_jit", *path.parent.parts])):
        top, layer, *_ = *name.split("."), ""
        if top == "cake_jit" and layer in cake_jit.__all__:
            found.add(getattr(cake_jit, layer).__module__.split(".")[1])
        elif top == "cake_jit" and layer in RANKS:
            found.add(layer)
    return {layer for layer in found - {own} if RANKS[layer] >= RANKS[own]}


def test_imports_run_one_way():
    package = ROOT / "cake_jit"
    sources = {file.relative_to(package): file.read_text() for file in package.rglob("*.py")}
    assert {path.parts[0].removesuffix(".py") for path in sources} == RANKS.keys()
    found = {str(path): forbidden_imports(source, path) for path, source in sources.items()}
    assert {path: layers for path, layers in found.items() if layers} == {}


@pytest.mark.parametrize("layer", ["jit", "routing"])
def test_no_modules_import_each_other(layer):
    files = {f"cake_jit.{layer}.{f.stem}": f for f in (ROOT / "cake_jit" / layer).glob("*.py")}
    graph = {
        module: {".".join(name.split(".")[:3]) for name in imported(file.read_text(), "cake_jit")}
        for module, file in files.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= files.keys()


@pytest.mark.parametrize(
    ("path", "source", "layers"),
    [
        ("routing/table.py", "import cake_jit.nn", {"nn"}),
        ("routing/table.py", "def f():\n from cake_jit import settings, ops", {"ops"}),
        ("routing/table.py", "from cake_jit import patch", {"patching"}),
        ("routing/table.py", "import cake_jit\ncake_jit.rms_norm", {"families"}),
        ("families/rms_norm/op.py", "from ...tuning.ledger import read", {"tuning"}),
        ("jit/load.py", "importlib.import_module(f'cake_jit.cli.{name}')", {"cli"}),
        ("nn/mlp.py", "from cake_jit.tuning import timer", {"tuning"}),
        ("settings.py", "from . import jit", {"jit"}),
        ("ops/library.py", "from . import outputs  # as in cake_jit.nn", set()),
    ],
)
def test_an_import_against_the_order_is_found(path, source, layers):
    assert forbidden_imports(source, Path(path)) == layers


@pytest.mark.parametrize("layer", ["jit", "routing", "ops", "tuning"])
def test_the_shared_layers_know_no_family(layer):
    families = [file.parent.name for file in ROOT.glob("csrc_templates/*/family.toml")]
    for file in (ROOT / "cake_jit" / layer).rglob("*.py"):
        assert [
            name for name in families if re.search(rf"(?<![a-z]){name}", file.read_text())
        ] == [], file
