"""Paths that only a set of more than eight ranks takes."""

import numpy as np

import hvdlib


def test_mpi_sums_a_long_tensor_in_chunks_and_one_overflows(launch):
    def program(rank):
        hvdlib.init()
        ramp = np.arange(700_001, dtype="float32")
        own, expected = ramp + rank, ramp + 4
        own[2**18] = expected[2**18] = 2.0**127
        hvdlib.grouped_allreduce_([own[:1001], own[1001:]])
        return np.flatnonzero(own != expected).tolist()

    assert launch(program, 9, "mpirun-mpi").succeed() == [[]] * 9
