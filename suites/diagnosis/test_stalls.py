"""Waits that cannot end raise; waits that may end only warn."""

import fcntl
import os
import re
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import hvdlib
from jobs.inside_rank import (
    await_output,
    await_stop,
    caught,
    fetch,
    next_line,
    post,
    send,
    until,
)
from jobs.job import EACH_BACKEND, assert_lost

LIMIT = 0.3


def rows(text):
    """The table's cells by column title, without the folders of call sites."""
    table = re.search(r"^  who .*(\n  .*)*", str(text), re.MULTILINE)
    assert table, text
    titles, *lines = (re.split(r"  +", line.strip()) for line in table[0].splitlines())
    cells = [dict(zip(titles, line, strict=True)) for line in lines]
    return [row | {"called at": Path(row["called at"]).name} for row in cells]


def stall_in(function, *arguments, **options):
    error = caught(function, *arguments, **options)
    assert isinstance(error, hvdlib.StallError), repr(error)
    return error


@pytest.mark.ranks(3)
def test_operations_that_cannot_match_raise_with_a_table(start, world):
    hvd = start(deadlock_time_seconds=LIMIT)
    began = time.monotonic()
    if world.rank == 1:
        site = next_line()
        error = caught(lambda: hvd.broadcast(np.ones(7, "int32"), 0, name="bias"))
    else:
        site = next_line()
        error = caught(lambda: hvd.allreduce(np.ones((2, 3), "float32"), name="weight"))
    sites = world.gather(site)
    assert isinstance(error, hvd.StallError)
    assert max(world.gather(time.monotonic() - began)) >= LIMIT
    assert error.ranks == [0, 1, 2]
    assert "HVDLIB_DEADLOCK_TIME_SECONDS" in str(error)
    assert [list(row.values()) for row in rows(error)] == [
        ["ranks 0, 2", "'weight'", "allreduce of float32[2, 3], op Average", sites[0], "rank 1"],
        ["rank 1", "'bias'", "broadcast of int32[7], root 0", sites[1], "ranks 0, 2"],
    ]


@pytest.mark.ranks(2)
def test_a_stall_ends_the_job_until_the_next_init(start, world):
    hvd = start(deadlock_time_seconds=LIMIT)
    stall_in(hvd.synchronize, hvd.allreduce_async(np.ones(1), name=str(world.rank)))
    stall_in(hvd.barrier)
    assert hvd.rank() == world.rank
    hvd.shutdown()
    start(deadlock_time_seconds=0)
    assert hvd.allreduce(np.ones(1), name="0", op=hvd.Sum) == 2


@pytest.mark.ranks(2)
def test_named_and_unnamed_blocking_calls_in_opposite_order(start, world):
    hvd = start(deadlock_time_seconds=LIMIT)
    error = stall_in(hvd.allreduce, np.ones(1), name="loss" if world.rank else None)
    assert [row["name"] for row in rows(error)] == ["unnamed #1", "'loss'"]


@pytest.mark.ranks(3)
def test_a_cycle_through_process_sets(start, world):
    hvd = start(deadlock_time_seconds=LIMIT)
    sets = [hvd.add_process_set([rank, (rank + 1) % 3]) for rank in range(3)]
    error = stall_in(hvd.barrier, process_set=sets[world.rank])
    assert [row["missing"] for row in rows(error)] == ["rank 1", "rank 2", "rank 0"]


@pytest.mark.ranks(3)
def test_two_ranks_deadlock_while_a_third_is_busy(start, world):
    hvd = start(deadlock_time_seconds=LIMIT)
    if world.rank != 2:
        error = stall_in(hvd.allreduce, np.ones(1), name=str(world.rank))
        assert error.ranks == [0, 1]
        assert rows(error)[2]["operation"] == "busy outside hvdlib"
    world.barrier()
    stall_in(hvd.barrier)


