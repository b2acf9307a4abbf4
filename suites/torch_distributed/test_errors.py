"""Mismatches, timeouts, deadlocks and lost ranks, as a program on torch.distributed sees them."""

import gc
import inspect
import json
import os
import pickle
import signal
import threading
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel

import hvdlib
from jobs.inside_rank import caught
from torch_distributed.backends import REUSES_GROUP_NAMES, process_group

# These are the backend's own errors, which hvdtest's checker would forestall.
pytestmark = pytest.mark.ranks(2, check=False)
BRIEF = timedelta(seconds=0.3)


@pytest.fixture
def group(world):
    with process_group("hvdlib"):
        yield dist.group.WORLD
        world.barrier()


def line_below(distance=1):
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + distance}"


def assert_usable():
    dist.all_reduce(one := torch.ones(1))
    assert one.item() == dist.get_world_size()


def gather_unevenly(rank):
    dist.all_gather([torch.zeros(2), torch.zeros(3 + rank)], torch.zeros(2 + rank))


def sparse(rank):
    dist.all_reduce(torch.eye(2, 2 + rank).to_sparse())


MISMATCHES = {
    "the shape": lambda rank: dist.all_reduce(torch.ones(2 + rank, 3 - rank)),
    "the dtype": lambda rank: dist.broadcast(torch.tensor([[1, 1.0][rank]]), 0),
    "the op": lambda rank: dist.all_reduce(
        torch.ones(1), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank]
    ),
    "the root": lambda rank: dist.reduce(torch.ones(1), rank),
    "the kind": lambda rank: dist.barrier() if rank else dist.all_reduce(torch.ones(1)),
    "rank 1 sends 3 elements to rank 1, which expects 4": gather_unevenly,
    "rank 0 sends 2 elements to rank 1, which expects 1": lambda rank: dist.all_to_all_single(
        torch.ones(2), torch.ones(2 + (rank == 0)), None, [1, 2 - rank]
    ),
    "shape of the message": lambda rank: [dist.send, dist.recv][rank](
        torch.ones(2 + rank), 1 - rank
    ),
    "on the shape\n": sparse,
}


@pytest.mark.parametrize("words", MISMATCHES)
def test_a_mismatch_names_the_programs_line_on_every_rank(world, group, words):
    with pytest.raises(dist.DistBackendError, match=words) as raised:
        MISMATCHES[words](world.rank)
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), hvdlib.MismatchError)
    assert all(f"at {__file__}:" in line for line in str(raised.value).splitlines())
    assert_usable()


def test_a_skipped_call_of_the_same_shape(world, group):
    def step():
        if world.rank == 0:
            dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(1))

    with pytest.raises(hvdlib.MismatchError, match="rank 1 skipped the call"):
        step()


def test_work_and_its_futures_hold_the_error(world, group):
    work = dist.all_reduce(torch.ones(2 + world.rank), async_op=True)
    chained = work.get_future().then(lambda future: future.value())
    with pytest.raises(RuntimeError, match="disagree on the shape"):
        chained.wait()
    for wait in (work.wait, work.get_future().wait, work.result):
        with pytest.raises(hvdlib.MismatchError):
            wait()
    assert work.is_completed()
    assert not work.is_success()
    assert isinstance(work.exception(), hvdlib.MismatchError)


