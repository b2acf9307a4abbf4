"""The checker of calls among tests, fixtures and settings. Single programs are in the corpus."""

import re
import subprocess
from textwrap import dedent

import pytest

from jobs.job import tool

pytestmark = pytest.mark.ranks(1)

MPI = """\
import os, threading, time
import numpy as np, pytest, hvdtest
from mpi4py import MPI
comm, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
"""


def write(project, source):
    project.write(MPI + dedent(source))


def test_a_deadlock_says_who_waits_for_whom_and_where(project, np):
    write(
        project,
        """
        def halo(row):
            return row.recv(source=1 - row.rank, tag=8)

        @pytest.mark.ranks(3)
        def test_stuck(world):
            row = comm.Split(rank > 0)
            if rank == 0:
                world.barrier()
            row.send("left over", 1 - row.rank, tag=7)
            halo(row)

        @pytest.mark.ranks(3)
        def test_after(): assert comm.allreduce(1) == 3
        """,
    )
    run = project.run(np=np)
    assert run.outcomes == {"test_stuck": "failed", "test_after": "passed"}
    row = "the communicator of ranks 1, 2 from Split at test_it.py:11"
    assert (
        f"  rank 1: waits for rank 2 in recv(source=1, tag=8) on {row}\n"
        "    test_it.py:7: return row.recv(source=1 - row.rank, tag=8)\n"
        "    test_it.py:15: halo(row)\n"
        f"  rank 2: waits for rank 1 in recv(source=0, tag=8) on {row}\n"
    ) in run["test_stuck"].text
    assert f"Sent and not received:\n  rank 1: send(dest=1, tag=7) on {row}" in run.out


def test_checks_can_be_turned_off_and_a_finding_cannot_be_caught(project):
    write(
        project,
        """
        def disagree(): comm.Allreduce(MPI.IN_PLACE, np.zeros(1), MPI.MAX if rank else MPI.SUM)

        @pytest.mark.ranks(2)
        def test_caught():
            with pytest.raises(hvdtest.CallError, match="disagree in op"):
                disagree()

        @pytest.mark.ranks(2, check=False)
        def test_unchecked():
            disagree()
            if rank == 0: comm.send(1, 1)

        @pytest.mark.ranks(2)
        def test_after_it():
            assert rank == 0 or comm.recv() == 1
            comm.Barrier()

        @pytest.mark.ranks(2, check="strict")
        def test_strict():
            comm.send(1, 1 - rank)
            comm.recv()

        @pytest.mark.ranks(2)
        @pytest.mark.xfail
        def test_expected(): comm.Irecv(np.zeros(1))
        """,
    )
    assert list(project.run().outcomes.values()) == [
        *("failed", "passed", "passed", "failed", "xfailed")
    ]
    off = project.run("--ranks-check= Off", "-k", "caught or strict")
    assert "DID NOT RAISE" in off["test_caught"].message
    assert off["test_strict"].outcome == "passed"
    assert "'maybe', not on, off or strict" in project.run("--ranks-check=maybe").out


def test_an_unmarked_suite_has_each_error_charged_to_its_own_test(project, on_two):
    write(
        project,
        """
        def test_message_for_later():
            if rank == 0: comm.send("later", 1, tag=1)

        def test_between(): comm.Barrier()

        def test_receives_it():
            assert rank == 0 or comm.recv(tag=1) == "later"

        def test_skips_a_collective():
            if rank == 0: comm.Barrier()

        def test_same_collective(): comm.Barrier()

        def test_waits_in_vain():
            if rank == 0: comm.recv(source=1, tag=2)

        def test_another_collective(): assert comm.allreduce(1) == 2

        def test_message_for_nobody():
            if rank == 0: comm.send("never", 1, tag=3)

        def test_gets_that_one_for_its_own():
            comm.recv(tag=3) if rank else comm.send("own", 1, tag=3)

        def test_takes_a_later_message():
            if rank: comm.recv(tag=4)

        def test_is_robbed():
            comm.recv(tag=4) if rank else comm.send("own", 1, tag=4)
            comm.Barrier()

        def test_last(): assert comm.allreduce(1) == 2
        """,
    )
    run = on_two("--ranks-timeout=30")
    failed = {name: each.message for name, each in run.tests.items() if each.outcome != "passed"}
    assert len(run.tests) == 12
    assert list(failed) == [
        *("test_skips_a_collective", "test_waits_in_vain", "test_message_for_nobody"),
        *("test_takes_a_later_message", "test_is_robbed"),
    ]
    assert "Barrier() for rank 1, which has left the test" in failed["test_skips_a_collective"]
    assert "recv(source=1, tag=2) for rank 1, which has left" in failed["test_waits_in_vain"]
    assert "test_is_robbed then lacked" in failed["test_takes_a_later_message"]
    assert "never received on COMM_WORLD: send(dest=1, tag=3)" in failed["test_message_for_nobody"]