@pytest.mark.ranks(3)
def test_a_joined_rank_is_not_blamed(start, world):
    hvd = start(deadlock_time_seconds=LIMIT)
    if world.rank == 2:
        error = stall_in(hvd.join)
    else:
        error = stall_in(hvd.allreduce, np.ones(1), name=str(world.rank))
    assert [row["missing"] for row in rows(error)] == ["rank 1", "rank 0", "ranks 0, 1"]


@pytest.mark.ranks(2)
def test_each_ranks_last_operations_are_shown_from_a_bounded_ring(start, world):
    hvd = start(deadlock_time_seconds=2 * LIMIT)
    alone = [hvd.add_process_set([rank]) for rank in range(2)][world.rank]
    for step in range(500):
        site = next_line()
        hvd.allreduce(np.ones(step), name=f"step {step} of {world.rank}", process_set=alone)
    text = str(stall_in(hvd.allreduce, np.ones(1), name=str(world.rank)))
    for rank in range(2):
        steps = [int(step) for step in re.findall(rf"'step (\d+) of {rank}'", text)]
        assert 4 <= len(steps) <= 64
        assert steps == list(range(500 - len(steps), 500))
        assert re.search(rf"'step 499 of {rank}': allreduce of float64\[499\].*{site}", text)


@pytest.mark.ranks(2)
def test_the_table_stays_short_with_many_operations_in_flight(start, world):
    hvd = start(deadlock_time_seconds=LIMIT)
    names = [f"größe\N{SNOWMAN} {world.rank} {index}" for index in range(1000)]
    handles = [hvd.allreduce_async(np.ones(1), name=name) for name in names]
    text = str(stall_in(hvd.synchronize, handles[700]))
    assert names[700] in text
    assert text.count("\n") < 100
    for handle in handles[:700] + handles[701:]:
        stall_in(hvd.synchronize, handle)


@pytest.mark.ranks(2)
def test_a_limit_turns_a_wait_for_a_busy_rank_into_an_error(start, world):
    hvd = start(stall_shutdown_time_seconds=LIMIT)
    world.barrier()
    if world.rank == 0:
        error = stall_in(hvd.allreduce, np.ones(1), name="metric")
        assert error.ranks == [1]
        assert "HVDLIB_STALL_SHUTDOWN_TIME_SECONDS" in str(error)
    world.barrier()
    stall_in(hvd.barrier)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("via", EACH_BACKEND)
def test_the_warning_comes_first_and_shows_the_table(launch, via):
    def program(rank):
        hvdlib.init()
        handle = hvdlib.allreduce_async(np.ones(5), name=f"only on {rank}")
        # Polling counts as waiting, but never as a deadlock: the program may yet do something else.
        until(lambda: hvdlib.poll(handle) or "missing" in Path("output").read_text(), "a warning")
        return caught(hvdlib.synchronize, handle)

    job = launch(program, 2, via, stall_check_time_seconds=LIMIT, deadlock_time_seconds=2 * LIMIT)
    assert [type(error) for error in job.succeed()] == [hvdlib.StallError] * 2
    assert re.match(r"hvdlib warning: rank (\d) has waited .* \('only on \1'\)", job.output)
    assert rows(job.output)[0]["called at"].startswith(Path(__file__).name)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("via", EACH_BACKEND)
def test_a_busy_rank_only_causes_warnings(launch, via):
    """Rank 0 waits for rank 1, which waits for rank 2, which holds the GIL."""

    def program(rank):
        import ctypes

        first, second = hvdlib.ProcessSet([0, 1]), hvdlib.ProcessSet([1, 2])
        hvdlib.init(process_sets=[first, second])
        if rank == 2:
            await_output("rank 0 has waited")
            await_output("rank 1 has waited")
            ctypes.PyDLL(None).usleep(int(3 * deadlock * 1e6))
        if rank != 0:
            hvdlib.barrier(process_set=second)
        if rank != 2:
            hvdlib.barrier(process_set=first)
        return hvdlib.allreduce(np.ones(1), op=hvdlib.Sum).item()

    deadlock = 0.8
    job = launch(program, 3, via, stall_check_time_seconds=0.4, deadlock_time_seconds=deadlock)
    assert job.succeed() == [3] * 3
    assert re.search(r"rank 2 .*busy outside hvdlib", job.output)
    assert job.output.count("rank 0 has waited") <= 3


