"""The arithmetic from the ranks' replies to a row of the table, on scripted replies."""

import io

import numpy as np
import pytest

from hvdbench._contenders import Contender
from hvdbench._matrix import Cell, Result, measure
from hvdbench._table import Table
from hvdbench._worker import _contribution

pytestmark = pytest.mark.ranks(1)

OURS, FAST, SLOW = Contender("ours", "shm"), Contender("fast", None), Contender("slow", None)


class ScriptedGroup:
    def __init__(self, name, turns):
        self.name, self.turns = name, turns

    def ask(self, request):
        if request["step"] == "time":
            self.turns.append(self.name)
            return [{"seconds": 1.0, "extra_bytes": 5}, {"seconds": 3.0, "extra_bytes": 9}]
        return [{"wrong": 1}, {"wrong": 2}]


def test_contenders_take_turns_and_the_worst_rank_counts():
    turns = []
    groups = {OURS: ScriptedGroup("a", turns), FAST: ScriptedGroup("b", turns)}
    result, _ = measure(Cell(2, "float32", 1), groups, repeats=3)
    assert "".join(turns[-6:]) == "ab" + "ba" + "ab"
    assert (result.samples, result.wrong, result.extra_bytes) == ([3.0] * 3, 3, 9)


def test_columns():
    cell = Cell.of_size(4, "float32", 999_997)
    results = [
        Result(cell, OURS, [0.0004, 0.0005, 0.0009], extra_bytes=3 << 20),
        Result(cell, FAST, [0.0001], wrong=7),
        Result(cell, SLOW, [0.001]),
    ]
    out = io.StringIO()
    Table([OURS, FAST, SLOW], out).cell(results)
    assert [" ".join(line.split()) for line in out.getvalue().splitlines()] == [
        "1000000 B ours 500 2.00 3.00 0 50% 2.00x 3.0",
        "1000000 B fast 100 10.00 15.00 7 - - -",
        "1000000 B slow 1,000 1.00 1.50 0 - 1.00x -",
    ]


@pytest.mark.parametrize("size", [1, 2, 3, 63, 64, 300])
def test_checked_data_differs_by_rank_and_sums_exactly_in_any_dtype(size):
    data = np.array([_contribution(rank, size, False) for rank in range(size)])
    assert len({row.tobytes() for row in data}) == size
    assert 1 <= data.sum(axis=0).min() <= data.sum(axis=0).max() <= np.iinfo(np.int8).max
