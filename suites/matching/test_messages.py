"""send and recv."""

import os
import signal
import threading

import numpy as np
import pytest

import hvdlib
from collectives.oracle import assert_equal, numbers
from jobs.inside_rank import caught, next_line
from jobs.job import assert_lost

pytestmark = pytest.mark.ranks(3)
EAGER = 128 << 10  # bytes that are sent before they are received


def neighbours(hvd):
    return (hvd.rank() - 1) % hvd.size(), (hvd.rank() + 1) % hvd.size()


def test_every_size_goes_round_a_ring(hvd):
    left, right = neighbours(hvd)
    # The pieces of a ring, its capacity, and a frame after the first.
    edges = [8 << 10, 16 << 10, 32 << 10, 64 << 10, EAGER, 256 << 10, (1 << 20) + EAGER]
    for size in (0, 1, 1023, 2049, *edges, *(edge + 1 for edge in edges), 9_000_001):
        sending = hvd.send_async(numbers("uint8", (size,), hvd.rank(), size), right)
        received = np.empty(size, "uint8")
        assert hvd.recv(received, left) == left
        assert hvd.synchronize(sending) is None
        assert_equal(received, numbers("uint8", (size,), left, size))


def test_messages_keep_their_order_and_tags_overtake(hvd):
    _, right = neighbours(hvd)
    sizes = [3, 50_000, 1, 400_000] * 5
    handles = [hvd.send_async(np.full(n, i), right, i % 2) for i, n in enumerate(sizes)]
    for index in [*range(1, 20, 2), *range(0, 20, 2)]:
        hvd.recv(received := np.empty(sizes[index], int), tag=index % 2)
        assert (received == index).all()
    for handle in handles:
        hvd.synchronize(handle)


def test_a_small_send_does_not_wait_for_its_receive(hvd):
    left, right = neighbours(hvd)
    hvd.send(np.full(4000, hvd.rank()), right)
    hvd.send(np.array(7.5), hvd.rank(), tag=2**63 - 1)
    hvd.barrier()
    hvd.recv(number := np.empty(()), tag=2**63 - 1)
    hvd.recv(received := np.empty(4000, int), left)
    assert (number, set(received)) == (7.5, {left})


@pytest.mark.ranks(2)
def test_two_ranks_that_only_send_do_not_fill_each_others_buffers(hvd):
    for index in range(200):
        hvd.send(np.full(8000, index), 1 - hvd.rank())
    for index in range(200):
        hvd.recv(received := np.empty(8000, int))
        assert received[-1] == index


def test_any_source(hvd):
    if hvd.rank() != 0:
        for index in range(50):
            hvd.send([hvd.rank(), index], 0)
        return
    seen = {1: [], 2: []}
    for _ in range(100):
        source = hvd.recv(message := np.empty(2, int))
        assert message[0] == source
        seen[source].append(message[1])
    assert seen == {1: list(range(50)), 2: list(range(50))}


def test_collectives_and_other_sets_are_not_disturbed(hvd):
    ends, rank = hvd.add_process_set([0, 2]), hvd.rank()
    total = hvd.allreduce_async(np.ones(500_000), op=hvd.Sum)
    column, whole = np.zeros((40_000, 2))[:, 1], np.zeros(40_000)
    if rank == 0:
        hvd.send(np.ones(40_000), 2, process_set=ends)
        with pytest.raises(ValueError, match=r"dst must be one of the ranks \[0, 2\], not 1"):
            hvd.send(whole, 1, process_set=ends)
        hvd.send(np.full(80_000, 2.0)[::2], 2)
    elif rank == 2:
        handle = hvd.recv_async(whole)
        assert hvd.recv(column, process_set=ends) == 0
        assert hvd.synchronize(handle) == 0
        assert (set(column), set(column.base[:, 0]), set(whole)) == ({1}, {0}, {2})
    assert hvd.allreduce(rank, op=hvd.Sum) == 3
    assert set(hvd.synchronize(total)) == {3}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("rows", [2, EAGER])
def test_a_message_that_does_not_fit_is_dropped_with_an_error(hvd, world, rows):
    for form, words in [(((3, rows), "int32"), "shape"), (((rows, 3), "float32"), "dtype")]:
        untouched = np.zeros(*form)
        if hvd.rank() == 0:
            site = next_line()
            error = caught(lambda: hvd.send(np.ones((rows, 3), "int32"), 1, 4))
        else:
            site = next_line()
            error = caught(lambda: hvd.recv(untouched, 0, 4))  # noqa: B023
        sites = world.gather(site)
        if hvd.rank() == 1 or rows == EAGER:
            assert isinstance(error, hvd.MismatchError)
            assert f"the {words} of the message with tag 4" in str(error)
            assert f"rank 0: send of int32[{rows}, 3] to rank 1" in str(error)
            assert all(site in str(error) for site in sites)
        assert not untouched.any()
    (hvd.recv if hvd.rank() else hvd.send)(number := np.array(5 + hvd.rank()), 1 - hvd.rank(), 4)
    assert number == 5


