"""Work grows in proportion to the number of records and of ledger lines. Calls are counted."""

import cProfile
import dataclasses
import itertools
import json
import pstats
import signal

import pytest
from support import FIXTURES, FWD_ROW, SHIPPED

from cake_jit.cli import main
from cake_jit.routing.editor import spell_record
from cake_jit.routing.record import MAX_SIZE, Record
from cake_jit.tuning import evidence, ledger

FAMILY = SHIPPED.family_of(FWD_ROW.name)
ARCH = "sm_90a"
USER = "gated_act.mxfp8_fwd_col"  # whose records use FWD_ROW
CHOSEN = "--form=gated_act.mxfp8_fwd_*"
EXPLAIN = ["routes", "explain", f"--arch={ARCH}", "--size=5"]


@pytest.fixture(scope="module")
def programs():
    choices = FAMILY.backends["cuda"].params.by_name
    every = itertools.product(*(choice.values for choice in choices.values()))
    params = (dict(zip(choices, values, strict=True)) for values in every)
    legal = (each for each in params if not FAMILY.broken_rule(FWD_ROW.name, "cuda", each))
    return [FWD_ROW.program(ARCH, **each) for each in itertools.islice(legal, 200)]


def write(file, programs):
    """Open-ended records, each with five lines. Those of every other record have an old hash."""
    base, records, lines = ledger.read(FIXTURES / "ledger_v1.jsonl")[1], [], []
    for index, program in enumerate(programs):
        record = Record(FWD_ROW.name, (ARCH,), 10 * index, MAX_SIZE, {}, program.params, "")
        records += [record, record._replace(form=USER, use=FWD_ROW.name)]
        hash = "0" * 20 if index % 2 else program.hash
        for size in range(10 * index, 10 * index + 5):
            line = dataclasses.replace(
                base, arch=ARCH, size=size, workload=str(size), hash=hash, params=program.params
            )
            lines += [line, dataclasses.replace(line, operation=USER, implementation=FWD_ROW.name)]
    file.write_text("\n\n".join(["version = 1", *map(spell_record, records)]))
    ledger.append(ledger.beside(file), lines)


@pytest.fixture
def calls_of(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # the command's handler of SIGTERM
    monkeypatch.chdir(tmp_path)
    # The shipped ledgers would add the same calls to every count.
    monkeypatch.setattr(evidence, "ledgers_of", lambda table: map(ledger.beside, table.user_files))
    names = itertools.count()

    def count(command, programs):
        write(file := tmp_path / f"{next(names)}.toml", programs)
        monkeypatch.setenv("CAKE_JIT_ROUTES", str(file))
        capsys.readouterr()
        with cProfile.Profile() as profile:
            assert main(command) == 0
        return pstats.Stats(profile).total_calls

    return count


@pytest.mark.parametrize("distinct", [True, False], ids=["distinct params", "equal params"])
@pytest.mark.parametrize(
    "command",
    [
        ["routes", "list", CHOSEN],
        ["routes", "check"],
        [*EXPLAIN, f"--form={FWD_ROW.name}"],
        [*EXPLAIN, f"--form={USER}"],
        ["report"],
    ],
    ids=["list", "check", "explain", "explain a use", "report"],
)
def test_work_is_linear(calls_of, programs, command, distinct):
    programs = programs if distinct else programs[:1] * 200
    # The first run fills the caches, for a measured record and for a stale one.
    _, small, middle, large = (calls_of(command, programs[:n]) for n in (2, 10, 40, 70))
    assert large - middle < 1.05 * (middle - small)


def test_each_of_many_records_has_its_own_evidence(calls_of, programs, capsys):
    calls_of(["routes", "list", CHOSEN, "--json"], programs)
    rows = json.loads(capsys.readouterr().out)["records"]
    mine = [row for row in rows if "0.toml" in row["source"]]
    found = {
        form: [r["evidence"] for r in mine if r["form"] == form] for form in (FWD_ROW.name, USER)
    }
    assert found[FWD_ROW.name] == ["measured", "stale"] * 100
    assert found[USER] == ["measured"] * 199 + ["stale"]
