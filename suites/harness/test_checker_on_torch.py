"""The checker of calls among the process groups of a suite's tests and fixtures."""

import re
from textwrap import dedent

import pytest

pytestmark = pytest.mark.ranks(1)

TORCH = """\
import contextlib, datetime, time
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

        def test_peer_keeps_its_destroyed_group(rank):
            global kept
            kept = dist.group.WORLD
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
    assert list(run.outcomes.values()) == ["failed"] * 6 + ["passed"] * 3
    assert messages.pop(0) == messages[0]
    assert "recv(1 x float32, src=1, tag=4) for rank 1, which has left the test" in messages[0]
    assert "send(9 x float32, dst=0, tag=0) on rank 1, recv(2 x float32, src=1" in messages[1]
    assert "disagree in count" in messages[2]
    assert "a buffer changed while in flight: all_reduce(2 x float32, op=SUM)" in messages[3]
    assert "rank 0 waits in new_group() for rank 1" in messages[4]


def test_a_message_that_begins_after_its_peer_has_disconnected(project):
    write(
        project,
        """
        @pytest.mark.parametrize("name", ["recv", "send", "irecv", "isend"])
        def test(rank, name):
            if rank == 0:
                time.sleep(1)  # Gloo then fails as the call begins, and not in its wait.
                work = getattr(dist, name)(torch.ones(1), 1)
                work.wait()
        """,
    )
    run = project.run(np=2)
    assert list(run.outcomes.values()) == ["failed"] * 4
    for result in run.tests.values():
        assert re.search("deadlock: rank 0 waits in .* rank 1, which has left", result.message)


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


LOOPS = """
    pytestmark = pytest.mark.ranks(3)

    @pytest.fixture(scope="{scope}")
    def group():
        dist.init_process_group("gloo")
        yield
        dist.destroy_process_group()

    @pytest.fixture
    def rank(group):
        yield dist.get_rank()
        {teardown}

    ones = lambda n: torch.ones(n)
    three = lambda n: [torch.ones(n) for _ in range(3)]
    at_root = lambda n: three(n) if dist.get_rank() == 1 else None

    def overlapped(n):
        work = dist.all_reduce(ones(n), async_op=True)
        dist.broadcast(ones(n), 0)
        work.wait()

    CALLS = dict(
        all_reduce=lambda n: dist.all_reduce(ones(n)),
        broadcast=lambda n: dist.broadcast(ones(n), 1),
        reduce=lambda n: dist.reduce(ones(n), 1, dist.ReduceOp.MAX),
        gather=lambda n: dist.gather(ones(n), at_root(n), 1),
        scatter=lambda n: dist.scatter(ones(n), at_root(n), 1),
        all_gather=lambda n: dist.all_gather(three(n), ones(n)),
        all_gather_into_tensor=lambda n: dist.all_gather_into_tensor(ones(3 * n), ones(n)),
        reduce_scatter=lambda n: dist.reduce_scatter(ones(n), three(n)),
        reduce_scatter_tensor=lambda n: dist.reduce_scatter_tensor(ones(n), ones(3 * n)),
        all_to_all=lambda n: dist.all_to_all(three(n), three(n)),
        all_to_all_single=lambda n: dist.all_to_all_single(ones(3 * n), ones(3 * n)),
        async_all_gather=lambda n: dist.all_gather(three(n), ones(n), async_op=True).wait(),
        overlapped=overlapped,
    )

    def then_barrier(call, rank):
        if rank == 0: call(2)
        dist.barrier()

    def fails(call, rank):
        assert rank != 2, "its own failure"
        call(2)

    ENDINGS = dict(
        one_more=lambda call, rank: rank or call(2),
        then_barrier=then_barrier,
        other_size=lambda call, rank: call(900 if rank == 2 else 2),
        fails=fails,
    )

    @pytest.mark.parametrize("then", ["wrong", "right"])
    @pytest.mark.parametrize(("name", "ending"), {cases})
    def test(rank, name, ending, then):
        for n in (2, 900) * 3:
            CALLS[name](n)
        if then == "wrong":
            ENDINGS[ending](CALLS[name], rank)
        for _ in range(3 * (then == "right")):
            dist.all_reduce(total := torch.tensor([rank + 1]))
            assert total.item() == 6
