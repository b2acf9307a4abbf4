"""How hvdlib's own costs grow: `python suites/bench/scaling.py`.

It prints start-up and shared memory by rank count, and resident memory by operation count.
"""

import contextlib
import os
import time
from pathlib import Path

import numpy as np

import hvdlib

MIB = 1 << 20


def shared_bytes():
    """The size of the job's segment, and how much of it has pages."""
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # Other descriptors may close meanwhile.
            if os.readlink(link).startswith("/memfd:hvdlib "):
                return link.stat().st_size, link.stat().st_blocks * 512
    raise RuntimeError("this rank holds no shared memory")


def start_up():
    # The first init waits for the slowest interpreter, so the second is timed.
    hvdlib.init()
    hvdlib.barrier()
    hvdlib.shutdown()
    began, used = time.perf_counter(), time.process_time()
    hvdlib.init()
    times = time.perf_counter() - began, time.process_time() - used
    total = hvdlib.allreduce(np.full(4 * MIB, hvdlib.rank(), "float32"), op=hvdlib.Sum)
    assert (total == sum(range(hvdlib.size()))).all()
    return *times, *shared_bytes()


def ever_new_names():
    hvdlib.init()
    array, resident = np.zeros(4), {}
    for done in range(1, 1_000_001):
        hvdlib.allreduce_(array, name=f"step {done}")
        if done in (1000, 100_000, 500_000, 1_000_000):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            resident[done] = pages * os.sysconf("SC_PAGESIZE")
    return resident


def main():
    print("ranks  init ms  CPU ms a rank  shared MiB  with pages")
    for ranks in (4, 8, 16, 32):
        wall, used, size, backed = np.max(hvdlib.run(start_up, num_proc=ranks), axis=0)
        print(f"{ranks:5}{wall * 1e3:9.0f}{used * 1e3:15.1f}{size / MIB:12.0f}{backed / MIB:12.0f}")
    print("\nnew names  resident MiB")
    for done, resident in hvdlib.run(ever_new_names, num_proc=2)[0].items():
        print(f"{done:9}{resident / MIB:14.1f}")


if __name__ == "__main__":
    main()
