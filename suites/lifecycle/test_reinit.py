"""init, shutdown, init."""

import gc
import os
import random
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import hvdlib
from hvdlib import _native
from jobs.inside_rank import await_death, caught, fetch, post, until
from jobs.job import EACH_BACKEND, EACH_LAUNCHER, MPI_LAUNCHERS, assert_lost


@pytest.mark.ranks(1)
@pytest.mark.parametrize("mpi4py", ["before", "between", "after", "never"])
@pytest.mark.parametrize("via", EACH_LAUNCHER)
def test_three_lives_leave_mpi4py_usable(launch, via, mpi4py):
    def program(rank):
        seen = []

        def use_mpi(*moments):
            if mpi4py in moments:
                from mpi4py import MPI

                seen.append(MPI.COMM_WORLD.allreduce(1))

        use_mpi("before")
        totals = []
        for _ in range(3):
            hvdlib.init()
            use_mpi("before", "between")
            totals.append(hvdlib.allreduce(np.array([rank + 1]), op=hvdlib.Sum).item())
            hvdlib.shutdown()
        use_mpi("before", "between", "after")
        return totals, set(seen), "mpi4py" in sys.modules

    job = launch(program, 2, via)
    mpi_sizes = set() if mpi4py == "never" else {1 if via == "hvdrun" else 2}
    imported = via != "hvdrun" or mpi4py != "never"
    assert job.succeed() == [([3, 3, 3], mpi_sizes, imported)] * 2
    assert job.output == ""


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    "via", ["hvdrun", *(pytest.param(via, marks=pytest.mark.extended) for via in MPI_LAUNCHERS)]
)
def test_200_cycles_number_sets_alike_and_leak_nothing(launch, via):
    def program(rank):
        delays = random.Random(rank)

        def dawdle():
            time.sleep(delays.choice([0, 0, 0.0002, 0.002]))

        def holdings():
            gc.collect()
            # A joined thread stays listed for a moment.
            names = Path("/proc/self/task").glob
            until(
                lambda: "hvdlib" not in str([caught(p.read_text) for p in names("*/comm")]),
                "threads",
            )
            maps = Path("/proc/self/maps").read_text()
            return {
                "descriptors": len(os.listdir("/proc/self/fd")),
                "threads": len(os.listdir("/proc/self/task")),
                "segments": maps.count("memfd:hvdlib"),
                "mappings": maps.count("\n"),
                "pages": int(Path("/proc/self/statm").read_text().split()[0]),
            }

        outcomes = set()
        for cycle in range(200):
            static = hvdlib.ProcessSet([0, 1])
            dawdle()
            hvdlib.init(process_sets=[static])
            dawdle()
            dynamic = hvdlib.add_process_set([1, 2])
            total = hvdlib.allreduce(np.full(5000, rank), op=hvdlib.Sum)
            outcomes.add((static.process_set_id, dynamic.process_set_id, int(total[-1])))
            dawdle()
            hvdlib.shutdown()
            if cycle == 19:
                early = holdings()
        return outcomes, early, holdings()

    for outcomes, early, late in launch(program, 3, via).succeed(patience=150):
        assert outcomes == {(1, 2, 3)}
        assert late["segments"] == 0
        assert (late["descriptors"], late["threads"]) == (early["descriptors"], early["threads"])
        # Allocators keep a few more arenas. A leak would grow with each of the 180 cycles.
        assert late["mappings"] - early["mappings"] < 30
        assert (late["pages"] - early["pages"]) * os.sysconf("SC_PAGESIZE") < 150 << 20


@pytest.mark.ranks(2)
def test_a_handle_from_an_earlier_init_raises(start):
    hvd = start()
    old = hvd.allreduce_async(np.ones(2))
    hvd.barrier()
    hvd.shutdown()
    start()
    new = hvd.allreduce_async(np.full(2, 7.0))
    for use in (hvd.poll, hvd.synchronize):
        with pytest.raises(ValueError, match="earlier init"):
            use(old)
    assert hvd.synchronize(new).tolist() == [7, 7]


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("error:a handle was never synchronized")
def test_handles_end_with_their_job_even_if_a_warning_is_an_error(start):
    hvd, array = start(), np.ones(2)
    old, memory = hvd.allreduce_async(array), weakref.ref(array)
    hvd.allreduce_async(np.ones(1 + hvd.rank()))
    del array
    hvd.barrier()
    with pytest.raises(UserWarning, match="shape"):
        hvd.shutdown()
    assert memory() is None
    with pytest.raises(ValueError, match="earlier init"):
        start().synchronize(old)


@pytest.mark.ranks(3)
def test_a_set_from_an_earlier_init_raises_until_registered_again(start, world):
    hvd = start()
    old = hvd.add_process_set([0, 1])
    old_id = old.process_set_id
    hvd.shutdown()
    start()
    other = hvd.add_process_set([1, 2])
    assert (other.process_set_id, old.process_set_id) == (old_id, None)
    for use in (old.size, old.rank, old.included, lambda: hvd.barrier(process_set=old)):
        with pytest.raises(ValueError, match="earlier init"):
            use()
    hvd.add_process_set(old)
    hvd.shutdown()
    hvd.init(process_sets=[old])
    if world.rank < 2:
        assert hvd.allreduce(np.array([world.rank + 1]), op=hvd.Sum, process_set=old) == 3
    assert hvd.global_process_set.size() == 3


