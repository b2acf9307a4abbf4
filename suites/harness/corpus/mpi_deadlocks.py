"""MPI programs that hang, or would without buffering, each with its correct twin."""

import numpy as np
import pytest
from mpi4py import MPI
from pairs import pair

pytestmark = pytest.mark.ranks(3)

comm = MPI.COMM_WORLD
rank = comm.rank
after, before = (rank + 1) % 3, (rank - 1) % 3

# 8 MiB of doubles, far more than an MPI library buffers.
LARGE = 1 << 20


@pair("deadlock", "recv")
def test_ring_in_which_all_receive_first(wrong):
    if rank == 0 and not wrong:
        comm.send(rank, after, tag=1)
        got = comm.recv(source=before, tag=1)
    else:
        got = comm.recv(source=before, tag=1)
        comm.send(rank, after, tag=1)
    assert wrong or got == before


@pair("deadlock", "Send")
def test_ring_of_large_sends(wrong):
    out, got = np.full(LARGE, float(rank)), np.empty(LARGE)
    if rank == 0 and not wrong:
        comm.Recv(got, before, tag=2)
        comm.Send(out, after, tag=2)
    else:
        comm.Send(out, after, tag=2)
        comm.Recv(got, before, tag=2)
    assert wrong or (got == before).all()


@pair("deadlock", "ssend")
def test_synchronous_sends_head_to_head(wrong):
    if rank == 1 or (rank == 2 and wrong):
        comm.ssend(rank, 3 - rank, tag=3)
        assert comm.recv(source=3 - rank, tag=3) == 3 - rank
    elif rank == 2:
        assert comm.recv(source=1, tag=3) == 1
        comm.ssend(rank, 1, tag=3)


@pair("deadlock", "Recv", "tag=8")
def test_receive_with_another_tag(wrong):
    data = np.full(2, float(rank))
    if rank == 0:
        comm.Send(data, 1, tag=7)
    elif rank == 1:
        comm.Recv(data, 0, tag=8 if wrong else 7)
        assert wrong or data.tolist() == [0, 0]
    comm.Barrier()


@pair("deadlock", "recv")
def test_receive_on_another_communicator(wrong):
    own = comm.Dup()
    if rank == 2:
        own.send("plan", 0, tag=10)
    elif rank == 0:
        assert (comm if wrong else own).recv(source=2, tag=10) == "plan"
    own.Barrier()
    own.Free()


@pair("deadlock", "recv")
def test_wildcard_steals_a_message(wrong):
    # Rank 2 sends last, so the wildcard takes rank 1's message on every run.
    if rank == 0:
        sources = [MPI.ANY_SOURCE, 1] if wrong else [1, MPI.ANY_SOURCE]
        first = comm.recv(source=sources[0], tag=11)
        comm.send("go", 2, tag=12)
        second = comm.recv(source=sources[1], tag=11)
        assert wrong or (first, second) == (1, 2)
    else:
        if rank == 2:
            comm.recv(source=0, tag=12)
        comm.send(rank, 0, tag=11)
    comm.Barrier()


@pair("deadlock", "Waitall")
def test_waitall_for_one_message_too_many(wrong):
    if rank == 0:
        sources = [1, 2, 2] if wrong else [1, 2]
        rows = np.zeros((len(sources), 2))
        MPI.Request.Waitall([comm.Irecv(rows[i], s, tag=13) for i, s in enumerate(sources)])
        assert wrong or rows.tolist() == [[1, 1], [2, 2]]
    else:
        comm.Send(np.full(2, float(rank)), 0, tag=13)
    comm.Barrier()


@pair("deadlock", "Probe")
def test_probe_of_another_source(wrong):
    if rank == 1:
        comm.Send(np.arange(5.0), 0, tag=14)
    elif rank == 0:
        status = MPI.Status()
        comm.Probe(2 if wrong else 1, tag=14, status=status)
        data = np.empty(status.Get_count(MPI.DOUBLE))
        comm.Recv(data, status.source, tag=14)
        assert wrong or data.tolist() == [0, 1, 2, 3, 4]
    comm.Barrier()


@pair("deadlock", "Barrier", "recv")
def test_one_rank_skips_a_barrier(wrong):
    if not (wrong and rank == 2):
        comm.Barrier()
    if rank == 0:
        comm.send("ready", 2, tag=15)
    elif rank == 2:
        assert comm.recv(source=0, tag=15) == "ready"


@pair("deadlock", "allreduce")
def test_rank_without_work_skips_the_sum(wrong):
    items = [[1, 2], [3], []][rank]
    if wrong and not items:
        return
    total = comm.allreduce(sum(items))
    assert wrong or total == 6


@pair("deadlock", "recv", "tag=16")
def test_wait_for_a_rank_that_has_left(wrong):
    if rank == 0:
        results = [comm.recv(source=worker, tag=16) for worker in (1, 2)]
        assert wrong or results == [1, 4]
    elif rank == 1 or not wrong:
        comm.send(rank * rank, 0, tag=16)


@pair("deadlock", "Barrier", "Allreduce")
def test_cycle_over_two_communicators(wrong):
    first, second, data = comm.Dup(), comm.Dup(), np.ones(1)
    steps = [first.Barrier, lambda: second.Allreduce(MPI.IN_PLACE, data)]
    if wrong and rank == 1:
        steps.reverse()
    for step in steps:
        step()
    first.Free()
    second.Free()
    assert wrong or data[0] == 3


@pair("deadlock", "Wait")
def test_wait_for_the_receive_before_sending(wrong):
    got = np.zeros(1, int)
    request = comm.Irecv(got, before, tag=17)
    if wrong:
        request.Wait()
    comm.Send(np.full(1, rank), after, tag=17)
    request.Wait()
    assert wrong or got[0] == before


@pair("buffering", "Send")
def test_ring_of_small_sends(wrong):
    out, got = np.full(2, rank), np.zeros(2, int)
    if wrong:
        comm.Send(out, after, tag=20)
        comm.Recv(got, before, tag=20)
    else:
        comm.Sendrecv(out, after, 20, got, before, 20)
    assert got.tolist() == [before, before]


@pair("buffering", "send", "recv")
def test_tags_received_in_reverse(wrong):
    if rank == 0:
        comm.send("head", 1, tag=21)
        comm.send("body", 1, tag=22)
    elif rank == 1:
        got = {tag: comm.recv(source=0, tag=tag) for tag in ((22, 21) if wrong else (21, 22))}
        assert got == {21: "head", 22: "body"}


@pair("buffering", "send", "Barrier")
def test_send_across_a_barrier(wrong):
    if rank == 2:
        comm.send("note", 0, tag=23)
    if wrong:
        comm.Barrier()
    if rank == 0:
        assert comm.recv(source=2, tag=23) == "note"
    if not wrong:
        comm.Barrier()


@pair("buffering", "Wait")
def test_wait_for_the_send_before_receiving(wrong):
    out, got = np.full(1, rank), np.zeros(1, int)
    request = comm.Isend(out, after, tag=24)
    if wrong:
        request.Wait()
    comm.Recv(got, before, tag=24)
    request.Wait()
    assert got[0] == before
