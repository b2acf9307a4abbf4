"""The simulation catches what it claims to, so that the other tests can fail."""

import ctypes
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from gpu import toolchain
from gpu.rank import counter, driver, fetched, held, held_by_handle, nccl, start
from jobs.inside_rank import await_death, fetch, post, until

pytestmark = pytest.mark.ranks(1)

IN_PROGRESS, FLOAT32, SUM = 7, 7, 0
GARBAGE = np.frombuffer(b"\x5a" * 16, "float32").tolist()


def test_the_host_cannot_read_device_memory(simulated):
    job = simulated(lambda _: ctypes.string_at(start().asarray([1]).data.ptr, 8), 1).wait()
    assert job.statuses == [-signal.SIGSEGV]


def test_streams_do_not_wait_for_each_other(simulated):
    def program(rank):
        cupy = start()
        tensor = cupy.asarray(np.zeros(1))
        assert tensor.get() == 0
        stream = cupy.cuda.Stream(non_blocking=True)
        with held(stream):
            with stream:
                tensor.set(np.ones(1))
            assert tensor.get() == 0
        stream.synchronize()
        assert tensor.get() == 1

    simulated(program, 1).succeed()


@pytest.fixture
def with_torch(simulated):
    device = toolchain.simulated_torch_device()
    return lambda program, size=1, **more: simulated(
        program, size, SIMULATED_TORCH_DEVICE=device, **more
    )


def host_waits(function):
    before = counter("host waits")
    function()
    return counter("host waits") - before


def test_a_stream_waits_for_an_events_latest_record(with_torch):
    def program(_):
        import torch

        ones, middle, last = torch.ones(2).cuda(), torch.zeros(2).cuda(), torch.zeros(2).cuda()
        torch.cuda.synchronize()
        first, second, event = torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.Event()
        future = torch.futures.Future(devices=["cuda:0"])
        with held_by_handle(first.cuda_stream):
            with first:
                future.set_result(middle.copy_(ones))
            event.record(first)
            event.wait(second)
            assert not event.query()
            event.record()
            event.synchronize()
            del event
            with second:
                pinned = last.copy_(middle).to("cpu", non_blocking=True)
            future.then(lambda done: done.value()).wait()
            assert pinned.is_pinned()
            assert not second.query()
            assert not torch.cuda.current_stream().query()
        second.synchronize()
        assert pinned.tolist() == [1, 1]

    with_torch(program).succeed(120)


def test_no_stream_may_wait_for_an_event_that_was_never_recorded(simulated):
    def program(_):
        event = ctypes.c_void_p()
        with start().cuda.Device():
            driver().cuEventCreate(ctypes.byref(event), 0)
            driver().cuStreamWaitEvent(None, event, 0)

    assert "never recorded" in simulated(program, 1).wait().output


def test_host_waits_are_those_of_a_real_gpu(with_torch):
    def program(_):
        import torch

        tensor, pinned = torch.ones(3, device="cuda"), torch.empty(3, pin_memory=True)
        for waits in [
            tensor.cpu,
            tensor.tolist,
            tensor.nonzero,
            tensor[0].item,
            torch.cuda.synchronize,
            torch.cuda.current_stream().synchronize,
            lambda: bool(tensor[0]),
            lambda: tensor[tensor > 0],
            lambda: pinned.copy_(tensor),
            lambda: torch.tensor([1.0], device="cuda"),
        ]:
            assert host_waits(waits) > 0, waits
        for goes_on in [
            lambda: (tensor * 2 + tensor).sum().half(),
            lambda: torch.cat([tensor, torch.zeros(2, device="cuda")]),
            lambda: pinned.copy_(tensor, non_blocking=True),
            lambda: torch.ones(3).to("cuda", non_blocking=True),
        ]:
            assert host_waits(goes_on) == 0, goes_on

    with_torch(program).succeed(120)