@pytest.mark.ranks(1)
@pytest.mark.parametrize("via", EACH_BACKEND)
def test_a_stopped_rank_is_reported_as_unresponsive(launch, via):
    def program(rank):
        hvdlib.init()
        if rank == 1:
            signal.raise_signal(signal.SIGSTOP)
            caught(hvdlib.barrier)  # rank 0 did submit this one, so it may complete
            return caught(hvdlib.barrier)
        await_stop(1)
        error = caught(hvdlib.barrier)
        send(1, signal.SIGCONT)
        return error

    job = launch(program, 2, via, stall_check_time_seconds=LIMIT, deadlock_time_seconds=2 * LIMIT)
    error, on_resuming = job.succeed()
    assert (type(error), error.ranks) == (hvdlib.StallError, [1])
    for text in (job.output, error):
        assert (rows(text)[1]["who"], rows(text)[1]["operation"][:12]) == ("rank 1", "unresponsive")
    assert isinstance(on_resuming, hvdlib.StallError)


@pytest.mark.ranks(1)
def test_time_that_a_whole_job_spends_suspended_does_not_count(launch):
    def program(rank):
        if rank == 2:  # the shell, at Ctrl-Z and fg
            fetch("about to wait")
            await_stop(1)
            send(0, signal.SIGSTOP)
            await_stop(0)
            time.sleep(2)
            return send(0, signal.SIGCONT), send(1, signal.SIGCONT)
        hvdlib.init([0, 1])
        hvdlib.barrier()
        handle = hvdlib.allreduce_async(np.ones(1), op=hvdlib.Sum) if rank == 0 else None
        if rank == 0:
            post("about to wait")
            return hvdlib.synchronize(handle).item()
        signal.raise_signal(signal.SIGSTOP)
        return hvdlib.allreduce(np.ones(1), op=hvdlib.Sum).item()

    assert launch(program, 3, "plain", deadlock_time_seconds=1.5).succeed()[:2] == [2, 2]


@pytest.mark.ranks(1)
def test_the_check_can_be_switched_off(launch):
    def program(rank):
        hvdlib.init()
        if rank == 1:
            time.sleep(3 * LIMIT)
        return hvdlib.allreduce(np.ones(1), op=hvdlib.Sum).item()

    limits = {"stall_check_time_seconds": LIMIT, "stall_shutdown_time_seconds": LIMIT}
    job = launch(program, 2, "plain", HOROVOD_STALL_CHECK_DISABLE=1, **limits)
    assert job.succeed() == [2, 2]
    assert job.output == ""


@pytest.mark.ranks(1)
def test_a_warning_that_stderr_does_not_take_does_not_hide_a_death(launch):
    def is_writing(task):
        return "pipe_w" in str(caught((task / "wchan").read_text))

    def program(rank):
        hvdlib.init()
        if rank == 1:
            fetch("blocked")
            signal.raise_signal(signal.SIGKILL)
        _, pipe = os.pipe()
        os.write(pipe, bytes(fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)))
        os.dup2(pipe, 2)
        handle = hvdlib.allreduce_async(np.ones(1))

        def report():
            until(lambda: any(map(is_writing, Path("/proc/self/task").iterdir())), "the warning")
            post("blocked")

        threading.Thread(target=report).start()
        return caught(hvdlib.synchronize, handle)

    job = launch(program, 2, "plain", stall_check_time_seconds=LIMIT).wait()
    assert_lost(job.results[0], 1, "killed")