@pytest.mark.ranks(2)
def test_repeating_init_or_shutdown_does_nothing(hvd):
    handle = hvd.allreduce_async(np.ones(1), op=hvd.Sum)
    hvd.init()
    assert hvd.synchronize(handle) == 2
    hvd.shutdown()
    hvd.shutdown()
    assert not hvd.is_initialized()


@pytest.mark.ranks(3)
def test_unfinished_operations_never_reach_the_next_init(start, world):
    for cycle in range(12):
        hvd = start()
        total = hvd.allreduce(np.full(1 << 17, cycle), name="x", op=hvd.Sum)
        assert (total == 3 * cycle).all()
        if world.rank != cycle % 4:
            hvd.allreduce_async(np.full(1 << 17, -100), name="x", op=hvd.Sum)
        hvd.shutdown()


@pytest.mark.ranks(2)
def test_an_init_that_raises_can_be_repeated(start, backend, monkeypatch):
    monkeypatch.setenv("HVDLIB_BACKEND", backend)
    with pytest.raises(ValueError, match="distinct ranks"):
        hvdlib.init(process_sets=[hvdlib.ProcessSet([0]), hvdlib.ProcessSet([0, 5])])
    assert not hvdlib.is_initialized()
    first = hvdlib.ProcessSet([0])
    hvdlib.init(process_sets=[first])
    assert first.process_set_id == 1


@pytest.mark.ranks(1)
@pytest.mark.parametrize("leaver", [0, 2])
@pytest.mark.parametrize("via", EACH_BACKEND)
def test_init_names_a_peer_that_has_exited_since_the_last(launch, via, leaver):
    def program(rank):
        hvdlib.init()
        hvdlib.shutdown()
        return None if rank == leaver else caught(hvdlib.init)

    results = launch(program, 3, via).succeed()
    for rank in {0, 1, 2} - {leaver}:
        assert isinstance(results[rank], hvdlib.PeerLostError)
        assert leaver in results[rank].ranks


@pytest.mark.ranks(1)
def test_init_names_a_peer_that_was_killed_in_the_last(launch):
    def program(rank):
        hvdlib.init()
        hvdlib.barrier()
        if rank == 1:
            os._exit(9)
        await_death(1)
        hvdlib.shutdown()
        return caught(hvdlib.init)

    assert_lost(launch(program, 2, "plain").wait().results[0], 1, "init")


@pytest.mark.ranks(1)
@pytest.mark.parametrize("earlier_lives", [0, 1])
@pytest.mark.parametrize("via", ["plain", MPI_LAUNCHERS[1]])
def test_init_can_be_repeated_after_it_gave_up_on_a_late_peer(launch, via, earlier_lives):
    def program(rank):
        if via != "plain":
            from mpi4py import MPI  # noqa: F401 (MPI_Init itself waits for every rank)
        for _ in range(earlier_lives):
            hvdlib.init()
            hvdlib.shutdown()
        if rank == 0:
            os.environ["HVDLIB_START_TIMEOUT"] = "0.05"
            post("gave up", caught(hvdlib.init))
            del os.environ["HVDLIB_START_TIMEOUT"]
        fetch("gave up")
        hvdlib.init()
        return hvdlib.allreduce(np.ones(1), op=hvdlib.Sum).item()

    job = launch(program, 2, via)
    assert job.succeed() == [2, 2]
    error = job.posted("gave up")
    assert isinstance(error, hvdlib.PeerLostError)
    assert "within 0.05 s (HVDLIB_START_TIMEOUT)" in str(error)
    # Until it has a communicator of its own, hvdlib cannot ask MPI who is missing.
    assert error.ranks == ([1] if via == "plain" or earlier_lives else [])


@pytest.mark.ranks(1)
def test_a_call_at_any_line_of_shutdown_works_or_says_that_the_job_is_over(launch):
    """A trace function runs where a signal handler or another thread could."""

    def program(_):
        errors = set()

        def trace(frame, event, argument):
            try:
                hvdlib.global_process_set.size()
                hvdlib.allreduce(np.ones(1))
            except Exception as error:
                errors.add(type(error).__name__)
            return trace

        hvdlib.init()
        sys.settrace(trace)
        hvdlib.shutdown()
        sys.settrace(None)
        return errors

    assert launch(program, 1, "alone").succeed() == [{"HorovodInternalError"}]


@pytest.mark.ranks(1)
def test_a_shutdown_within_a_submission_leaks_nothing(launch):
    def program(_):
        hvdlib.init()
        array = np.ones(4)
        reference = weakref.ref(array)
        _native.set_observer(lambda event: event == "submit" and hvdlib.shutdown())
        handle = hvdlib.allreduce_async_(array)
        del array
        with pytest.raises(hvdlib.HorovodInternalError, match="shut down"):
            hvdlib.synchronize(handle)
        return hvdlib.is_initialized(), reference() is None

    assert launch(program, 1, "alone").succeed() == [(False, True)]
