import dataclasses
import json

import pytest
from support import FIXTURES

from cake_jit.tuning import ledger

V1 = FIXTURES / "ledger_v1.jsonl"


@pytest.mark.parametrize("file", [V1, FIXTURES / "ledger_v2.jsonl"])
def test_every_version_loads_whole(file):
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    for line, measurement in zip(lines, ledger.read(file), strict=True):
        assert (line | {"version": 2}).items() <= measurement.to_json().items()
        assert None not in measurement.to_json().values()


def test_the_record_and_what_it_displaced():
    base = ledger.read(V1)[0]
    history = [("peer", "", 10), ("cake_jit", "a", 12), ("cake_jit", "b", 8), ("cake_jit", "b", 9)]
    history.append(("cake_jit", "c", 11))
    measurements = [
        dataclasses.replace(
            base, implementation=name, hash=hash, microseconds=time, date=f"2026-01-0{day}"
        )
        for day, (name, hash, time) in enumerate(history, 1)
    ]

    def after(count):
        (standing,) = ledger.standings(reversed(measurements[:count]))
        return standing.record.microseconds, standing.displaced and standing.displaced.microseconds

    assert [after(n) for n in range(1, 6)] == [(10, None), (10, None), (8, 10), (9, 10), (10, 9)]


def test_merge_keeps_only_the_latest(tmp_path):
    old = ledger.read(V1)
    ledger.merge(tmp_path / "l.jsonl", old)
    new = dataclasses.replace(old[0], microseconds=1e6, date=ledger.now())
    ledger.merge(tmp_path / "l.jsonl", [new])
    kept = ledger.read(tmp_path / "l.jsonl")
    assert (len(kept), new in kept, old[0] in kept) == (len(old), True, False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_is_added_to(tmp_path, encoding):
    file, old = tmp_path / "l.jsonl", ledger.read(V1)
    file.write_bytes(V1.read_text().rstrip().replace("\n", "\r\n\r\n").encode(encoding))
    ledger.append(file, old[:1])
    assert ledger.read(file) == old + old[:1]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"version": 3}, "format version 3"),
        ({"microseconds": 0}, "microseconds cannot be 0"),
        ({"microseconds": float("nan")}, "microseconds cannot be nan"),
        ({"size": "big"}, "size cannot be 'big'"),
        ({"flops": 1.5}, "flops cannot be 1.5"),
        ({"params": {"a": []}}, "params cannot be"),
        ({"hardwear": "x"}, "did you mean 'hardware'"),
        ({"method": "x" * 20_000}, "longer than the limit"),
        ('{"version": 1, "opera', "must be a JSON object"),
        pytest.param("[" * 9000, "must be a JSON object", id="nested"),
    ],
)
def test_a_bad_line_is_named(tmp_path, changes, words):
    good = ledger.read(V1)[0].to_json()
    bad = changes if isinstance(changes, str) else json.dumps(good | changes)
    (tmp_path / "l.jsonl").write_text(f"{json.dumps(good)}\n{bad}\n")
    with pytest.raises(ValueError, match=f"l.jsonl, line 2: .*{words}"):
        ledger.read(tmp_path / "l.jsonl")


@pytest.mark.parametrize("text", ["version = 1", '{"prompt": "Hello"}\n'])
def test_another_kind_of_file_is_not_added_to(tmp_path, text):
    (other := tmp_path / "other").write_text(text)
    with pytest.raises(ValueError, match="is not a ledger"):
        ledger.append(other, ledger.read(V1))
    assert other.read_text() == text


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ("2026-01-01T12:00:00+09:00", "2026-01-01T04:00:00+00:00"),
        ("2026-01-02T01:00:00Z", "2026-01-01T20:00:00-08:00"),
        ("2026-01-01T12:00:00+09:00", "2026-01-01T04:00:00"),
        ("2026-01-01T04:00:00Z", "2026-01-01T04:00:00.5Z"),
        ("last week", "0001-01-01T00:00:00+09:00"),
        ("run 1", "run 2"),
    ],
)
def test_dates_are_compared_as_instants(tmp_path, earlier, later):
    base = ledger.read(V1)[1]
    old, new = (dataclasses.replace(base, date=date) for date in (earlier, later))
    ledger.merge(tmp_path / "l.jsonl", [new, old])
    assert ledger.read(tmp_path / "l.jsonl") == [new]
    (standing,) = ledger.standings([new, dataclasses.replace(old, implementation="torch")])
    assert standing.routed == new
