"""Wrong collectives, with ranks that come early or late: only that test fails, and none is lost."""

from textwrap import dedent

import pytest

pytestmark = pytest.mark.ranks(1)
on_each_library = pytest.mark.parametrize("library", ["mpi", "gloo", "hvdlib"])

PREAMBLE = """
import itertools, time
from functools import partial
import numpy as np, pytest
from mpi4py import MPI

comm, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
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
"""


def write(project, library, source):
    project.write(PREAMBLE.format(library=library) + dedent(source))


@on_each_library
def test_an_extra_asynchronous_collective_is_charged_to_its_own_test(project, library):
    """Its peer is in the next test's collective before the wait begins, or only after."""
    write(
        project,
        library,
        """
        def helper(data): return start(data)

        @pytest.mark.parametrize("then", ["wrong", "right"])
        @pytest.mark.parametrize("pause", [0, 2])
        def test(pause, then):
            if then == "right":
                helper(total := ones(2)).wait()
                assert total.tolist() == [2, 2]
            elif rank == 0:
                request = helper(data := ones(5))
                time.sleep(pause)
                request.wait()
        """,
    )
    assert list(project.run(np=2).outcomes.values()) == ["failed", "passed"] * 2


@on_each_library
@pytest.mark.parametrize("size", [2, 5], ids=["alike", "different"])
def test_no_extra_asynchronous_collective_reaches_the_next_test(project, library, size):
    """Rank 1 is in the next test's collective when the error shows, and rank 2 is not yet."""
    write(
        project,
        library,
        f"""
        KEPT = ones({size})

        def in_turn():
            for _ in range(2): start(data := ones({size})).wait()

        def at_once():
            requests = [start(each) for each in ones((2, {size}))]
            for request in reversed(requests): request.wait()

        def dropped():
            start(KEPT)
            time.sleep(2)

        def late():
            time.sleep(2)
            in_turn()

        @pytest.mark.parametrize("then", ["wrong", "right"])
        @pytest.mark.parametrize("extra", [in_turn, at_once, dropped, late])
        def test(extra, then):
            if then == "right":
                time.sleep(2.5 * (rank == 2))
                start(total := ones(2)).wait()
                assert total.tolist() == [3, 3]
            elif rank == 0:
                extra()
        """,
    )
    assert list(project.run(np=3).outcomes.values()) == ["failed", "passed"] * 4


@on_each_library
def test_a_rank_may_come_to_a_collective_after_its_peers_have_disagreed(project, library):
    write(
        project,
        library,
        """
        @pytest.mark.ranks(3)
        @pytest.mark.parametrize("then", ["wrong", "right"])
        @pytest.mark.parametrize("rounds", [1, 2])
        def test(rounds, then):
            time.sleep(1.5 * (rank == 2))
            data = [ones(2) for _ in range(rounds - 1)]
            data.append(ones(3 if then == "wrong" and rank == 1 else 2))
            for request in [start(each) for each in data]: request.wait()
            start(last := ones(2)).wait()
            assert all(each.tolist() == [3, 3] for each in (*data, last))
        """,
    )
    run = project.run(np=3)
    assert list(run.outcomes.values()) == ["failed", "passed"] * 2
    assert "disagree in count" in run["test[2-wrong]"].text


@on_each_library
def test_hypothesis_shrinks_a_wrong_asynchronous_collective(project, library):
    write(
        project,
        library,
        """
        from hypothesis import given, settings, strategies as st
        pytestmark = pytest.mark.ranks(2)

        @pytest.mark.parametrize("error", ["count", "skip", "none"])
        @settings(database=None, deadline=None, derandomize=True)
        @given(st.integers(0, 9))
        def test(error, n):
            is_wrong = n > 5 and rank == 1 and error != "none"
            if not (is_wrong and error == "skip"):
                start(data := ones(2 + is_wrong)).wait()
                assert data.tolist() == [2, 2]
        """,
    )
    run = project.run(np=2, plugins=["hypothesispytest"])
    assert list(run.outcomes.values()) == ["failed", "failed", "passed"]
    assert "disagree in count" in run["test[count]"].text  # Which rank raises depends on timing.
    assert run["test[skip]"].message.startswith("rank 0: hvdtest.CallError: deadlock")
    assert "n=6," in run["test[skip]"].text
    assert "timed out" not in run.out


