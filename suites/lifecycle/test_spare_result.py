"""A freed result that is kept for reuse is bounded, and goes with the job."""

import mmap
from pathlib import Path

import numpy as np
import pytest

import hvdlib

pytestmark = pytest.mark.ranks(1)

MIB = 1 << 20


def mapped_mebibytes():
    """Writable mappings: the kernel may take a spare's pages, and any thread reserve an arena."""
    return int(Path("/proc/self/statm").read_text().split()[5]) * mmap.PAGESIZE / MIB


def freed_by(action):
    before = mapped_mebibytes()
    action()
    return before - mapped_mebibytes()


def gathered(mebibytes):
    return [hvdlib.allgather(np.zeros(mebibytes * MIB, "uint8"))]


def test_only_a_result_of_up_to_128_mib_is_kept(launch):
    def program(rank):
        hvdlib.init()
        return freed_by(gathered(136).clear), freed_by(gathered(128).clear)

    ((larger, largest_kept),) = launch(program, 1, "alone").succeed()
    assert larger >= 136
    assert largest_kept < 100


def test_none_is_kept_after_shutdown(launch):
    def program(rank):
        hvdlib.init()
        outliving = gathered(100)
        gathered(100).clear()
        return freed_by(hvdlib.shutdown), freed_by(outliving.clear)

    ((by_shutdown, afterwards),) = launch(program, 1, "alone").succeed()
    assert by_shutdown >= 100
    assert afterwards >= 100