@pytest.mark.parametrize("receive", ["comm.recv()", "comm.Recv(np.zeros(1, np.int8))"])
def test_a_message_that_fails_a_later_test_is_traced_back_and_goes_no_further(project, receive):
    write(
        project,
        f"""
        def test_leaves():
            if rank == 0: comm.send("stale", 1)

        def test_misled():
            comm.send("own", 1) if rank == 0 else None
            assert rank == 0 or {receive} == "own"

        def test_after(): assert comm.sendrecv("new", 1 - rank) == "new"
        """,
    )
    run = project.run(np=2)
    assert list(run.outcomes.values()) == ["failed", "failed", "passed"]
    assert "never received" in run["test_leaves"].message
    assert "received a message that test_it.py::test_leaves had sent" in run["test_misled"].text


def test_a_message_on_a_freed_communicator_reaches_no_later_one(project):
    write(
        project,
        """
        pytestmark = pytest.mark.ranks(2)

        def test_left():
            own = comm.Dup()
            if rank == 1: own.send("stale", 0)
            comm.Barrier()
            own.Free()

        def test_later():
            for _ in range(3000):  # More than MPICH has contexts.
                own = comm.Dup()
                assert own.sendrecv(rank, 1 - rank) == 1 - rank
                assert own.allreduce(1) == 2
                own.Free()

        def test_a_freed_one_stays_invalid():
            alias = MPI.Intracomm(own := comm.Dup())
            own.Free()
            for call in (alias.Barrier, alias.Free):
                with pytest.raises(MPI.Exception, match="(?i)invalid communicator"): call()

        def test_the_world_is_never_freed():
            MPI.Intracomm(comm).free()
            comm.Dup().free()
            assert comm.allreduce(1) == 2

        def test_attributes_are_deleted_at_once():
            deleted = []
            key = MPI.Comm.Create_keyval(True, lambda comm, key, value: deleted.append(value))
            (parent := comm.Dup()).Set_attr(key, "value")
            parent.Dup().Free()
            assert deleted == ["value"]
            parent.Free()
            assert deleted == ["value"] * 2
        """,
    )
    run = project.run(np=2)
    assert list(run.outcomes.values()) == ["failed"] + ["passed"] * 4
    assert "never received" in run["test_left"].message
    assert "persistent request" not in run.out  # MPICH lists some as it ends.


def test_a_shared_helper_hides_no_extra_call_unless_it_runs_once(project):
    write(
        project,
        """
        import functools

        def sums(count, value):
            return [comm.allreduce(value) for _ in range(count)]

        share = lambda value: comm.bcast(value)
        once = functools.cache(lambda: [share(n) for n in range(3)])

        def test_extra_call(): sums(20 + (rank == 0), 100)
        def test_right(): assert sums(20, 1) == [2] * 20
        def test_one_rank_needs_it(): assert share(0) or rank or once() == [0, 1, 2]
        def test_both_need_it(): assert once() == [0, 1, 2]
        """,
    )
    run = project.run(np=2)
    assert list(run.outcomes.values()) == ["failed"] + ["passed"] * 3
    assert "for rank 1, which has left the test" in run["test_extra_call"].message


def test_a_rank_that_has_made_no_call_yet_discards_a_message(project):
    write(
        project,
        """
        pytestmark = pytest.mark.ranks(2)
        def test_wrong(): rank or comm.send("stale", 1)
        def test_right(): assert comm.sendrecv("new", 1 - rank) == "new"
        """,
    )
    assert project.run(np=2).outcomes == {"test_wrong": "failed", "test_right": "passed"}