@on_each_library
def test_a_wait_raises_before_it_gets_made_up_data(project, library):
    write(
        project,
        library,
        """
        from hvdtest._worker.link import Link

        def handle_late(link, message, handle=Link._handle):
            time.sleep(0.05 * bool(getattr(message, "serials", ())))
            handle(link, message)

        @pytest.mark.ranks(2)
        def test():
            Link._handle = handle_late
            rank or start(data := ones(2)).wait()
        """,
    )
    assert project.run(np=2)["test"].message.startswith("rank 0: hvdtest.CallError: deadlock")


def test_a_helper_that_runs_once_may_start_several_collectives(project):
    write(
        project,
        "mpi",
        """
        import functools

        @functools.cache
        def totals():
            data = np.ones((3, 2))
            MPI.Request.Waitall([comm.Iallreduce(MPI.IN_PLACE, row) for row in data])
            return data.sum()

        def test_one_rank_needs_it(): assert rank or totals() == 18

        def test_all_need_it():
            time.sleep(rank == 2)
            assert totals() == 18
        """,
    )
    assert list(project.run(np=3).outcomes.values()) == ["passed"] * 2


CACHES = {
    "decorator": "get = functools.cache(make)",
    "test, then store": """
        def get(key):
            if key not in CACHE: CACHE[key] = make(key)
            return CACHE[key]""",
    "stored by another function": """
        def known(key): return CACHE.get(key)
        def keep(key, value): return CACHE.setdefault(key, value)
        def get(key): return known(key) or keep(key, make(key))""",
    "exception": """
        def get(key, cache={}):
            try: return cache[key]
            except KeyError: return cache.setdefault(key, make(key))""",
    "loop over what is missing": """
        def get(key):
            for missing in range(len(CACHE), key + 1): CACHE[missing] = make(missing)
            return CACHE[key]""",
    "loop over what a given list lacks": """
        def get(key, known=[]):
            for missing in range(len(known), key + 1): known.append(make(missing))
            return known[key]""",
    "method": """
        class Totals(dict):
            def __missing__(self, key): return self.setdefault(key, make(key))
        get = Totals().__getitem__""",
}


@pytest.mark.parametrize("cache", CACHES.values(), ids=CACHES)
def test_a_rank_may_need_a_cached_result_a_test_before_its_peers(project, cache):
    write(
        project,
        "mpi",
        f"""
        import functools
        CACHE = {{}}
        def make(key): return comm.allreduce(key + 1)
        {cache}

        @pytest.mark.parametrize("count", [2, 4, 6])
        def test_ahead(count):
            keys = range(count + (rank == 0))
            assert [get(key) for key in keys] == [3 * (key + 1) for key in keys]

        def test_level(): assert get(6) == 21
        """,
    )
    assert list(project.run(np=3).outcomes.values()) == ["passed"] * 4


def test_a_cached_call_is_not_blamed_for_a_later_failure(project):
    write(
        project,
        "mpi",
        """
        import functools
        shared = functools.cache(lambda key: comm.bcast(key))

        @pytest.mark.parametrize("step", ["early", "late"])
        @pytest.mark.parametrize("end", ["root", "assertion", "xfail"])
        def test(end, step):
            if step == "early":
                rank or shared(end)
                return
            for key in (end, end * 2):
                shared(key)
                if end == "root": comm.bcast(0, root=rank)
                if rank and end == "xfail": pytest.xfail()
                assert not rank
        """,
    )
    assert list(project.run(np=2).outcomes.values())[::2] == ["passed"] * 3


