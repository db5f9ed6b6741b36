"""The manual's Python examples run, its signatures are the real ones, and its links lead somewhere.
tests/hosts/test_manual_on_hosts.py has the examples that need a training library."""

import ast
import inspect
import operator
import re

import pytest
import torch
from manual import BLOCKS, PAGES, blocks, pages_with, run_examples
from support import ROOT, needs

import cake_jit
from cake_jit.routing.table import Table

AXPY = ROOT / "scripts/examples/axpy"
PYTHON_KINDS = {"", "slow", "hopper", "hosts", "signature", "excerpt"}


def name_of(value):
    return getattr(value, "page", value).name


@pytest.fixture(autouse=True)
def as_a_reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CAKE_JIT_ROUTES", str(AXPY / "routes.toml"))


def test_every_block_is_of_a_kind_that_is_tested():
    assert {each.kind for each in BLOCKS if each.language == "python"} == PYTHON_KINDS
    assert len(BLOCKS) == sum(page.read_text().count("```") for page in PAGES) // 2


@pytest.mark.parametrize("page", pages_with(""), ids=name_of)
@pytest.mark.slow
def test_the_examples_run(page, tmp_path):
    names = run_examples(page, "", tmp_path)
    tensors = [each for each in names.values() if torch.is_tensor(each)]
    assert not any(each.isnan().any() for each in tensors if each.dtype.itemsize > 1)


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with("slow"), ids=name_of)
def test_the_examples_with_a_real_model_run(page, tmp_path, capsys):
    try:
        run_examples(page, "slow", tmp_path)
    except OSError:
        needs(False, "the model")
    assert "gated_mlp, silu" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("page", pages_with("hopper"), ids=name_of)
def test_the_examples_for_hopper_run(page, tmp_path):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    assert run_examples(page, "hopper", tmp_path)["y"].isfinite().all()


@pytest.mark.parametrize("block", blocks("python", "signature"), ids=name_of)
def test_a_signature_has_the_real_names_and_defaults(block):
    found = re.findall(r"(?ms)^(?:cake_jit\.)?([\w.]+)\((.*?)\)(?: -> .*?)?$", block.code)
    assert found
    for name, parameters in found:
        owner = cake_jit.losses if name in cake_jit.losses.__all__ else cake_jit
        real = inspect.signature(operator.attrgetter(name)(owner)).parameters
        takes_any = any(each.kind == each.VAR_KEYWORD for each in real.values())
        given = ast.parse(f"def f({parameters.removesuffix(', ...')}): ...").body[0].args
        defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
        pairs = zip(given.args + given.kwonlyargs, defaults + given.kw_defaults, strict=True)
        for parameter, default in pairs:
            assert takes_any or parameter.arg in real, name
            if default and parameter.arg in real:
                assert real[parameter.arg].default == ast.literal_eval(default), name


@pytest.mark.parametrize("block", blocks("python", "excerpt"), ids=name_of)
def test_an_excerpt_is_in_the_file_that_it_names(block):
    file, *lines = block.code.splitlines()
    source = (ROOT / file.removeprefix("# ")).read_text().splitlines()
    assert [each for each in lines if each not in source and each.strip() != "..."] == []


def test_the_route_files_load(tmp_path):
    files = [each.code for each in blocks("toml", "") if each.code.startswith("version")]
    assert files
    for i, text in enumerate(files):
        (path := tmp_path / f"{i}.toml").write_text(text)
        Table([path])


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {"", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=name_of)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert anchor in anchors_of(target), (file, anchor)
