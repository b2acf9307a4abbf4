"""Whichever rank comes first to a wrong collective, only that test fails and no rank is lost."""

import pytest

pytestmark = [pytest.mark.ranks(1), pytest.mark.extended]

PROGRAM = """
import itertools, time
from functools import partial
import numpy as np, pytest
from mpi4py import MPI

comm, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
pytestmark = [pytest.mark.ranks(4)] * {is_marked}
if "{library}" == "mpi":
    ones, MAX = np.ones, MPI.MAX
    start, block = (partial(each, MPI.IN_PLACE) for each in (comm.Iallreduce, comm.Allreduce))
else:
    import torch, torch.distributed as dist
    ones, MAX = torch.ones, dist.ReduceOp.MAX
    start, block = partial(dist.all_reduce, async_op=True), dist.all_reduce

    @pytest.fixture(scope="module", autouse=True)
    def group():
        dist.init_process_group("{library}")
        yield
        dist.destroy_process_group()

DELAYS = [(0, 0, 0), *itertools.permutations([0, 0.15, 1.3])]
is_odd, data = rank == 1, ones(2)
uneven = ones(2 + is_odd)

@pytest.mark.parametrize("is_wrong", [True, False])
@pytest.mark.parametrize("delays", DELAYS)
def test(delays, is_wrong):
    if is_wrong:
        time.sleep(delays[rank % 3])
        {error}
    else:
        start(first := ones(2)).wait()
        block(second := ones(2))
        assert first.tolist() == second.tolist() == [4, 4]
"""

ERRORS = {
    "op": "block(data, op=MAX) if is_odd else block(data)",
    "skipped": "is_odd or block(data)",
    "skipped start": "is_odd or start(data).wait()",
    "extra start": "is_odd and start(data).wait()",
    "kind": "block(uneven) if is_odd else start(data).wait()",
    "count, then a blocking call": "start(uneven).wait(); block(data)",
    "count, then a start": "start(uneven).wait(); start(data).wait()",
    "count, and a late wait": "work = start(uneven); time.sleep(0.4); work.wait(); block(data)",
    "assertion": "assert not is_odd; start(data).wait()",
}


@pytest.mark.parametrize("error", ERRORS.values(), ids=ERRORS)
@pytest.mark.parametrize("is_marked", [True, False], ids=["marked", "unmarked"])
@pytest.mark.parametrize("library", ["mpi", "gloo", "hvdlib"])
def test_any_order_of_arrival(project, library, is_marked, error):
    project.write(PROGRAM.format(library=library, is_marked=is_marked, error=error))
    assert list(project.run(np=4).outcomes.values()) == ["failed", "passed"] * 7