def test_statuses_may_be_too_few_or_shared(project):
    """mpi4py without the checker is the reference for what they then hold."""
    write(
        project,
        """
        @pytest.fixture(params=["tuple", "short", "shared"])
        def statuses(request):
            one, other = MPI.Status(), MPI.Status()
            return {"tuple": (one, other), "short": (one,), "shared": [one] * 2}[request.param]

        @pytest.mark.ranks(2)
        def test_results(statuses):
            requests = [comm.irecv(source=1 - rank, tag=tag) for tag in (1, 2, 3)]
            for tag in (1, 2, 3): comm.send(tag, 1 - rank, tag)
            assert MPI.Request.waitall(requests, statuses) == [1, 2, 3]
            tags = [each.tag for each in statuses]
            assert tags == ([2, 2, 3] if type(statuses) is list else [1, 2][: len(statuses)])
            assert all(each.source == 1 - rank and each.Get_count() for each in statuses)

        @pytest.mark.ranks(2, seeds=4)
        def test_delivery(statuses):
            requests = [comm.Irecv(got := np.zeros(4), 1 - rank), comm.Isend(np.ones(4), 1 - rank)]
            poll = "Get_status_all" if MPI.Get_version() >= (4, 1) else "Testall"
            while not getattr(MPI.Request, poll)(requests, statuses): pass
            assert got.tolist() == [1] * 4
            MPI.Request.Waitall(requests)

        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("error", ["buffer", "datatype"])
        def test_wrong(statuses, error):
            sent, got = np.ones(4), np.zeros(4, "i8" if error == "datatype" else "f8")
            requests = [comm.Irecv(got, 1 - rank), comm.Isend(sent, 1 - rank)]
            sent += error == "buffer"
            MPI.Request.Waitall(requests, statuses)
        """,
    )
    assert set(project.run("--ranks-check=off", np=2).outcomes.values()) == {"passed"}
    outcomes = project.run(np=2).outcomes
    assert outcomes == {name: "failed" if "wrong" in name else "passed" for name in outcomes}


def test_a_frozen_clock_stops_no_wait_of_hvdtest(project):
    """As freezegun does it: in every module that has imported the function."""
    write(
        project,
        """
        import sys

        @pytest.fixture
        def frozen():
            real = time.monotonic
            with pytest.MonkeyPatch.context() as patch:
                for module in list(sys.modules.values()):
                    if getattr(module, "__dict__", {}).get("monotonic") is real:
                        patch.setattr(module, "monotonic", lambda: 1.6e9)
                yield patch

        @pytest.mark.ranks(2)
        def test_thaw_beside_a_skip(frozen):
            if rank: pytest.skip()
            time.sleep(0.5)
            frozen.undo()
            time.sleep(0.5)

        @pytest.mark.ranks(2)
        def test_deadlock(frozen): comm.recv(source=1 - rank)

        @pytest.mark.ranks(2, seeds=2)
        def test_turn_beside_a_busy_rank(frozen, tmp_path, world):
            path = world.gather(tmp_path)[0] / "sent"
            if rank:
                comm.send(1, 0)
                path.touch()
            else:
                while not path.exists(): time.sleep(0.01)
                assert comm.recv(source=1) == 1
        """,
    )
    run = project.run(np=2)
    assert list(run.outcomes.values())[1:] == ["failed", "passed", "passed"]
    assert "deadlock" in run["test_deadlock"].text


def test_counts_that_differ_by_rank_never_cancel_out(project):
    write(
        project,
        """
        @pytest.mark.ranks(3)
        @pytest.mark.parametrize("odd", range(3))
        @pytest.mark.parametrize("count", [3, 8, 100, 900, 901, 4096])
        def test(odd, count):
            n = count if rank == odd else 2
            comm.Allgatherv(np.ones(n, "f"), [np.ones(3 * n, "f"), [n] * 3])
        """,
    )
    results = project.run(np=3).tests.values()
    assert ["disagree in count" in result.message for result in results] == [True] * 18


