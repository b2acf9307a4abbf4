"""Where stdin, stdout or stderr is closed, nothing that hvdlib opens takes its number."""

import os
from contextlib import suppress

import numpy as np
import pytest

import hvdlib
from jobs.job import tool

pytestmark = pytest.mark.ranks(1)


def close_streams():
    for descriptor in range(3):
        with suppress(OSError):
            os.close(descriptor)


def taken():
    """What a message for a standard stream would reach."""
    targets = set()
    for descriptor in range(3):
        with suppress(OSError):
            targets.add(os.readlink(f"/proc/self/fd/{descriptor}"))
            os.write(descriptor, b"a warning\n")
    return targets - {os.devnull}


@pytest.mark.parametrize("via", ["plain", "plain-tcp", "mpirun-mpi", "mpirun-shm"])
def test_closed_before_each_call_that_opens_something(launch, via):
    def program(rank):
        found = {}

        def step(name, function):
            close_streams()
            result = function()
            found[name] = taken()
            return result

        own = step("empty", lambda: hvdlib.empty(100_000, "float32"))
        own[:] = 1
        step("init", hvdlib.init)
        pair = step("add_process_set", lambda: hvdlib.add_process_set([0, 1]))
        step("start_timeline", lambda: hvdlib.start_timeline("timeline.json"))
        if pair.included():
            hvdlib.allreduce_(own, process_set=pair)
        hvdlib.allreduce_(own, op=hvdlib.Sum)
        step("shutdown", hvdlib.shutdown)
        return {name: where for name, where in found.items() if where}, np.unique(own).tolist()

    assert launch(program, 3, via).succeed() == [({}, [3])] * 3


def test_closed_in_an_elastic_worker(launch):
    def program(rank):
        close_streams()
        hvdlib.init()
        return taken()

    starter = [tool("hvdrun"), "-np", "1", "--min-np", "1"]
    assert launch(program, 1, "hvdrun", starter=starter).succeed() == [set()]
