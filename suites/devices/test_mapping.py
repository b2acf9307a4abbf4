"""Which GPU each rank of a job gets, on simulated layouts, pinned through a model of CuPy."""

import contextlib
import os
import socket
import sys
from pathlib import Path

import pytest

import hvdlib
from devices import runtime
from hvdtest import Gpu, SimulatedGpus

pytestmark = [pytest.mark.ranks(4), pytest.mark.filterwarnings("error::RuntimeWarning")]
uuid = SimulatedGpus.uuid

# CUDA_VISIBLE_DEVICES, the GPUs that a control group allows, the indices and the GPUs: by rank.
LAYOUTS = {
    "all see all": ([None] * 4, None, [0, 1, 2, 3], [0, 1, 2, 3]),
    "one list for the job": (["7,5,3,1,0"] * 4, None, [0, 1, 2, 3], [7, 5, 3, 1]),
    "one for each task": (["4", "5", "6", "7"], None, [0] * 4, [4, 5, 6, 7]),
    "two for each task": (["0,1", "2,3", "4,5", "6,7"], None, [0] * 4, [0, 2, 4, 6]),
    "each task confined": (["0"] * 4, [[6], [4], [2], [0]], [0] * 4, [6, 4, 2, 0]),
    "confined by socket": (["0,1"] * 4, [[0, 1], [4, 5]] * 2, [0, 0, 1, 1], [0, 4, 1, 5]),
    "own first": (["0,1,2,3", "1,2,3,0", "2,3,0,1", "3,0,1,2"], None, [0] * 4, [0, 1, 2, 3]),
    "others make room": (["0,1", "1,2", "2,3", "0"], None, [1, 1, 1, 0], [1, 2, 3, 0]),
    "mixed spellings": (["0,1", uuid(0), "", "-1"], None, [1, 0, None, None], [1, 0, None, None]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_rank_touches_its_own_gpu_and_no_other(gpus, show, world, layout):
    values, allowed, indices, numbers = LAYOUTS[layout]
    gpus.install(8, allowed=allowed and allowed[world.rank])
    show(values[world.rank])
    hvdlib.init()
    assert world.gather(hvdlib.local_device()) == indices
    assert not gpus.initialized
    assert gpus.touched() == [[]] * 4
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == values[world.rank]
    assert hvdlib.pin_device() == hvdlib.pin_device() == indices[world.rank]
    assert gpus.touched() == [[] if number is None else [number] for number in numbers]


def test_hosts_number_their_gpus_alike_without_sharing_them(gpus, world, monkeypatch):
    host = world.rank % 2
    gpus.install(4, allowed=[2 * host, 2 * host + 1])
    monkeypatch.setenv("HVDLIB_HOST_ID", f"host{host}")
    hvdlib.init()
    assert hvdlib.pin_device() == hvdlib.local_rank()
    assert gpus.touched() == [[0], [2], [1], [3]]


def test_containers_that_see_the_same_gpus_take_different_ones(gpus, world, monkeypatch):
    gpus.install(4)
    monkeypatch.setenv("HVDLIB_HOST_ID", f"container{world.rank}")
    hvdlib.init()
    assert (hvdlib.local_rank(), hvdlib.pin_device()) == (0, world.rank)


def test_mig_instances_of_one_gpu_are_different_devices(gpus, show, world):
    gpus.install([Gpu(instances=3)])
    instance = min(world.rank, 2)
    show(uuid(0, instance))
    hvdlib.init()
    if instance < 2:
        assert hvdlib.pin_device() == 0
    else:
        with pytest.raises(hvdlib.DeviceError, match=f"ranks 2, 3 would share {uuid(0, 2)}"):
            hvdlib.pin_device()
    assert gpus.touched() == [[(0, 0)], [(0, 1)], [], []]


def test_the_variable_can_still_be_changed_after_init_and_the_queries(gpus, show, world):
    gpus.install(4)
    hvdlib.init()
    assert hvdlib.local_device() == world.rank
    show(str(3 - hvdlib.local_rank()))
    assert hvdlib.pin_device() == 0
    assert gpus.touched() == [[3], [2], [1], [0]]


@pytest.mark.parametrize("caller", [0, 3])
def test_no_call_waits_for_another_rank(gpus, world, caller):
    gpus.install(4)
    hvdlib.init()
    if world.rank == caller:
        assert hvdlib.local_device() == hvdlib.pin_device() == caller
    assert gpus.touched() == [[rank] * (rank == caller) for rank in range(4)]


def test_ranks_that_would_share_are_named_with_their_gpu(gpus, show, world):
    gpus.install(4)
    show("3,2,1")
    hvdlib.init()
    if world.rank in (0, 3):
        message = f"ranks 0, 3 would share {uuid(3)}, which is GPU 0 of the 3 .*'3,2,1'.*allow_sh"
        with pytest.warns(RuntimeWarning, match=message):
            assert hvdlib.local_device() == 0
        with pytest.raises(hvdlib.DeviceError, match=message) as caught:
            hvdlib.pin_device()
        assert caught.value.ranks == [0, 3]
    else:
        hvdlib.pin_device()
    assert gpus.touched() == [[], [2], [1], []]


@pytest.mark.parametrize("by", ["argument", "setting"])
def test_sharing_can_be_allowed(gpus, world, monkeypatch, by):
    gpus.install(2)
    if by == "setting":
        monkeypatch.setenv("HVDLIB_ALLOW_GPU_SHARING", "yes")
    hvdlib.init()
    with pytest.raises(hvdlib.DeviceError, match="would share"):
        hvdlib.pin_device(allow_sharing=False)
    assert hvdlib.pin_device(True if by == "argument" else None) == world.rank % 2
    assert hvdlib.local_device() == world.rank % 2
    assert gpus.touched() == [[0], [1], [0], [1]]


@pytest.mark.ranks(2)
class TestAChangeAfterInit:
    @pytest.fixture(autouse=True)
    def both_see_one_gpu(self, gpus, show):
        gpus.install(2)
        hvdlib.init()
        show("1")

    def test_the_later_rank_reports_the_earlier(self, gpus, world):
        if world.rank == 1:
            hvdlib.pin_device()
        world.barrier()
        if world.rank == 0:
            with pytest.raises(hvdlib.DeviceError, match=f"ranks 0, 1 would share {uuid(1)}"):
                hvdlib.pin_device()
        world.barrier()
        if world.rank == 1:
            assert hvdlib.pin_device() == 0  # the refused rank has left no claim
        assert gpus.touched() == [[], [1]]

    def test_in_a_race_at_most_one_rank_gets_the_gpu(self, gpus, world):
        world.barrier()
        try:
            hvdlib.pin_device()
        except hvdlib.DeviceError as error:
            assert error.ranks == [0, 1]  # noqa: PT017
        assert gpus.touched() != [[1], [1]]

    def test_shutdown_closes_the_claim(self):
        def notices():
            addresses = []
            for link in Path("/proc/self/fd").iterdir():
                with contextlib.suppress(OSError):  # A peer's link closes when the peer leaves.
                    if link.is_socket():
                        with socket.fromfd(int(link.name), socket.AF_UNIX, socket.SOCK_DGRAM) as s:
                            addresses.append(s.getsockname())
            return {address for address in addresses if "hvdlib-notice" in str(address)}

        before = notices()
        hvdlib.pin_device(allow_sharing=True)
        [claim] = notices() - before
        hvdlib.shutdown()
        assert claim not in notices()


@pytest.mark.ranks(2)
def test_a_context_on_another_gpu_makes_it_too_late(gpus, world):
    gpus.install(2)
    hvdlib.init()
    runtime.set_device(0)
    if world.rank == 0:
        assert hvdlib.pin_device() == 0
    else:
        message = r"too late to pin rank 1 to GPU 1: .* context on GPU 0\..*local_device\(\) is not"
        with pytest.raises(hvdlib.DeviceError, match=message):
            hvdlib.pin_device()
    assert gpus.touched() == [[0], [0]]


@pytest.mark.ranks(1)
def test_a_framework_that_sees_other_gpus_than_the_driver(gpus, monkeypatch):
    def driver_too_old():
        raise runtime.CudaError("cudaErrorInsufficientDriver")

    gpus.install(2)
    hvdlib.init()
    monkeypatch.setitem(sys.modules, "cupy", runtime.cupy(driver_too_old))
    with pytest.warns(RuntimeWarning, match="CuPy sees 0 of the 2 GPU.* nothing is pinned"):
        assert hvdlib.pin_device() is None
    monkeypatch.setitem(sys.modules, "cupy", runtime.cupy(lambda: 1))
    with pytest.raises(hvdlib.DeviceError, match="CuPy sees 1 of the 2 GPU"):
        hvdlib.pin_device()
    assert gpus.touched() == [[]]


@pytest.mark.ranks(1)
def test_cupy_is_needed_only_where_there_is_a_gpu(gpus, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    hvdlib.init()
    assert hvdlib.pin_device() is None
    gpus.install(1)
    with pytest.raises(ModuleNotFoundError, match=r"CuPy, which is not installed.*hvdlib\.torch"):
        hvdlib.pin_device()


@pytest.mark.ranks(1)
def test_an_index_is_not_taken_for_permission_to_share(gpus):
    hvdlib.init()
    with pytest.raises(TypeError, match="allow_sharing must be True, False or None, not 1"):
        hvdlib.pin_device(1)