def test_findings_stay_with_their_test_and_checks_resume(project):
    write(
        project,
        """
        kept = []

        def test_wrong_type():
            if rank == 0: comm.Send(np.ones(1, np.int32), 1, tag=1), comm.send("later", 1, tag=2)
            if rank == 1: comm.Recv(np.ones(1, np.float32), tag=1)

        def test_no_calls(): pass
        def test_receives(): assert rank == 0 or comm.recv(tag=2) == "later"

        def test_kept_request():
            kept.append(comm.Irecv(np.ones(1), 1 - rank, tag=3))
            kept[0].Wait()

        def test_same_envelope():
            kept.clear()
            comm.Sendrecv(np.ones(1), 1 - rank, 3, np.ones(1))

        @pytest.mark.ranks(2, check=False)
        def test_unchecked(): threading.Thread(target=time.sleep, args=[999], daemon=True).start()

        def test_checked_again(): comm.bcast(1, root=rank)
        """,
    )
    run = project.run(np=2)
    failed = [name for name, outcome in run.outcomes.items() if outcome != "passed"]
    assert (len(run.tests), failed) == (
        7,
        ["test_wrong_type", "test_kept_request", "test_checked_again"],
    )


def test_fixtures_may_keep_requests_and_receive_what_tests_send(project, np):
    write(
        project,
        """
        pytestmark = pytest.mark.ranks(3)

        @pytest.fixture(scope="module")
        def mailbox():
            posted = []
            yield posted
            for request in posted: request.Cancel()
            MPI.Request.Waitall(posted)
            assert rank != 0 or [comm.recv(source=1, tag=5) for _ in "ab"] == [0, 1]

        @pytest.mark.parametrize("n", range(2))
        def test_logs(mailbox, n):
            mailbox.append(comm.Irecv(np.zeros(1), tag=9))
            if rank == 1: comm.send(n, 0, tag=5)
        """,
    )
    run = project.run(np=np)
    assert (run.status, list(run.outcomes.values())) == (0, ["passed"] * 2)


def test_peers_of_a_failed_rank_are_freed_and_leave_nothing_behind(project):
    write(
        project,
        """
        from hypothesis import given, settings, strategies as st
        pytestmark = pytest.mark.ranks(3)

        def test_fails():
            pending = comm.Irecv(np.zeros(100), tag=1), rank == 0 and comm.Ibarrier()
            comm.send("stale", (rank + 1) % 3, tag=2)
            assert rank != 1, "the cause"
            comm.Send(np.zeros(1 << 20), 1, tag=3)

        def test_finds_nothing():
            comm.Ibarrier().Wait()
            assert comm.sendrecv(rank, (rank + 1) % 3, 1) == (rank - 1) % 3

        @settings(database=None)
        @given(st.integers(0, 1000))
        def test_shrinks(n):
            comm.send(n, (rank + 1) % 3)
            assert rank != 1 or n < 77
            assert comm.recv() == n
            comm.Barrier()
        """,
    )
    run = project.run(np=3, plugins=["hypothesispytest"])
    assert list(run.outcomes.values()) == ["failed", "passed", "failed"]
    assert run["test_fails"].message.startswith("rank 1: AssertionError: the cause")
    assert "waits for rank 1 in Send(1048576 x float64, dest=1, tag=3)" in run["test_fails"].text
    assert "ranks 0, 2 failed only because of this" in run["test_fails"].text
    assert "n=77," in run["test_shrinks"].text


def test_a_compiled_library_may_make_the_matching_call(project):
    (project.path / "peer.c").write_text(
        "#include <mpi.h>\n"
        "int take(void) { int n; MPI_Recv(&n, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);"
        " MPI_Barrier(MPI_COMM_WORLD); return n; }\n"
    )
    build = [tool("mpicc"), "-shared", "-fPIC", "peer.c", "-o", "peer.so"]
    subprocess.run(build, cwd=project.path, check=True)
    write(
        project,
        """
        import ctypes
        pytestmark = pytest.mark.ranks(2)

        @pytest.mark.parametrize("load", ["CDLL", "PyDLL"])
        def test_mixed(load):
            if rank == 0:
                comm.Send(np.array([7], np.int32), 1)
                comm.Barrier()
            else:
                assert getattr(ctypes, load)("./peer.so").take() == 7
            assert comm.allreduce(1) == 2

        def test_still_found():
            comm.Allreduce(MPI.IN_PLACE, np.zeros(1), MPI.MAX if rank else MPI.SUM)

        def test_deadlock(): comm.ssend("stale", 1 - rank)
        def test_after_it(): assert comm.sendrecv("new", 1 - rank) == "new"
        """,
    )
    run = project.run()
    assert list(run.outcomes.values()) == ["passed", "passed", "failed", "failed", "passed"]
    assert "disagree in op" in run["test_still_found"].message