def test_backward_raises_the_diagnosis_of_ddps_allreduce(world, group):
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    call = [model(torch.ones(2)).sum().backward, dist.barrier][world.rank]
    line = line_below(2)
    with pytest.raises(RuntimeError, match="kind of collective") as raised:
        call()
    assert f"rank 0: allreduce of float32[3], op Sum, at {line}" in str(raised.value)


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("must hold 4 elements", lambda: dist.all_gather_single(torch.ones(3), torch.ones(2))),
        ("each of the group's 2 ranks", lambda: dist.all_gather([torch.ones(1)], torch.ones(1))),
        ("evenly", lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3))),
        ("need integers", lambda: dist.all_reduce(torch.ones(1), dist.ReduceOp.BOR)),
        ("invalid root rank 2", lambda: dist.group.WORLD.broadcast(torch.ones(1), 2)),
        ("invalid rank 5", lambda: dist.group.WORLD.send([torch.ones(1)], 5, 0)),
        ("overlaps itself", lambda: dist.all_reduce(torch.ones(1).expand(3))),
        ("not supported", lambda: dist.all_reduce(torch.ones(1).to(torch.float8_e5m2))),
        ("dense tensor", lambda: dist.broadcast(torch.eye(2).to_sparse(), 0)),
    ],
)
def test_a_bad_argument_is_refused_and_the_group_goes_on(group, words, call):
    with pytest.raises(RuntimeError, match=words) as raised:
        call()
    assert isinstance(raised.value, ValueError)
    assert_usable()


def poll(work):
    while not work.is_completed():
        pass
    work.wait()


@pytest.mark.parametrize(
    "wait",
    [
        lambda group: dist.all_reduce(torch.ones(1), group=group),
        lambda group: dist.send(torch.ones(1), 1, group),
        lambda group: dist.recv(torch.ones(1), group=group),
        lambda group: poll(dist.barrier(group, async_op=True)),
        lambda group: dist.barrier(group, True).get_future().then(lambda f: f.value()).wait(),
    ],
    ids=["allreduce", "send", "recv", "poll", "future"],
)
def test_a_timeout_names_who_is_missing_and_ends_only_its_group(world, group, wait):
    brief = dist.new_group()
    if world.rank == 0:
        brief.set_timeout(BRIEF)
        with pytest.raises(RuntimeError, match=r"(?s)Timed out: rank 0 has.* for rank 1\n.*busy"):
            wait(brief)
    world.barrier()
    # Until rank 1 has heard of it, a collective could still pair with the one that timed out.
    with pytest.raises(dist.DistBackendError, match=r"(?i)timed out"):
        dist.recv(torch.ones(1), 1 - world.rank, brief, tag=9)
    with pytest.raises(dist.DistBackendError, match=r"(?i)timed out"):
        dist.barrier(brief)
    assert_usable()


def test_a_wait_that_times_out_can_be_repeated(world, group):
    if world.rank == 0:
        work = dist.all_reduce(one := torch.ones(1), async_op=True)
        with pytest.raises(hvdlib.StallError, match="Timed out") as raised:
            work.wait(BRIEF)
        assert raised.value.ranks == [1]
    world.barrier()
    if world.rank == 1:
        work = dist.all_reduce(one := torch.ones(1), async_op=True)
    work.wait()
    assert one.item() == 2


def test_the_timeout_of_new_group(world, group):
    if world.rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"rank 1 did not join .* 0.3 s"):
            dist.new_group(timeout=BRIEF)
    world.barrier()


@pytest.mark.ranks(3, check=False)
def test_a_deadlock_across_groups_and_messages(world, monkeypatch):
    monkeypatch.setenv("HVDLIB_DEADLOCK_TIME_SECONDS", "0.5")
    with process_group("hvdlib"):
        first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
        model = (
            DistributedDataParallel(torch.nn.Linear(2, 1), process_group=first)
            if world.rank < 2
            else None
        )
        waits = [
            lambda: model(torch.ones(2)).sum().backward(),
            lambda: dist.barrier(second),
            lambda: dist.recv(torch.ones(1), 0),
        ]
        with pytest.raises(RuntimeError, match="the wait cannot end") as raised:
            waits[world.rank]()
    for call in ("allreduce of float32[3]", "barrier", "recv of float32[1] from rank 0"):
        assert call in str(raised.value)


def test_buckets_that_the_ranks_start_in_different_orders_are_no_deadlock(world, group):
    models = [
        DistributedDataParallel(torch.nn.Linear(1, 1), process_group=dist.new_group()) for _ in "ab"
    ]
    inputs = torch.tensor([2.0 * world.rank])
    sum(model(inputs).sum() for model in models[:: 1 - 2 * world.rank]).backward()
    assert [model.module.weight.grad.item() for model in models] == [1, 1]