"""
CALLS = re.findall(r"^        (\w+)=", LOOPS.partition("ENDINGS")[0], re.MULTILINE)
REPORTS = {
    "one_more": "deadlock: rank 0 waits in|disagree in kind or order",
    "then_barrier": "disagree in kind or order",
    "other_size": "disagree in count",
    "fails": "its own failure",
}


def check_loops(project, cases, scope="module", teardown=""):
    """Under a launcher, a lost rank would end the run."""
    write(project, LOOPS.format(cases=cases, scope=scope, teardown=teardown))
    run = project.run(np=3)
    for name, ending in cases:
        assert re.search(REPORTS[ending], run[f"test[{name}-{ending}-wrong]"].text), name
        assert run.outcomes[f"test[{name}-{ending}-right]"] == "passed"


def test_gloo_recovers_from_errors_in_calls_that_have_begun(project):
    """A call that repeats an earlier one is not held back from Gloo."""
    check_loops(project, [(name, end) for name in CALLS for end in ("then_barrier", "other_size")])


@pytest.mark.parametrize("teardown", ["", "with contextlib.suppress(Exception): dist.barrier()"])
@pytest.mark.parametrize("scope", ["module", "function"])
def test_fixtures_go_on_after_an_error_in_a_loop(project, scope, teardown):
    cases = [(name, ending) for name in ("all_reduce", "overlapped") for ending in REPORTS]
    check_loops(project, cases, scope, teardown)


def test_calls_that_have_begun_meet_no_call_that_is_not_theirs(project):
    """The sleeps let a call come while one member is in Gloo and another is absent."""
    write(
        project,
        """
        pytestmark = []

        @pytest.fixture(scope="module")
        def rank():
            dist.init_process_group("gloo")
            yield dist.get_rank()
            dist.destroy_process_group()

        @pytest.mark.parametrize("then", ["wrong", "right"])
        @pytest.mark.parametrize("async_op", [False, True])
        def test_uneven(rank, async_op, then):
            if then == "wrong":
                for _ in range(3 + (rank == 0)):
                    dist.all_reduce(torch.ones(1))
                return
            time.sleep([0, 0.2, 0.8][rank])
            work = dist.all_reduce(total := torch.tensor([rank + 10.0]), async_op=async_op)
            if async_op: work.wait()
            assert total.item() == 33

        def test_error_in_another_group(rank):
            pair = dist.new_group([1, 2])
            try:
                for step in range(3):
                    if rank:
                        time.sleep(0.1)
                        dist.all_reduce(torch.ones(rank if step == 2 else 1), group=pair)
                    dist.all_reduce(torch.ones(2))
            finally:
                if rank: dist.all_reduce(torch.ones(900), async_op=True).wait()

        def test_last(rank):
            dist.all_reduce(total := torch.tensor([rank + 1.0]))
            assert total.item() == 6
        """,
    )
    run = project.run(np=3)
    assert list(run.outcomes.values()) == ["failed", "passed"] * 3
    for async_op in (False, True):
        message = run[f"test_uneven[{async_op}-wrong]"].message
        assert "rank 0 waits in all_reduce(1 x float32, op=SUM)" in message


@pytest.mark.parametrize("backend", ["gloo", "hvdlib"])
def test_a_finding_leaves_no_group_in_the_way_of_later_tests(project, backend):
    write(
        project,
        f"""
        def uneven(rank, wrong):
            for _ in range(3 + (wrong and rank == 0)):
                dist.all_reduce(total := torch.ones(1))
                assert total.item() == 2

        pair = pytest.mark.parametrize("wrong", [True, False])

        @pair
        def test_nobody_destroys(wrong):
            dist.init_process_group("{backend}")
            uneven(dist.get_rank(), wrong)
            dist.barrier()
            dist.destroy_process_group()

        @pair
        def test_one_destroys(wrong):
            if not dist.is_initialized(): dist.init_process_group("{backend}")
            uneven(dist.get_rank(), wrong)
            dist.destroy_process_group()

        @pair
        def test_all_keep_it(wrong):
            if wrong: dist.init_process_group("{backend}")
            uneven(dist.get_rank(), wrong)
            if not wrong: dist.init_process_group("{backend}")

        @pair
        def test_a_group_of_an_earlier_test_stays(wrong):
            with pytest.raises(ValueError, match="twice"): dist.init_process_group("{backend}")
            uneven(dist.get_rank(), wrong)

        @pair
        def test_new_group(wrong):
            if dist.get_rank() or not wrong:
                dist.barrier(dist.new_group([0, 1]))
        """,
    )
    run = project.run(np=2)
    assert list(run.outcomes.values()) == ["failed", "passed"] * 5
    assert "rank 1 waits in new_group() for rank 0" in run["test_new_group[True]"].message


def test_a_crash_names_the_call_that_met_one_of_ddp(project):
    write(
        project,
        """
        def test_logs_on_one_rank(rank):
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(40, 40))
            for step in range(4):
                model(torch.ones(40)).sum().backward()
                if rank == 0 and step == 2: dist.all_reduce(torch.ones(1))
        """,
    )
    text = project.run()["test_logs_on_one_rank"].text
    assert "met a collective that C++ code, such as DDP's, had begun on rank 1" in text
    assert "if rank == 0 and step == 2: dist.all_reduce" in text


def test_a_peer_may_be_a_tensor_and_a_sent_view_is_let_go(project):
    project.write(
        """
        import gc, weakref, pytest, torch, torch.distributed as dist

        @pytest.mark.ranks(3)
        def test():
            dist.init_process_group("hvdlib")
            if dist.get_rank() == 0:
                peer, sent = torch.tensor(0), []
                for _ in range(2):
                    peer += 1
                    dist.group.WORLD.send([view := torch.ones(4)[::2]], peer, 0).wait()
                    sent.append(weakref.ref(view))
                del view
                gc.collect()
                assert [each() for each in sent] == [None, None]
            else:
                dist.recv(torch.ones(2), 0)
            dist.destroy_process_group()
        """
    )
    assert project.run(np=3).outcomes == {"test": "passed"}
