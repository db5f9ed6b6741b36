"""From timings to records."""

import itertools
import random

from cake_jit.routing.record import MAX_SIZE, Record, group_by_form, winners
from cake_jit.tuning.cover import Choice, Neighbours, Point, cover, overlay, widen


def test_a_gain_within_noise_is_not_worth_a_change():
    def worth(old, noise):
        return Point(1, {"old": old, "new": 100}, noise, "old").is_worth_changing

    assert [worth(101, 0), worth(103, 0), worth(108, 0.05), worth(112, 0.05)] == [0, 1, 0, 1]


def test_cover_is_the_fewest_records_near_the_best():
    generator = random.Random(0)
    for _ in range(100):
        points = [
            Point(size, {name: generator.choice([100, 100.4, 110]) for name in "abc"}, 0, "a")
            for size in range(5)
        ]
        choices = cover(points, [True] * 5)
        chosen = [program for low, high, program in choices for _ in range(low, high + 1)]
        assert all(point.is_near_best(name) for point, name in zip(points, chosen, strict=True))
        fewest = min(
            len(list(itertools.groupby(names)))
            for names in itertools.product("abc", repeat=5)
            if all(map(Point.is_near_best, points, names))
        )
        assert len(choices) == fewest


def test_cover_leaves_alone_a_size_that_gains_nothing():
    points = [
        Point(size, {"old": old, "new": 100}, 0, "old") for size, old in enumerate([150, 101, 150])
    ]
    choices = cover(points, [point.is_worth_changing for point in points])
    assert choices == [Choice(0, 0, "new"), Choice(2, 2, "new")]


def test_widen_meets_at_powers_of_two():
    choices = [Choice(100, 100, "a"), Choice(10_000, 10_001, "b"), Choice(10_002, 10_002, "c")]
    assert widen(choices, [100, 10_000, 10_001, 10_002]) == [
        Choice(0, 1023, "a"),
        Choice(1024, 10_001, "b"),
        Choice(10_002, MAX_SIZE, "c"),
    ]


def test_overlay_changes_the_new_sizes_and_no_others():
    generator = random.Random(0)

    def record(low, high, name, when=True):
        return Record("f", ("cpu",), low, high, {"o": 1} if when else {}, {"p": name}, name)

    def some(prefix, when):
        lows = generator.sample(range(40), 3)
        return [record(n, generator.choice([n + 9, MAX_SIZE]), f"{prefix}{n}", when) for n in lows]

    def routing(records):
        runs = winners([group_by_form(records)["f"]])
        steps = [record for low, high, record in runs for _ in range(low, min(high + 1, 60))]
        return [each and each.params["p"] for each in steps]

    for _ in range(300):
        old, others = some("old", True), some("other", False)
        low, high = sorted(generator.sample(range(50), 2))
        expected = routing(old + others)
        expected[low : high + 1] = ["new"] * (high + 1 - low)
        written = overlay(old, [record(low, high, "new")], Neighbours(others, [], []))
        assert routing(written + others) == expected