class Comm:
    """A communicator of the simulated NCCL, with a tensor of four elements that is rank + 1."""

    def __init__(self, name, rank=0, size=1):
        self.cupy, self.handle = start(), ctypes.c_void_p()
        self.device = self.cupy.cuda.Device()
        self.tensor = self.cupy.asarray(np.full(4, rank + 1, "float32"))
        self.synchronize()
        unique = name.encode().ljust(128, b"\0")
        self.call("simNcclInitRank", ctypes.byref(self.handle), size, unique, rank)
        self.finish()

    def call(self, function, *arguments):
        with self.device:
            getattr(nccl(), function)(*arguments)

    def poll(self):
        self.call("ncclCommGetAsyncError", self.handle, ctypes.byref(state := ctypes.c_int()))
        return state.value

    def finish(self):
        until(lambda: self.poll() != IN_PROGRESS, "NCCL")
        self.call("ncclCommCount", self.handle, ctypes.byref(ctypes.c_int()))

    def begin(self, function="ncclAllReduce", count=4, op_or_root=SUM, stream=0, shift=0):
        data, pointer = self.tensor.data.ptr, ctypes.c_void_p
        buffers = pointer(data), pointer(data + shift), ctypes.c_size_t(count)
        self.call(function, *buffers, FLOAT32, op_or_root, self.handle, pointer(stream))

    def launch(self, *arguments, **options):
        self.begin(*arguments, **options)
        self.finish()

    def abort(self):
        self.call("ncclCommAbort", self.handle)

    def synchronize(self):
        with self.device:
            self.cupy.cuda.get_current_stream().synchronize()

    def result(self):
        return self.tensor.get().tolist()


def in_thread(function):
    return ThreadPoolExecutor().submit(function)


@pytest.mark.parametrize(
    ("calls", "complaint"),
    [
        (lambda rank: [(0, 4), (1, 2), (0, 2)] * 3, None),
        (lambda rank: [(0, 3 + rank)], "calls differ"),
        (lambda rank: [(0, 4), (rank, 4), (1 - rank, 4)], "different orders"),
    ],
    ids=["correct", "counts", "orders"],
)
def test_nccl_calls_must_agree(simulated, calls, complaint):
    def program(rank):
        comms = [Comm(name, rank, 2) for name in "ab"]
        if rank == 1:
            fetch("launched 0")
        for number, count in calls(rank):
            comms[number].launch(count=count)
        post(f"launched {rank}")
        return [comm.result() for comm in comms]

    job = simulated(program, 2)
    if complaint is None:
        assert job.succeed() == [
            [[96, 96, 12, 12], [12, 12, rank + 1, rank + 1]] for rank in (0, 1)
        ]
    else:
        until(lambda: any(process.poll() for process in job.processes), "a rank to end")
        assert complaint in job.output


def test_launches_that_will_be_aborted_need_no_match(simulated):
    def program(rank):
        doomed, other = Comm("doomed", rank, 2), Comm("other", rank, 2)
        for _ in range(3 * rank):
            doomed.launch()
        other.launch()
        post(f"launched {rank}")
        fetch(f"launched {1 - rank}")
        doomed.abort()
        other.launch()
        return other.result(), counter("kernels aborted")

    assert simulated(program, 2).succeed() == [([6] * 4, 0), ([6] * 4, 3)]


def test_an_abort_waits_for_the_living_members_and_the_device(simulated):
    def program(rank):
        comm = Comm("a", rank, 3)
        if rank != 0:
            fetch(f"turn of {rank}")
            return comm.abort() if rank == 1 else None
        comm.launch()
        abort = in_thread(comm.abort)
        until(lambda: counter("kernels aborted"), "the kernel's end")
        post("turn of 2")
        await_death(2)
        with pytest.raises(TimeoutError):
            abort.result(0.05)
        with comm.cupy.cuda.Stream(non_blocking=True) as stream, held(stream):
            comm.tensor.set(np.zeros(4, "float32"))
            post("turn of 1")
            await_death(1)
            assert not abort.done()
        return abort.result()

    simulated(program, 3).succeed()


