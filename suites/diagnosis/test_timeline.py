"""The trace, read as Perfetto reads Chrome's JSON format."""

import json
import os
import resource
import signal
import threading
from collections import defaultdict

import numpy as np
import pytest

import hvdlib
from jobs.inside_rank import (
    await_death,
    await_stop,
    await_submission,
    caught,
    fetch,
    next_line,
    post,
    send,
)
from jobs.job import EACH_BACKEND


def events_of(path, *, closed=True):
    text = path.read_text()
    # The format allows a trace to lack its last bracket.
    return json.loads(text if closed else text.rstrip(",\n") + "]")


def spans_of(events):
    """(rank, depth, name, finished) for each span. Viewers order events by time, not by line."""
    spans, stacks = [], defaultdict(list)
    for event in sorted((e for e in events if e["ph"] in "be"), key=lambda e: e["ts"]):
        stack = stacks[event["pid"], event["cat"], event["id2"]["local"]]
        if event["ph"] == "b":
            stack.append([event["pid"], len(stack), event["name"], False])
            spans.append(stack[-1])
        else:
            assert [span[2] for span in stack[-1:]] == [event["name"]], "spans must nest"
            stack.pop()[3] = True
    return list(map(tuple, spans))


def operations_of(events):
    """(rank, name) of what the test submitted."""
    titles = [(e["pid"], e["name"]) for e in events if "site" in e["args"]]
    return sorted(title for title in titles if "hvdlib:" not in title[1])


@pytest.mark.ranks(1, 3)
def test_it_covers_all_ranks_from_start_to_stop(hvd, world):
    path = world.tmp_path / "trace.json"
    hvd.allreduce(np.ones(1), name="before")
    hvd.start_timeline(path, mark_cycles=True)
    site = next_line()
    hvd.allreduce(np.ones((2, 5), "float32"), name="weight")
    hvd.stop_timeline()
    hvd.allreduce(np.ones(1), name="after")

    events = events_of(path)
    titles = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert titles == {rank: f"rank {rank}" for rank in range(world.size)}
    assert [span for span in spans_of(events) if span[0] == world.rank] == [
        (world.rank, 0, "allreduce.weight", True),
        (world.rank, 1, "NEGOTIATE_ALLREDUCE", True),
        (world.rank, 1, "ALLREDUCE", True),
    ]
    details = next(e["args"] for e in events if e["name"] == "allreduce.weight")
    assert "float32[2, 5]" in details["call"]
    assert details["site"].endswith(site)


@pytest.mark.ranks(3)
def test_it_shows_who_arrived_late(hvd, world):
    path = world.tmp_path / "trace.json"
    pair = hvd.add_process_set([0, 2])
    hvd.start_timeline(path)
    cases = [(2, hvd.global_process_set), (0, pair), (1, hvd.global_process_set), (2, pair)]
    for step, (late, members) in enumerate(cases):
        if world.rank == late:
            world.barrier()
        if members.included():
            handle = hvd.allreduce_async(np.ones(1), name=str(step), process_set=members)
        if world.rank != late:
            world.barrier()
        if members.included():
            hvd.synchronize(handle)
    hvd.shutdown()
    world.barrier()

    marks = [e for e in events_of(path) if e["name"] == "ARRIVED_LAST"]
    assert {e["args"]["operation"]: e["pid"] for e in marks} == {
        f"allreduce.{step}": late for step, (late, _) in enumerate(cases)
    }
    assert all(e["args"]["late_by_us"] > 0 for e in marks)


@pytest.mark.ranks(2)
def test_every_kind_any_name_and_failures_are_recorded(hvd, world):
    path = world.tmp_path / "trace.json"
    names = ['a "quoted" \\ name', "line\nbreak\0", "\N{SNOWMAN}\U0001f600", "\udc80", "x" * 60_000]
    hvd.start_timeline(path)
    for handle in [hvd.allreduce_async(np.ones(1), name=name) for name in names]:
        hvd.synchronize(handle)
    for call in (hvd.allgather, hvd.alltoall, hvd.reducescatter):
        call(np.ones(2))
    hvd.broadcast(np.ones(2), 0)
    hvd.barrier()
    hvd.join()
    with pytest.raises(hvd.MismatchError):
        hvd.allreduce(np.ones(world.rank + 1), name="uneven")
    hvd.stop_timeline()
    hvd.barrier()

    events = events_of(path)
    kinds = ["allgather", "alltoall", "reducescatter", "broadcast", "barrier", "join"]
    titles = kinds + [f"allreduce.{name}" for name in [*names, "uneven"]]
    assert operations_of(events) == sorted((rank, title) for rank in (0, 1) for title in titles)
    assert all(finished for _, _, _, finished in spans_of(events))
    assert [e["name"] for e in events if "error" in e["args"]] == ["allreduce.uneven"] * 2


