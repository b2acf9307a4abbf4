"""Sizes and types in mpi4py's rarer calls. Each program runs wrong, and then right."""

from textwrap import dedent

import pytest

pytestmark = pytest.mark.ranks(1)

PREAMBLE = """\
import time
import numpy as np, pytest
from mpi4py import MPI
comm, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
pytestmark = [pytest.mark.ranks(3), pytest.mark.parametrize("wrong", [True, False])]
"""


def check(project, source, findings):
    project.write(PREAMBLE + dedent(source))
    run = project.run(np=3)
    assert list(run.outcomes.values()) == ["failed", "passed"] * len(findings)
    for name, finding in findings.items():
        assert finding in run[f"{name}[True]"].text


def test_a_probed_message_is_compared_with_its_receive(project):
    """The controller may read of the send first, or of the receive."""
    source = """
        def test_blocking(wrong):
            if rank == 0:
                comm.Send(np.ones(2, "i8"), 1)
            elif rank == 1:
                message = comm.Mprobe(0)
                time.sleep(0.3)
                message.Recv(np.empty(2, "f8" if wrong else "i8"))

        def test_in_reverse(wrong):
            if rank == 0:
                for kind in ("i8", "f8"): comm.Send(np.ones(2, kind), 1)
                comm.Send(np.ones(1), 2)
            elif rank == 1:
                first, second = MPI.Message.Probe(comm), comm.Mprobe(0)
                second.Irecv(np.empty(2, "i8" if wrong else "f8")).Wait()
                first.Recv(buf=np.empty(2, "i8"))
            else:
                comm.Mprobe().Recv(bytearray(8))

        def test_behind_a_posted_receive(wrong):
            if rank == 0:
                for kind in ("i8", "f8"): comm.Send(np.ones(2, kind), 1)
                comm.Send(np.ones(2), 1, tag=1)
            elif rank == 1:
                request = comm.Irecv(np.empty(2, "i8"), 0, tag=0)
                comm.Mprobe(0, tag=0).Recv(np.empty(2))
                request.Wait()
                comm.Mprobe(0, tag=1).Recv(np.empty(4, "f4") if wrong else np.empty(2))
    """
    findings = {
        "test_blocking": "Recv(2 x float64, source=0, tag=0) on rank 1",
        "test_in_reverse": "Irecv(2 x int64, source=0, tag=0) on rank 1",
        "test_behind_a_posted_receive": "Recv(4 x float32, source=0, tag=1) on rank 1",
    }
    check(project, source, findings)


def test_neighbours_and_typed_blocks_are_compared(project):
    source = """
        def test_line(wrong):
            comm.Create_cart([2])  # It leaves a rank out.
            line = comm.Create_cart([3])
            width = 2 + (wrong and rank == 2)
            line.Neighbor_allgather(np.full(width, rank), received := np.full((2, width), -1))
            assert received[:, 0].tolist() == [rank - 1, rank + 1 if rank < 2 else -1]

        def test_star(wrong):
            sources, destinations = ([1, 1, 2], []) if rank == 0 else ([], [0] * (3 - rank))
            star = comm.Create_dist_graph_adjacent(sources, destinations)
            sent, received = [([], [1, 2, 3]), ([1, 2], []), ([3 - wrong], [])][rank]
            data = np.zeros(sum(received))
            star.Ineighbor_alltoallv([np.ones(sum(sent)), sent], [data, received]).Wait()
            assert data.all()

        def test_ring_of_types(wrong):
            ring = comm.Create_dist_graph_adjacent([(rank - 1) % 3], [(rank + 1) % 3])
            kinds = ["i8", "f8", "u8"]
            received = np.zeros(2, kinds[rank - 1 + (wrong and rank == 1)])
            ring.Neighbor_alltoall(np.ones(2, kinds[rank]), received)
            assert received.tolist() == [1, 1]

        def test_typed_blocks(wrong):
            kinds, offsets = [MPI.INT, MPI.DOUBLE, MPI.SHORT], [0, 16, 32]
            sent = [bytearray(48), [1, 2, 1 + (wrong and rank == 0)], offsets, kinds]
            counts = [[1, 2, 1][rank]] * 3
            comm.Alltoallw(sent, [bytearray(48), (counts, offsets), [kinds[rank]] * 3])
    """
    findings = dict.fromkeys(("test_line", "test_star", "test_typed_blocks"), "disagree in count")
    check(project, source, findings | {"test_ring_of_types": "disagree in datatype"})


def test_a_probed_message_must_be_received(project):
    source = """
        def test_message(wrong):
            if rank == 0:
                for _ in range(2): comm.send("text", 1)
            elif rank == 1:
                assert MPI.Message(comm.mprobe(0)).recv() == "text"
                message = comm.mprobe(0)
                assert wrong or message.irecv().wait() == "text"

        def test_request(wrong):
            if rank == 0:
                comm.Send(np.ones(2), 1)
            elif rank == 1:
                request = comm.Mprobe(0).Irecv(np.empty(2))
                wrong or request.Wait()
    """
    findings = {
        "test_message": "a probed message was never received: mprobe(source=0, tag=0)",
        "test_request": "a request was never completed: Irecv(2 x float64, source=0, tag=0)",
    }
    check(project, source, findings)


def test_persistent_collectives_that_disagree_cost_no_rank(project):
    source = """
        def test(wrong):
            request = comm.Alltoall_init(MPI.IN_PLACE, np.ones(6, "f" if wrong and rank else "i"))
            request.Start(), request.Wait(), request.Free()
    """
    check(project, source, {"test": "disagree in datatype"})


def test_a_wait_for_any_request_may_be_ended_by_a_slow_probed_message(project):
    source = """
        def test(wrong):
            data, other = np.ones(400_000), np.empty(1)
            if rank == 0:
                strided = MPI.DOUBLE.Create_vector(200_000, 1, 2).Commit()
                request = comm.Isend([data, 1, strided], 1)
                time.sleep(2)
                request.Wait()
            elif rank == 1:
                requests = [comm.Mprobe(0).Irecv(data), comm.Irecv(other, 2)]
                assert MPI.Request.Waitany(requests) == 0
                wrong or comm.send("go", 2)
                requests[1].Wait()
            else:
                comm.recv(source=1)
                comm.Send(other, 1)
    """
    check(project, source, {"test": "waits for rank 2 in Wait() of Irecv"})