@pytest.mark.ranks(2)
def test_bad_arguments(hvd):
    array, frozen = np.ones(2), np.broadcast_to(1.0, 2)
    for call, words in [
        (lambda: hvd.send(array, None), "dst must be one of"),
        (lambda: hvd.recv(array, -1), "src must be one of"),
        (lambda: hvd.send(array, 0, -1), "tag must be an integer"),
        (lambda: hvd.recv(array, 0, "a"), "tag must be an integer"),
        (lambda: hvd.recv([0.0, 0.0]), "only a NumPy array"),
        (lambda: hvd.recv(frozen), "read-only"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    handle = hvd.recv_async(array, hvd.rank())
    with pytest.raises(ValueError, match="in flight"):
        hvd.allreduce(array, name="reads it")
    hvd.send(np.zeros(2), hvd.rank())
    hvd.synchronize(handle)
    assert hvd.allreduce(array).tolist() == [0, 0]


def test_a_deadlock_of_messages_is_reported(start):
    hvd = start(deadlock_time_seconds=0.3)
    waits = [
        lambda: hvd.recv(np.empty(1)),
        lambda: hvd.send(np.empty(EAGER), 0, tag=3),
        lambda: hvd.barrier(),
    ]
    error = caught(waits[hvd.rank()])
    assert isinstance(error, hvd.StallError)
    assert "recv of float64[1] from any rank" in str(error)
    assert f"tag 3       send of float64[{EAGER}] to rank 0" in str(error)


def test_a_wait_for_a_busy_sender_or_on_a_listening_thread_is_no_deadlock(start, world):
    hvd = start(deadlock_time_seconds=0.2)
    listener = threading.Thread(target=hvd.recv, args=(heard := np.zeros(1), None, 1))
    listener.start()
    if hvd.rank() == 2:
        listener.join(0.8)  # Busy for several times the limit.
        hvd.send(np.ones(1), 0)
    elif hvd.rank() == 0:
        assert hvd.recv(np.empty(1)) == 2
    hvd.barrier()
    hvd.send(np.ones(1), (hvd.rank() + 1) % 3, 1)
    listener.join()
    assert heard == 1


def test_what_a_rank_sent_before_it_left_arrives(hvd, world):
    rank, large = hvd.rank(), np.full(300_000, float(hvd.rank()))
    pending = hvd.recv_async(large, 1) if rank == 0 else None
    world.barrier()
    if rank == 1:
        hvd.send_async(large, 0)
        hvd.send(np.ones(5000), 0)
        hvd.send_async(large, 0)  # which is not received in time
        hvd.recv_async(np.empty(1))
        hvd.shutdown()
    world.barrier()
    if rank == 0:
        assert hvd.synchronize(pending) == 1
        assert_lost(caught(hvd.recv, np.empty(1), 1, 5), 1, "shut down")
        hvd.recv(small := np.empty(5000), 1)
        assert (set(large), set(small)) == ({1}, {1})
        assert_lost(caught(hvd.recv, large, 1), 1, "shut down")
        assert_lost(caught(hvd.send, small, 1), 1, "shut down")
        assert hvd.recv(small) == 2
        assert caught(hvd.recv, small).ranks == [1, 2]
    elif rank == 2:
        hvd.send(np.ones(5000), 0)
        hvd.shutdown()


@pytest.mark.ranks(1)
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_killed_peer(launch, transport):
    def program(rank):
        hvdlib.init()
        if rank == 1:
            hvdlib.recv(np.empty(1), 0)
            hvdlib.send(np.ones(3), 0)
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 2:
            return hvdlib.recv(np.empty(1), 0)
        waiting = [hvdlib.send_async(np.empty(EAGER), 1, 7), hvdlib.recv_async(np.empty(1), tag=7)]
        hvdlib.send(np.empty(1), 1)
        errors = [caught(hvdlib.synchronize, handle) for handle in waiting]
        hvdlib.recv(last := np.empty(3), 1)
        hvdlib.send(np.empty(1), 2)
        return errors, last.tolist()

    (errors, last), _, heard_from = launch(program, 3, "plain", backend=transport).wait().results
    assert (last, heard_from) == ([1, 1, 1], 0)
    for error in errors:
        assert_lost(error, 1, "killed")


@pytest.mark.ranks(2)
def test_a_sender_runs_only_so_far_ahead_of_a_listening_receiver(hvd):
    sent, received = np.ones(EAGER // 8), np.empty(EAGER // 8)
    for _ in range(2):
        if hvd.rank() == 0:
            handles = [hvd.send_async(sent, 1) for _ in range(160)]
            hvd.send(np.ones(1), 1, 9)
            assert 100 <= sum(map(hvd.poll, handles)) <= 128
            hvd.barrier()
            for handle in handles:
                hvd.synchronize(handle)
        else:
            hvd.recv(np.empty(1), 0, 9)
            hvd.barrier()
            for _ in range(160):
                hvd.recv(received, 0)
                assert received.all()
                received[:] = 0
        hvd.barrier()


@pytest.mark.ranks(2)
def test_no_message_takes_the_place_of_one_that_was_lost(hvd, world):
    if world.rank == 0:
        hvd.send_async(np.ones(EAGER), 1)
        hvd.send(np.ones(3), 1)
        hvd.shutdown()
    world.barrier()
    if world.rank == 1:
        assert_lost(caught(hvd.recv, np.empty(1), 0, 5), 0, "shut down")
        assert_lost(caught(hvd.recv, np.empty(EAGER), 0), 0, "shut down")
        hvd.recv(last := np.zeros(3), 0)
        assert last.all()


@pytest.mark.ranks(2)
def test_input_during_a_shutdown_loses_nothing_that_was_sent(hvd):
    """A closed socket that gets input drops what the kernel has yet to send."""

    def keep_sending():
        while True:
            hvd.send(np.zeros(1), 0)

    if hvd.rank() == 0:
        for index in range(20):
            hvd.send(np.full(8192, index), 1)
        hvd.shutdown()
        return
    assert_lost(caught(keep_sending), 0, "shut down")
    for index in range(20):
        hvd.recv(received := np.empty(8192, int), 0)
        assert (received == index).all()