def test_a_destroyed_group_finishes_what_all_had_started(world, group):
    other = dist.new_group()
    works = [dist.all_reduce(big := torch.ones(2_000_000), group=other, async_op=True)]
    works.append(
        [dist.isend, dist.irecv][world.rank](sent := big + world.rank, 1 - world.rank, other)
    )
    world.barrier()
    if world.rank == 0:
        dist.destroy_process_group(other)
    else:
        with pytest.raises(hvdlib.PeerLostError, match="rank 0 destroyed the process group"):
            dist.barrier(other)
    for work in works:
        work.wait()
    assert big.eq(2).all()
    assert world.gather(sent.sum().item()) == [sent.sum().item()] * 2
    assert_usable()


@pytest.mark.ranks(3, check=False)
def test_errors_use_the_worlds_numbers_beside_gloo(world):
    with process_group("gloo"):
        pair = dist.new_group([1, 2], backend="hvdlib")
        if world.rank != 0:
            with pytest.raises(hvdlib.MismatchError, match=r"rank 1: .*\n.*rank 2: ") as raised:
                dist.all_reduce(torch.ones(1 + world.rank), group=pair)
            assert raised.value.ranks == [1, 2]
        world.barrier()


@pytest.mark.ranks(1)
def test_a_rank_that_is_killed_or_raises(launch):
    def program(rank):
        store = dist.FileStore(str(launch.folder / "store"), 3)
        dist.init_process_group("hvdlib", store=store, rank=rank, world_size=3)
        groups = dist.new_group([0, 1]), dist.new_group([0, 2])
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 2:
            raise KeyError("no such sample")
        errors = []
        for group in groups:
            try:
                dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().wait()
            except dist.DistBackendError as error:
                errors.append((error.ranks, str(error)))
        return errors

    killed, raised = launch(program, 3, "plain").wait().results[0]
    assert killed[0] == [1]
    assert "rank 1 ended without shutting down" in killed[1]
    assert raised[0] == [2]
    assert "rank 2 raised KeyError: 'no such sample'" in raised[1]


@pytest.mark.parametrize("beside_a_job", [False, True])
def test_the_timeline_has_the_calls(world, monkeypatch, beside_a_job):
    path = world.tmp_path / "timeline.json"
    if beside_a_job:
        hvdlib.init()
        hvdlib.start_timeline(path)
    else:
        monkeypatch.setenv("HVDLIB_TIMELINE", str(path))
    with process_group("hvdlib"):
        line = line_below()
        dist.all_reduce(torch.ones(3), group=dist.new_group())
        [dist.send, dist.recv][world.rank](torch.ones(1), 1 - world.rank)
    hvdlib.shutdown()
    world.barrier()
    calls = [e for e in json.loads(path.read_text()) if "site" in e["args"]]
    own = [e["args"]["call"] for e in calls if e["pid"] == world.rank]
    assert own[-2:] == [
        "allreduce of float32[3], op Sum",
        ["send of float32[1] to rank 1", "recv of float32[1] from rank 0"][world.rank],
    ]
    assert [e["args"]["site"] for e in calls if e["name"] == "allreduce"] == [line] * 2
    assert len({(e["pid"], e["id2"]["local"]) for e in calls}) == len(calls)


def coalesced(tensor):
    with dist._coalescing_manager():
        dist.all_reduce(tensor)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("call", [lambda tensor: dist.all_reduce_coalesced([tensor]), coalesced])
def test_the_line_is_the_programs_through_torchs_decorators(world, group, call):
    with pytest.raises(hvdlib.MismatchError) as raised:
        call(torch.ones(2 + world.rank))
    assert all(f"at {__file__}:" in line for line in str(raised.value).splitlines())


