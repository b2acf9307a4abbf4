"""The simulation catches what it claims to, so that the other tests can fail."""

import ctypes
import signal

import numpy as np
import pytest

from gpu import toolchain
from gpu.rank import counter, driver, held, held_by_handle, nccl, start
from jobs.inside_rank import until

pytestmark = pytest.mark.ranks(1)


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


def raw_nccl(calls):
    """Each rank runs `calls(rank)`: pairs of a communicator's number and an element count."""

    def program(rank):
        cupy, library, pointer = start(), nccl(), ctypes.c_void_p
        unique_id = type(
            "UniqueId", (ctypes.Structure,), {"_fields_": [("id", ctypes.c_char * 128)]}
        )
        tensor, comms = cupy.asarray(np.ones(4, "float32")), [pointer(), pointer()]

        def finish(comm):
            state = ctypes.c_int(7)
            while state.value == 7:
                library.ncclCommGetAsyncError(comm, ctypes.byref(state))

        with cupy.cuda.Device():
            for number, comm in enumerate(comms):
                config = np.array([20, 0, 0xCAFEBEEF, 21800, 0], "uint32")
                name = unique_id(b"comm%d" % number)
                library.ncclCommInitRankConfig(ctypes.byref(comm), 2, name, rank, config.ctypes)
                finish(comm)
            for number, count in calls(rank):
                data = pointer(tensor.data.ptr)
                library.ncclAllReduce(data, data, ctypes.c_size_t(count), 7, 0, comms[number], None)
                finish(comms[number])
        return tensor.get().tolist()

    return program


@pytest.mark.parametrize(
    ("calls", "complaint"),
    [
        (lambda rank: [(0, 4), (1, 2)], None),
        (lambda rank: [(0, 3 + rank)], "calls differ"),
        (lambda rank: [(rank, 4), (1 - rank, 4)], "different orders"),
    ],
    ids=["correct", "counts", "orders"],
)
def test_nccl_calls_must_agree(simulated, calls, complaint):
    job = simulated(raw_nccl(calls), 2)
    if complaint is None:
        assert job.succeed() == [[4, 4, 2, 2]] * 2
    else:
        until(lambda: any(process.poll() for process in job.processes), "a rank to end")
        assert complaint in job.output
