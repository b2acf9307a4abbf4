"""An idle job, many ranks, and a tensor whose size does not fit 32 bits."""

import os
import time
from pathlib import Path

import numpy as np
import pytest

import hvdlib
from jobs.inside_rank import fetch, post
from jobs.job import EACH_BACKEND

pytestmark = pytest.mark.ranks(1)


@pytest.mark.parametrize("via", EACH_BACKEND)
def test_an_idle_job_does_nothing(launch, via):
    seconds = 2

    def program(rank):
        def usage():
            """How often hvdlib's threads have gone to sleep, and their clock ticks on a core."""
            sleeps = ticks = threads = 0
            for task in Path("/proc/self/task").iterdir():
                try:
                    lines = (task / "status").read_text().splitlines()
                except (FileNotFoundError, ProcessLookupError):  # A thread of the start has ended.
                    continue
                status = dict(line.split(":", 1) for line in lines)
                if "hvdlib" in status["Name"]:
                    threads += 1
                    sleeps += int(status["voluntary_ctxt_switches"])
                    times = (task / "stat").read_text().rpartition(")")[2].split()[11:13]
                    ticks += sum(map(int, times))
            return np.array([sleeps, ticks]), threads

        hvdlib.init(process_sets=[hvdlib.ProcessSet([0])])
        hvdlib.synchronize(hvdlib.allreduce_async(np.ones(1 << 20)))
        hvdlib.barrier()
        start, (before, _) = time.monotonic(), usage()
        time.sleep(seconds)
        after, threads = usage()
        rates = (after - before) / (time.monotonic() - start)
        post(f"measured {rank}")
        fetch(f"measured {1 - rank}")
        return threads, *rates

    for threads, wake_ups_a_second, ticks_a_second in launch(program, 2, via).succeed():
        assert threads > 0
        assert wake_ups_a_second < 10
        assert ticks_a_second / os.sysconf("SC_CLK_TCK") <= 0.01


@pytest.mark.extended
def test_32_ranks_on_one_host(launch):
    size, length = 32, 100_003

    def program(rank):
        hvdlib.init()
        ramp = np.arange(length)
        total = size * ramp + sum(range(size))
        assert (hvdlib.allreduce(ramp[:3] + rank, op=hvdlib.Sum) == total[:3]).all()
        assert (hvdlib.allreduce(ramp + rank, op=hvdlib.Sum) == total).all()
        assert (hvdlib.broadcast(ramp + rank, size - 1) == ramp + size - 1).all()
        assert hvdlib.allgather(np.array([rank])).tolist() == list(range(size))
        return hvdlib.alltoall(np.arange(size) + size * rank).tolist()

    sent = np.arange(size * size).reshape(size, size)
    assert launch(program, size, "plain").succeed() == sent.T.tolist()


@pytest.mark.skipif(
    not os.environ.get("TEST_HUGE_TENSORS"), reason="needs 9 GiB; set TEST_HUGE_TENSORS=1"
)
@pytest.mark.ranks(1, timeout=900)
@pytest.mark.parametrize(
    ("via", "pull_threshold"),
    [("plain", 0), ("plain", 1), ("mpirun-mpi", 0)],
    ids=["staged", "cma", "mpi"],
)
def test_more_than_2_to_the_31_bytes(launch, via, pull_threshold):
    # A prime period, so that an offset that wraps at a power of two gives wrong values.
    period = 1_000_003
    rows = 2**31 // period + 3

    def program(rank):
        def pattern(factor, dtype="uint8"):
            return (np.arange(period) % 41 * factor).astype(dtype)

        def holds(array, row):
            return array.size > 0 and all((part == row).all() for part in array.reshape(-1, period))

        def own(count=rows, dtype="uint8"):
            return np.tile(pattern(rank + 1, dtype), count)

        hvdlib.init()
        right = {
            "allreduce": holds(hvdlib.allreduce_(own(), op=hvdlib.Sum), pattern(3)),
            "allreduce of floats": holds(
                hvdlib.allreduce_(own(rows // 4 + 1, "float32"), op=hvdlib.Sum), pattern(3)
            ),
            "broadcast": holds(hvdlib.broadcast_(own(), 1), pattern(2)),
            "reducescatter": holds(hvdlib.reducescatter(own(), op=hvdlib.Sum), pattern(3)),
        }
        # Rank 0's part alone passes the limit, so rank 1's begins beyond it.
        whole = hvdlib.allgather(own(1 if rank else rows))
        right["allgather"] = (
            whole.size == (rows + 1) * period
            and holds(whole[:-period], pattern(1))
            and holds(whole[-period:], pattern(2))
        )
        del whole
        splits = [period, 0] if rank else [0, rows * period]
        got, _ = hvdlib.alltoall(own(1 if rank else rows), splits)
        right["alltoall"] = got.size == (rows if rank else 1) * period and holds(
            got, pattern(2 - rank)
        )
        return [name for name, correct in right.items() if not correct]

    assert launch(program, 2, via, pull_threshold=pull_threshold).succeed(patience=800) == [[], []]