def test_aborted_kernels_write_garbage_and_send_it(simulated):
    def program(rank):
        comm = Comm("a", rank, 2)
        nccl().simNcclHold(rank)
        comm.launch()
        comm.launch()
        if rank == 0:
            comm.synchronize()
        comm.abort()
        return comm.result(), counter("kernels started"), counter("kernels aborted")

    assert simulated(program, 2).succeed() == [(GARBAGE, 2, 0), (GARBAGE, 2, 2)]


@pytest.mark.parametrize("root", ["stays", "aborts", "ends"])
def test_a_root_ends_early_and_may_lose_what_it_sent(simulated, root):
    def program(rank):
        comm = Comm("a", rank, 2)
        if rank == 0:
            fetch("connected")
            comm.launch("ncclBroadcast")
            comm.synchronize()
            if root == "aborts":
                abort = in_thread(comm.abort)
                until(lambda: any(Path(os.environ["SIMULATED_NCCL_FOLDER"]).glob("a.ab*")), "abort")
            post("sent")
            return abort.result() if root == "aborts" else root == "stays" and fetch("received")
        post("connected")
        await_death(0) if root == "ends" else fetch("sent")
        comm.launch("ncclBroadcast")
        arrival = in_thread(comm.synchronize)
        if root != "stays":
            with pytest.raises(TimeoutError):
                arrival.result(0.1)
            comm.abort()
        arrival.result()
        post("received")
        return fetched(comm.tensor).tolist()

    assert simulated(program, 2).succeed()[1] == ([1] * 4 if root == "stays" else GARBAGE)


def poll_from_another_thread(first, _):
    first.begin()
    in_thread(first.finish).result()
    assert counter("nccl threads") == 2


def start_another_group(first, second):
    first.begin()
    second.call("ncclGroupStart")


def only_poll_before_another_communicators_call(first, second):
    first.begin()
    until(lambda: first.poll() != IN_PROGRESS, "NCCL")
    second.launch()


def join_another_threads_group(first, _):
    first.call("ncclGroupStart")
    first.begin()
    in_thread(first.begin).result()


def poll_after_the_abort(first, _):
    first.abort()
    first.poll()


def connect_in_the_background(*_):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    Comm("c")


def overlap_buffers(first, _):
    first.begin(count=2, shift=4)


def launch_side_by_side(first, second, ordered=False):
    streams = [first.cupy.cuda.Stream(non_blocking=True).ptr for _ in range(2)]
    nccl().simNcclHold(1)
    first.launch(stream=streams[0])
    if ordered:
        with first.cupy.cuda.Device():
            driver().cuEventCreate(ctypes.byref(event := ctypes.c_void_p()), 0)
            driver().cuEventRecord(event, ctypes.c_void_p(streams[0]))
            driver().cuStreamWaitEvent(ctypes.c_void_p(streams[1]), event, 0)
    second.launch(stream=streams[1])


def launch_behind_an_event(first, second):
    launch_side_by_side(first, second, ordered=True)


@pytest.mark.parametrize(
    ("use", "version", "complaint"),
    [
        (poll_from_another_thread, 22605, "only the thread that made a call"),
        (poll_from_another_thread, 22703, None),
        (start_another_group, 22605, "while another is in progress"),
        (start_another_group, 22703, None),
        (only_poll_before_another_communicators_call, 22605, "must finish one"),
        (only_poll_before_another_communicators_call, 22703, None),
        (join_another_threads_group, 22703, "two threads in one communicator"),
        (poll_after_the_abort, 22703, "after its abort"),
        (connect_in_the_background, 22703, "scheduling policy"),
        (overlap_buffers, 22703, "not in place"),
        (launch_side_by_side, 22703, "at the same time"),
        (launch_behind_an_event, 22605, None),
    ],
)
def test_what_nccl_forbids_ends_the_process(simulated, use, version, complaint):
    job = simulated(lambda _: use(Comm("a"), Comm("b")), 1, SIMULATED_NCCL_VERSION=version).wait()
    assert job.statuses == [0 if complaint is None else 70]
    assert (complaint or "") in job.output