def test_unusual_but_correct_programs_pass(project):
    write(
        project,
        """
        import collections, pathlib
        ALL = range(4)
        pytestmark = pytest.mark.ranks(2)

        def in_threads(*functions):
            threads = [threading.Thread(target=function) for function in functions]
            for step in ("start", "join"):
                for thread in threads: getattr(thread, step)()

        def test_threads_make_the_first_calls():
            in_threads(*[comm.recv] * 4) if rank else [comm.send(n, 1) for n in range(4)]

        def test_root_fails_to_pickle():
            try:
                got = comm.bcast(lambda: None)
            except Exception:
                got = comm.bcast("fallback")
            assert got == "fallback"

        def test_calls_that_mpi4py_refuses():
            if rank == 0:
                pytest.raises(ValueError, comm.Allreduce, np.ones(3), np.ones(2))
                pytest.raises(ValueError, comm.scatter, [1, 2, 3])
                pytest.raises(BufferError, comm.Recv, b"constant", 1)
                pytest.raises(BufferError, comm.Sendrecv, b"x", 1, 0, b"constant", 1)
            comm.Barrier()

        @pytest.mark.ranks(2, seeds=4)
        def test_requests_in_a_deque():
            sent, got = np.ones(2), np.zeros(2)
            MPI.Request.Waitall(collections.deque([comm.Irecv(got), comm.Isend(sent, 1 - rank)]))
            sent += got
            assert sent.tolist() == [2, 2]

        def test_mocks_files(monkeypatch):
            monkeypatch.setattr("builtins.open", None)
            monkeypatch.setattr(pathlib.Path, "read_bytes", None)
            import colorsys
            time.sleep(0.3 * rank)
            comm.Barrier()

        @pytest.fixture(scope="class")
        def lasting():
            own = comm.Dup()
            def serve():
                while own.bcast(None) != "stop": pass
            thread = threading.Thread(target=serve)
            if rank: thread.start()
            yield own, comm.Recv_init(np.zeros(1), 1 - rank, tag=6)
            thread.join() if rank else own.bcast("stop")

        class TestAroundAnUncheckedTest:
            @pytest.mark.parametrize(
                "n", [pytest.param(n, marks=pytest.mark.ranks(2, check=n in (1, 3))) for n in ALL]
            )
            def test_uses(self, lasting, n):
                if rank == 0: lasting[0].bcast(n)
                lasting[1].Start()
                comm.Send(np.ones(1), 1 - rank, tag=6)
                lasting[1].Wait()

        def test_torch_from_two_threads():
            import torch, torch.distributed as dist
            dist.init_process_group("gloo")
            def repeat(call): return lambda: [call(torch.ones(1), 1 - rank) for _ in range(500)]
            in_threads(repeat(dist.send), repeat(dist.recv))
            dist.all_reduce(torch.ones(1))
            if rank: dist.group.WORLD.set_timeout(__import__("datetime").timedelta(seconds=99))
            dist.barrier()
            dist.destroy_process_group()
        """,
    )
    run = project.run("--ranks-timeout=40")
    assert (run.status, list(run.outcomes.values())) == (0, ["passed"] * 13)


def test_ranks_on_several_hosts_agree_through_the_controller(project, monkeypatch):
    monkeypatch.setenv("HVDTEST_HOST", "127.0.0.1")
    write(
        project,
        """
        def test_root(): comm.bcast(1, root=rank)
        def test_cycle(): comm.Barrier() if rank else comm.recv()
        def test_right():
            assert [comm.allreduce(n) for n in range(20)] == list(range(0, 40, 2))
            comm.Ibarrier().Wait()
        """,
    )
    project.write(
        main="""
        import os, sys
        import pytest
        from mpi4py import MPI

        os.environ["MPI_LOCALNRANKS"] = os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"] = "1"
        sys.exit(pytest.main(sys.argv[1:]))
        """
    )
    run = project.run(np=2, python=["main.py"])
    assert list(run.outcomes.values()) == ["failed", "failed", "passed"]
    assert "disagree in root" in run["test_root"].message
    assert "deadlock" in run["test_cycle"].message
    assert not list(project.path.glob("tmp/*/board"))


