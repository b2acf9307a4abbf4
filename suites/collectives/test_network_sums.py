"""Sums that travel as partial results give what one host would."""

import itertools

import numpy as np
import pytest

from collectives.oracle import assert_equal, assert_same_bits

# Both sides of the size from which TCP sends from the tensor itself, and several of its chunks.
COUNTS = (5, 65_535, 65_536, 300_007)


@pytest.mark.ranks(1, 2)
def test_one_member_gets_its_own_input_back(hvd):
    own_set = hvd.global_process_set
    if hvd.size() > 1:
        own_set = [hvd.add_process_set([rank]) for rank in range(hvd.size())][hvd.rank()]
    for count, op, (pre, post), function in itertools.product(
        COUNTS,
        (hvd.Sum, hvd.Average, hvd.Max),
        [(1, 1), (1, 0.5), (2, 1)],
        (hvd.allreduce, hvd.allreduce_, hvd.reducescatter),
    ):
        own = np.arange(1, count + 1, dtype="float32")
        expected = own * np.float32(pre * post)
        how = {"op": op, "prescale_factor": pre, "postscale_factor": post}
        assert_equal(function(own, process_set=own_set, **how), expected, (count, how))


@pytest.mark.ranks(4)
def test_a_sum_of_negative_zeros_is_negative(hvd):
    own = np.full(9000, -0.0, "float16")
    assert_same_bits(hvd.allreduce(own, op=hvd.Sum), own)