def test_a_cache_may_be_a_fixture_or_wrap_another_modules_function(project):
    helpers = "from mpi4py import MPI\ndef make(): return MPI.COMM_WORLD.bcast(7)"
    (project.path / "helpers.py").write_text(helpers)
    write(
        project,
        "mpi",
        """
        import functools, helpers
        from helpers import make
        make = functools.cache(make)

        @pytest.fixture(scope="module")
        def store(): return {}

        @pytest.mark.parametrize("needing", [1, 2])
        def test_fixture(store, needing):
            if rank < needing and "value" not in store:
                store["value"] = helpers.make()

        @pytest.mark.parametrize("needing", [1, 2])
        def test_wrapped(needing): assert rank >= needing or make() == 7
        """,
    )
    assert list(project.run(np=2).outcomes.values()) == ["passed"] * 4


@on_each_library
@pytest.mark.parametrize("call", ["block(data)", "start(data).wait()"])
def test_an_extra_call_through_a_helper_is_charged_to_its_own_test(project, library, call):
    """`Summer` might cache its result, so there the call goes on, and a later test tells."""
    write(
        project,
        library,
        f"""
        def total(value):
            data = ones(2) * value
            {call}
            return data.tolist()

        class Summer:
            def total(self, value): return total(value)

        def test_plain_wrong(): rank or total(100)
        def test_plain_right(): assert total(1) == [3, 3]
        def test_suspect(): rank or Summer().total(100)
        def test_unharmed(): Summer().total(2)
        def test_misled(): assert Summer().total(1) == [3, 3]
        def test_right(): assert Summer().total(1) == [3, 3]
        def test_wrong(): rank or Summer().total(100)
        def test_last(): Summer().total(1)
        """,
    )
    run = project.run(np=3)
    passed = {name for name, outcome in run.outcomes.items() if outcome == "passed"}
    # A failed assertion may have any cause, so it proves nothing against `test_suspect`.
    assert passed == {"test_plain_right", "test_suspect", "test_unharmed", "test_right"}
    assert "::test_suspect met a later one" in run["test_misled"].text
    assert "::test_wrong met a later one" in run["test_last"].text
    assert "ranks 1, 2, which had left the test, and took a call that" in run["test_wrong"].text
    assert "timed out" not in run.out


@pytest.mark.parametrize("fixture", ["comm.Barrier(); yield", "yield; comm.Barrier()"])
def test_a_fixtures_barrier_hides_no_extra_one(project, fixture):
    write(
        project,
        "mpi",
        f"""
        @pytest.fixture(autouse=True)
        def in_step(): {fixture}

        def test_first(): pass
        def test_wrong(): rank or comm.Barrier()
        def test_unharmed(): pass
        def test_last(): pass
        """,
    )
    run = project.run(np=3)
    assert list(run.outcomes.values())[:3] == ["passed", "failed", "passed"]
    assert "rank 0 waited in Barrier() for ranks 1, 2" in run["test_wrong"].text


def test_an_extra_collective_is_found_on_a_group_with_a_short_timeout(project):
    write(
        project,
        "mpi",
        """
        import datetime, torch, torch.distributed as dist

        @pytest.fixture(scope="module")
        def group():
            dist.init_process_group("gloo")
            dist.barrier()
            yield dist.new_group(timeout=datetime.timedelta(seconds=5))
            dist.destroy_process_group()

        def test_wrong(group):
            if rank == 0:
                work = dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX, group, async_op=True)
                time.sleep(3)
                work.wait()

        def test_right(group):
            dist.all_reduce(total := torch.ones(2), group=group)
            assert total.tolist() == [2, 2]
        """,
    )
    assert project.run(np=2).outcomes == {"test_wrong": "failed", "test_right": "passed"}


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


@pytest.mark.extended
@pytest.mark.parametrize("error", ERRORS.values(), ids=ERRORS)
@pytest.mark.parametrize("is_marked", [True, False], ids=["marked", "unmarked"])
@on_each_library
def test_any_order_of_arrival(project, library, is_marked, error):
    write(
        project,
        library,
        f"""
        pytestmark = [pytest.mark.ranks(4)] * {is_marked}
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
        """,
    )
    assert list(project.run(np=4).outcomes.values()) == ["failed", "passed"] * 7
