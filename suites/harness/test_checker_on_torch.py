"""The checker of calls among the process groups of a suite's tests and fixtures."""

from textwrap import dedent

import pytest

pytestmark = pytest.mark.ranks(1)

TORCH = """\
import datetime, time
import pytest, torch, torch.distributed as dist
pytestmark = pytest.mark.ranks(2)

@pytest.fixture
def rank():
    dist.init_process_group("gloo")
    yield dist.get_rank()
    dist.destroy_process_group()
"""


def write(project, source):
    project.write(TORCH + dedent(source))


def test_torch_with_a_group_for_each_test(project):
    write(
        project,
        """
        def test_peer_destroys_its_group(rank):
            if rank == 0: dist.recv(torch.ones(1), 1, tag=4)

        def test_too_long_for_its_receive(rank):
            dist.recv(torch.ones(2), 1) if rank == 0 else dist.send(torch.ones(9), 0)

        def test_asynchronous_sizes(rank):
            dist.all_reduce(torch.ones(2 + 7 * rank), async_op=True).wait()

        def test_written_in_flight(rank):
            work = dist.all_reduce(total := torch.ones(2), async_op=True)
            total += rank
            work.wait()

        def test_group_on_one_rank(rank):
            if rank == 0: dist.new_group([0, 1])

        def test_compiled(rank):
            def step(x):
                dist.all_reduce(y := x + 1)
                torch._dynamo.graph_break()
                dist.all_reduce(y, async_op=True).wait()
                return y * 2
            assert torch.compile(step, backend="eager")(torch.zeros(1)).item() == 8

        def test_a_barrier_completes_collectives(rank):
            timed = lambda: dist.barrier(timeout=datetime.timedelta(seconds=60))
            awaited = lambda: dist.barrier(async_op=True).wait()
            for count, barrier in ((4200, dist.barrier), (1, timed), (1, awaited)):
                totals = list(torch.ones(count, 1))
                for total in totals: dist.all_reduce(total, async_op=True)
                barrier()
                assert torch.cat(totals).eq(2).all()

        def test_own_timeout():
            dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=300))
            short = dist.new_group(timeout=datetime.timedelta(seconds=3))
            if dist.get_rank() == 0:
                with pytest.raises(RuntimeError, match="Timed out"):
                    dist.barrier(short)
            dist.barrier()
            dist.destroy_process_group()
        """,
    )
    run = project.run(np=2)
    messages = [result.message for result in run.tests.values()]
    assert list(run.outcomes.values()) == ["failed"] * 5 + ["passed"] * 3
    assert "recv(1 x float32, src=1, tag=4) for rank 1, which has left the test" in messages[0]
    assert "send(9 x float32, dst=0, tag=0) on rank 1, recv(2 x float32, src=1" in messages[1]
    assert "disagree in count" in messages[2]
    assert "a buffer changed while in flight: all_reduce(2 x float32, op=SUM)" in messages[3]
    assert "rank 0 waits in new_group() for rank 1" in messages[4]


@pytest.mark.parametrize("backend", ["gloo", "hvdlib"])
def test_torch_with_one_group_for_all_tests(project, backend):
    write(
        project,
        f"""
        @pytest.fixture(scope="module")
        def rank():
            dist.init_process_group("{backend}")
            yield dist.get_rank()
            dist.destroy_process_group()

        ERRORS = dict(
            dropped_send=lambda rank: rank or dist.isend(torch.zeros(1), 1),
            dropped_receive=lambda rank: rank or dist.irecv(torch.zeros(1), 1),
            too_long=lambda r: (dist.recv if r else dist.send)(torch.ones(4 - r), 1 - r),
            lone_collective=lambda r: r or dist.all_reduce(torch.ones(3), async_op=True).wait(),
            lone_scatter=lambda r: r or dist.reduce_scatter(
                torch.ones(1), [torch.ones(1), torch.ones(1)], async_op=True).wait(),
            dropped_collective=lambda rank: rank or dist.barrier(async_op=True),
        )

        @pytest.mark.parametrize("then", ["wrong", "right"])
        @pytest.mark.parametrize("error", ERRORS)
        def test(rank, error, then):
            if then == "wrong":
                ERRORS[error](rank)
                return
            work = dist.isend(torch.ones(1), 1 - rank)
            dist.recv(got := torch.zeros(1), 1 - rank)
            work.wait()
            dist.all_reduce(got)
            assert got.item() == 2
        """,
    )
    run = project.run(np=2)
    assert list(run.outcomes.values()) == ["failed", "passed"] * 6
    assert "disagree in count" in run["test[too_long-wrong]"].message


@pytest.mark.parametrize(
    ("ending", "state"), [("dist.barrier()", "waits in barrier()"), ("", "has left")]
)
def test_ddp_with_uneven_inputs(project, ending, state):
    write(
        project,
        f"""
        def test_uneven():
            dist.init_process_group("gloo")
            global model
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
            for _ in range(4 - dist.get_rank()):
                model(torch.ones(2)).sum().backward()
            {ending}
        """,
    )
    result = project.run()["test_uneven"]
    assert "has begun a collective on rank 0 of the default group" in result.message
    assert f"but rank 1 {state}" in result.message
    assert ".sum().backward()" in result.text
