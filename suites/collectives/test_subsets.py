"""Collectives on process sets."""

import itertools

import numpy as np
import pytest

from collectives.oracle import EVERY_PATH, assert_equal, exchanged, numbers, reduced, share

TRIANGLE = [[0, 1], [1, 2], [0, 2]]


@EVERY_PATH
@pytest.mark.ranks(4)
def test_every_collective_on_every_subset(start, pull_threshold):
    hvd = start(pull_threshold=pull_threshold)
    for ranks in itertools.chain(*(itertools.combinations(range(4), n) for n in (1, 2, 3))):
        members = hvd.add_process_set(ranks)
        for rows in (6, 6000) if members.included() else ():
            inputs = [numbers("float32", (rows, 2), rank) for rank in ranks]
            index, size = ranks.index(hvd.rank()), len(ranks)
            own, mean, on = inputs[index], reduced(inputs, hvd.Average), {"process_set": members}
            parts = exchanged(inputs, [[rows // size] * size] * size, index)
            assert_equal(hvd.allreduce(own, **on), mean, ranks)
            assert_equal(hvd.reducescatter(own, **on), share(mean, index, size), ranks)
            assert_equal(hvd.allgather(own, **on), np.concatenate(inputs), ranks)
            assert_equal(hvd.broadcast(own, ranks[-1], **on), inputs[-1], ranks)
            assert_equal(hvd.alltoall(own, **on), parts, ranks)
            hvd.barrier(members)
        assert hvd.remove_process_set(members)


@EVERY_PATH
@pytest.mark.ranks(3, 4)
def test_overlapping_sets_complete_together(start, pull_threshold):
    hvd = start(pull_threshold=pull_threshold)
    sets = [hvd.add_process_set(ranks) for ranks in TRIANGLE]
    # Each rank starts with, and first waits for, a set whose other member does so last.
    own_sets = [sets[hvd.rank()], sets[hvd.rank() - 1]] if hvd.rank() < 3 else []
    for count, name in itertools.product((3, 700_001), (None, "shared", "shared")):
        ramp = np.arange(count, dtype="float32")
        handles = [
            (
                hvd.allreduce_async(ramp + hvd.rank(), name=name, op=hvd.Sum, process_set=members),
                hvd.allgather_async(ramp + hvd.rank(), process_set=members),
            )
            for members in own_sets
        ]
        for members, (total, rows) in zip(own_sets, handles, strict=True):
            inputs = [ramp + rank for rank in members.ranks]
            assert_equal(hvd.synchronize(total), sum(inputs), members)
            assert_equal(hvd.synchronize(rows), np.concatenate(inputs), members)
    assert hvd.allgather_object(len(own_sets))[:3] == [2, 2, 2]
