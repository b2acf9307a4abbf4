"""Generated programs give what plain torch computes, and the same as on Gloo.

TEST_SEED and TEST_PROGRAMS choose other programs, and more.
"""

import os

import pytest

from torch_distributed.backends import BACKEND, process_group
from torch_distributed.programs import draw_program, equal, for_gloo, run

FIRST = int(os.environ.get("TEST_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("TEST_PROGRAMS", "4")))
CALLS = 150


def results_on(world, backend, groups, calls):
    if backend == "gloo":
        calls = list(filter(None, map(for_gloo, calls)))
    with process_group(backend):
        results, faults = run(groups, calls)
        world.barrier()
    assert not faults, f"on {backend}:\n" + "\n".join(faults[:5])
    return results


@pytest.mark.ranks(2, 3)
@pytest.mark.filterwarnings("ignore:.*_coalesced` will be deprecated:FutureWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_program(world, monkeypatch, seed):
    # Of four seeds, two use shared memory, one TCP, and one has rank 1 on a host of its own.
    monkeypatch.setenv("HVDLIB_BACKEND", "tcp" if seed % 4 == 2 else "auto")
    monkeypatch.setenv("HVDLIB_HOST_ID", str(seed % 4 == 3 and world.rank == 1))
    monkeypatch.setenv("HVDLIB_NETWORK_INTERFACES", "lo")
    groups, calls = draw_program(seed, world.size, CALLS)
    ours, theirs = (results_on(world, backend, groups, calls) for backend in (BACKEND, "gloo"))
    assert len(theirs) > len(ours) // 2, "too few calls are compared"
    for call in calls:
        if call.seed in theirs:
            pairs = zip(ours[call.seed], theirs[call.seed], strict=True)
            assert all(equal(*pair) for pair in pairs), call