def test_what_the_backend_cannot_do_is_refused(group):
    def reduced(tensor):
        dist.all_reduce(tensor := tensor + 1)
        return tensor

    for mode in ("real", "fake"):
        with pytest.raises(RuntimeError, match="make_fx cannot record"):
            make_fx(reduced, tracing_mode=mode)(torch.ones(2))
    with pytest.raises(RuntimeError, match=r"use dist\.new_group"):
        group.split_group([0, 1])
    with pytest.raises(RuntimeError, match="without a device"):
        group._start_coalescing(torch.device("cpu"))
    assert_usable()


def test_a_failed_future_frees_its_tensor(world, group):
    def fail():
        tensor = torch.ones(2 + world.rank)
        with pytest.raises(hvdlib.MismatchError):
            dist.all_reduce(tensor, async_op=True).get_future().wait()
        return weakref.ref(tensor)

    references = [fail() for _ in range(3)]
    gc.collect()
    assert references[0]() is None


def test_destroying_waits_for_a_late_member(world, group):
    other = dist.new_group()
    if world.rank == 1:
        with pytest.raises(hvdlib.StallError):
            dist.irecv(torch.ones(1), 0, other).wait(BRIEF)
    work = dist.all_reduce(one := torch.ones(1), group=other, async_op=True)
    dist.destroy_process_group(other)
    work.wait()
    assert one.item() == 2


@pytest.mark.ranks(3, check=False)
@pytest.mark.skipif(not REUSES_GROUP_NAMES, reason="this torch gives each attempt another name")
def test_a_group_is_made_at_a_members_second_attempt(world, group):
    def make(timeout):
        return dist.new_group([0, 1, 2], timeout, use_local_synchronization=True)

    if world.rank == 1:
        with pytest.raises(hvdlib.PeerLostError):
            make(BRIEF)
        dist.send(torch.ones(1), 2)
    elif world.rank == 2:
        dist.recv(torch.ones(1), 1)
    dist.all_reduce(one := torch.ones(1), group=make(timedelta(seconds=60)))
    assert one.item() == 3


def test_the_timeline_keeps_groups_that_follow_each_other(world, monkeypatch):
    monkeypatch.setenv("HVDLIB_TIMELINE", str(path := world.tmp_path / "timeline.json"))
    with process_group("gloo"):
        for length in (111, 222):
            other = dist.new_group(backend="hvdlib")
            dist.all_reduce(torch.ones(length), group=other)
            dist.destroy_process_group(other)
            world.barrier()
    with process_group("hvdlib"):
        pass
    world.barrier()
    calls = [event["args"].get("call") for event in json.loads(path.read_text())]
    assert [calls.count(f"allreduce of float32[{n}], op Sum") for n in (111, 222)] == [2, 2]


@pytest.mark.ranks(1)
@pytest.mark.parametrize("through_future", [False, True])
def test_other_traffic_does_not_extend_the_timeout_of_a_stopped_transfer(launch, through_future):
    def program(rank):
        store = dist.FileStore(str(launch.folder / "store"), 3)
        dist.init_process_group("hvdlib", store=store, rank=rank, world_size=3)
        stopping, busy = dist.new_group([0, 1]), dist.new_group([0, 2])
        dist.broadcast(pid := torch.tensor(os.getpid()), 1)
        large, ended = torch.ones(1_000_000), torch.zeros(1)

        def keep_busy():
            seen = torch.zeros(1)
            while not seen:
                dist.broadcast(seen.copy_(ended), 0, busy)

        if rank == 1:
            dist.isend(large, 0, stopping).is_completed()
            os.kill(os.getpid(), signal.SIGSTOP)
            return None
        if rank == 2:
            return keep_busy()
        while ") T " not in Path(f"/proc/{pid.item()}/stat").read_text():
            pass
        (thread := threading.Thread(target=keep_busy)).start()
        stopping.set_timeout(BRIEF)
        work = dist.irecv(large, 1, stopping)
        awaited = work.get_future().then(lambda f: f.value()) if through_future else work
        error = caught(awaited.wait)
        ended.add_(1)
        thread.join()
        os.kill(pid.item(), signal.SIGCONT)
        return str(error)

    assert "Timed out: rank 0 has waited" in launch(program, 3, "plain").wait().results[0]