@pytest.mark.ranks(2)
def test_starting_again_ends_the_previous_timeline(hvd, world):
    first, second = world.tmp_path / "first.json", world.tmp_path / "second.json"
    for step, path in enumerate([first, first, second]):
        hvd.start_timeline(path if world.rank == 0 else "only rank 0's path counts")
        hvd.allreduce(np.ones(1), name=str(step))
    hvd.stop_timeline()
    hvd.stop_timeline()
    hvd.barrier()
    assert operations_of(events_of(first)) == [(0, "allreduce.1"), (1, "allreduce.1")]
    assert operations_of(events_of(second)) == [(0, "allreduce.2"), (1, "allreduce.2")]


@pytest.mark.ranks(2)
def test_the_variable_records_from_init_to_shutdown(start, world):
    path = world.tmp_path / "trace.json"
    hvd = start(timeline=path)
    hvd.allreduce(np.ones(1), name="loss")
    hvd.shutdown()
    world.barrier()
    assert operations_of(events_of(path)) == [(0, "allreduce.loss"), (1, "allreduce.loss")]


@pytest.mark.ranks(2)
def test_a_path_that_cannot_be_written_is_refused_on_every_rank(start, world):
    missing = world.tmp_path / "no such folder" / "trace.json"
    with pytest.raises(ValueError, match="no such folder"):
        start(timeline=missing)
    with pytest.raises(ValueError, match="init"):
        hvdlib.start_timeline(world.tmp_path / "trace.json")
    hvd = start(timeline="")
    for path in (missing, world.tmp_path, "nul\0"):
        with pytest.raises(ValueError, match="cannot write the timeline, on rank 0"):
            hvd.start_timeline(path)
    assert hvd.allreduce(np.ones(1), op=hvd.Sum) == 2


@pytest.mark.ranks(1)
@pytest.mark.parametrize("via", EACH_BACKEND)
def test_it_is_readable_after_every_rank_was_killed(launch, via):
    def program(rank):
        hvdlib.init()
        hvdlib.allreduce(np.ones(1), name="done")
        hvdlib.allreduce_async(np.ones(1), name=f"stuck on {rank}")
        hvdlib.barrier()
        if rank == 1:
            send(0, signal.SIGSTOP)
            await_stop(0)
            send(0, signal.SIGKILL)
            signal.raise_signal(signal.SIGKILL)
        signal.pause()

    job = launch(program, 2, via, HOROVOD_TIMELINE="trace.json").wait()
    events = events_of(job.folder / "trace.json", closed=False)
    assert (1, "allreduce.stuck on 1") in operations_of(events)
    spans = spans_of(events)
    assert (0, 0, "allreduce.stuck on 0", False) in spans
    assert {(rank, 0, "allreduce.done", True) for rank in range(2)} <= set(spans)


@pytest.mark.ranks(1)
def test_a_survivor_closes_it_and_records_the_loss(launch):
    def program(rank):
        hvdlib.init()
        hvdlib.allreduce(np.ones(1), name="done")
        if rank == 0:
            signal.raise_signal(signal.SIGKILL)
        await_death(0)
        hvdlib.allreduce(np.ones(1), name="lost")

    job = launch(program, 2, "plain", timeline="trace.json").wait()
    events = events_of(job.folder / "trace.json")
    (failure,) = [e for e in events if "error" in e["args"]]
    assert (failure["name"], failure["args"]["error"][:7]) == ("allreduce.lost", "rank 0 ")
    assert [e["args"]["operation"] for e in events if e["ph"] == "i"] == ["allreduce.done"]


@pytest.mark.ranks(1)
def test_a_file_that_cannot_grow_ends_the_timeline_but_not_the_job(launch):
    def program(_):
        hvdlib.init()
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
        totals = {hvdlib.allreduce(np.ones(1), op=hvdlib.Sum).item() for _ in range(100)}
        hvdlib.shutdown()
        return totals

    job = launch(program, 2, "plain", timeline="trace.json")
    assert job.succeed() == [{2}] * 2
    assert job.output.count("the timeline ends here") == 2
    assert (job.folder / "trace.json").stat().st_size == 20_000


@pytest.mark.ranks(1)
@pytest.mark.parametrize("event", ["death", "ctrl-c"])
def test_a_stalled_file_holds_up_neither_the_job_nor_its_end(launch, tmp_path, event):
    """A pipe that nobody reads stands for the file system."""

    def program(rank):
        hvdlib.init()
        totals = {hvdlib.allreduce(np.ones(1), op=hvdlib.Sum).item() for _ in range(1000)}
        if rank == 0:
            threading.Thread(target=lambda: (await_submission(), post("waiting"))).start()
            return totals, caught(hvdlib.barrier)
        fetch("waiting")
        send(*((1, signal.SIGKILL) if event == "death" else (0, signal.SIGINT)))
        return fetch("result 0")

    os.mkfifo(tmp_path / "pipe")
    with open(tmp_path / "pipe", "r+b", buffering=0):
        job = launch(program, 2, "plain", timeline=tmp_path / "pipe").wait()
    totals, error = job.results[0]
    assert (totals, job.statuses[0]) == ({2}, 0)
    assert type(error) is (hvdlib.PeerLostError if event == "death" else KeyboardInterrupt)
    assert "the timeline is incomplete" in job.output