def test_memory_does_not_grow_with_calls(project):
    write(
        project,
        """
        import gc

        @pytest.mark.ranks(2)
        def test_many():
            one, other, counts = np.ones(1), np.ones(1), []
            for n in range(12_000):
                MPI.Request.Waitall([comm.Irecv(other, 1 - rank, n), comm.Isend(one, 1 - rank, n)])
                comm.Iallreduce(one, other).Wait()
                if n % 10 == 0: comm.Dup().Free()
                if n in (1999, 11_999): counts.append(len(gc.get_objects()))
            assert counts[1] - counts[0] < 2000
        """,
    )
    assert project.run().outcomes == {"test_many": "passed"}


def test_seeds_choose_matches_and_completions_and_a_replay_repeats_them(project):
    write(
        project,
        """
        import torch, torch.distributed as dist
        pytestmark = pytest.mark.ranks(3, seeds=12)

        @pytest.fixture(scope="module", autouse=True)
        def group():
            dist.init_process_group("gloo")
            yield
            dist.destroy_process_group()

        def test_posted_wildcards():
            got = np.zeros((2, 1))
            requests = [comm.Irecv(each) for each in got] if rank == 0 else []
            comm.Barrier()
            time.sleep(0.03 * (rank == 2))
            if rank: comm.Send(np.full(1, float(rank)), 0)
            MPI.Request.Waitall(requests)
            assert rank or got.ravel().tolist() == [1, 2]

        def test_torch_wildcards():
            time.sleep(0.03 * (rank == 2))
            if rank: dist.send(torch.ones(1), 0)
            assert rank or [dist.recv(torch.ones(1)) for _ in "ab"] == [1, 2]

        def test_early_read():
            comm.Send(np.ones(1), (rank + 1) % 3)
            comm.Barrier()
            request = comm.Irecv(got := np.zeros(1))
            comm.Barrier()
            early = got[0]
            request.Wait()
            assert (got[0], rank or early) == (1, rank or 1)

        def test_torch_early_read():
            start = time.monotonic()
            work = dist.all_reduce(total := torch.ones(1), async_op=True)
            while rank == 0 and total.item() != 3 and time.monotonic() < start + 3: pass
            early = total.item()
            work.wait()
            assert (total.item(), rank or early) == (3, rank or 3)

        def test_calm(): pass
        """,
    )
    run = project.run()
    races = ("test_posted_wildcards", "test_torch_wildcards", "test_early_read")
    for name in (*races, "test_torch_early_read"):
        results = [result for test, result in run.tests.items() if test.startswith(f"{name}[")]
        assert {result.outcome for result in results} == {"passed", "failed"}, name
        messages = {result.message.split("\n")[0] for result in results} - {""}
        assert all(re.match(r"rank 0: assert \(?(0 or )?[\[(]", text) for text in messages)
    warned = re.findall(r"(?m)^test_it.py(?:::(\w+)|: 12 warnings)", run.out)
    assert "the seed had nothing to perturb" in run.out
    assert set(warned) <= {"test_calm", ""}
    replayed = project.run("--ranks-seed=5", "-k", "early")
    assert replayed.outcomes == {name: run.outcomes[name] for name in replayed.outcomes} != {}


def test_faults_count_the_calls_of_libraries(project):
    write(
        project,
        """
        import torch, torch.distributed as dist

        @pytest.mark.ranks(2, faults=[hvdtest.Fault("raise", rank=1, step=2)])
        def test_mpi():
            comm.Barrier()
            comm.sendrecv(1, 1 - rank)
            if rank:
                with pytest.raises(hvdtest.InjectedFaultError):
                    comm.allreduce(1)
            assert comm.allreduce(1) == 2

        @pytest.mark.ranks(2, faults=[hvdtest.Fault("kill", rank=1, step=1)])
        def test_torch():
            dist.init_process_group("gloo")
            dist.barrier()
            with pytest.raises(RuntimeError, match="by peer|Broken pipe"):
                dist.all_reduce(torch.ones(1))
        """,
    )
    assert project.run().outcomes == {"test_mpi": "passed", "test_torch": "passed"}
