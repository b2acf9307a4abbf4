"""Correct collectives agree in shared memory. A question to the controller takes far longer."""

import pytest

from hvdtest._checker.analysis.model import Model
from hvdtest._checker.recording.board import Board
from hvdtest._checker.recording.gate import Gate
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._shared import calls as c

pytestmark = pytest.mark.ranks(1)

COUNTS = (8, 0, 24)


def terms(operation, rank, counts):
    own, each = ("float64", counts[rank]), ("float64", COUNTS)
    return {
        "Gatherv": c.Terms("Gatherv*", 1, None, own, each if rank == 1 else None),
        "Scatterv": c.Terms("Scatterv*", 1, None, each if rank == 1 else None, own),
        "Allgatherv": c.Terms("Allgatherv*", c.ANY, None, own, each),
        "Reduce_scatter": c.Terms("Reduce_scatter*", c.ANY, "SUM", each, own),
    }[operation]


@pytest.mark.parametrize("counts", [COUNTS, (8, 0, 16), (24, 0, 8), (8, 8, 24)])
@pytest.mark.parametrize("operation", ["Gatherv", "Scatterv", "Allgatherv", "Reduce_scatter"])
def test_sizes_that_vary_agree_only_if_each_fits(tmp_path, operation, counts):
    entries = []
    for rank in range(3):
        assert not any(entry.is_agreed() for entry in entries)
        recorder = Recorder(rank, 3, lambda _: None)
        recorder.board = Board(tmp_path / "board", rank, 3)
        comm = recorder.declare(c.Declared(c.COMM_WORLD, "COMM_WORLD", (0, 1, 2), "mpi"))
        entries.append(Gate(recorder).post(comm, 0, terms(operation, rank, counts)))
    assert [entry.is_agreed() for entry in entries] == [counts == COUNTS] * 3
    assert [entry.is_undecidable() for entry in entries] == [counts != COUNTS] * 3


def test_an_agreed_call_is_not_taken_for_unseen_when_its_group_is_freed():
    model, declared = Model(), c.Declared(7, "new_group", (0, 1), "torch")
    first, second = (
        c.Call(c.COLLECTIVE, 7, n, "barrier", (), c.Origin(), operation="barrier") for n in range(2)
    )
    model.read(1, c.Calls(c.pack([declared, first, second]), {}, 0, False, None, None))
    model.read(0, c.Calls(c.pack([declared, second, c.Freed(7)]), {7: 1}, 0, False, None, None))
    assert not model.comms[7].order
