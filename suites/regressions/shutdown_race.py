"""Rank 0 finishes and shuts down while rank 1 still works. Each program forces that order."""

from regressions.reproduction import expect, expect_error, reproduction

SHUT_DOWN = "rank 1: raised the wrong error, HorovodInternalError: Horovod has been shut down"


def rank_0_leaves(hvd, rank):
    """Returns once it has left; true on the rank that stays."""
    if rank.number == 0:
        hvd.shutdown()
        rank.post("left")
    rank.fetch("left")
    return rank.number != 0


@reproduction(
    2,
    "shutdown spreads",
    "rank 1: raised the wrong error, ValueError: not initialised",
    wrong={"horovod": SHUT_DOWN},
)
def invalid_call_after_a_peer_left(hvd, rank):
    """Cause: a peer's shutdown ends this rank's runtime, so which error it gets is a race.

    Right: the error about its own argument, three elements for two ranks.
    """
    hvd.init()
    if rank_0_leaves(hvd, rank):
        uneven = rank.tensor([1.0, 2.0, 3.0])
        expect_error(ValueError, "divi|multiple", lambda: hvd.alltoall(uneven))


@reproduction(
    2,
    "anonymous loss",
    "rank 1: raised the wrong error, .*: a peer shut down",
    wrong={"horovod": SHUT_DOWN},
)
def valid_call_after_a_peer_left(hvd, rank):
    """Cause: the news of a shutdown does not carry its origin.

    Right: a HorovodInternalError that names rank 0.
    """
    hvd.init()
    if rank_0_leaves(hvd, rank):
        loss = rank.tensor([1.0])
        expect_error(hvd.HorovodInternalError, r"rank 0\b", lambda: hvd.allreduce(loss, op=hvd.Sum))


@reproduction(2, "shutdown spreads", "rank 1: raised ValueError: not initialised")
def rank_and_size_after_a_peer_left(hvd, rank):
    """Cause: a peer's shutdown uninitialises this rank, so even its last log line fails.

    Right: both work until the rank's own shutdown.
    """
    hvd.init()
    if rank_0_leaves(hvd, rank):
        expect((hvd.rank(), hvd.size()), (1, 2))


@reproduction(2, "shutdown drops work", "rank 1: raised HorovodInternalError: rank 0 shut down")
def result_collected_after_a_peer_left(hvd, rank):
    """Cause: a shutdown discards results that the peers have not picked up.

    Right: rank 1 gets the sum that rank 0 got before it left.
    """
    hvd.init()
    handle = hvd.allreduce_async(rank.tensor([rank.number + 1.0]), op=hvd.Sum)
    if rank.number == 0:
        expect(hvd.synchronize(handle), [3])
    if rank_0_leaves(hvd, rank):
        expect(hvd.synchronize(handle), [3])
