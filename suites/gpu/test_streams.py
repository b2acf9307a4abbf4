"""NCCL is launched ahead of the GPU, and streams do the waiting."""

import gc
import re
import signal
import weakref
from pathlib import Path

import numpy as np
import pytest

import hvdlib as hvd
from gpu.rank import counter, fetched, held, nccl_calls, start
from hvdlib._core.handles import finish_followed, follow
from jobs.inside_rank import await_stop, fetch, post, send, until

pytestmark = pytest.mark.ranks(1)


def launches():
    return nccl_calls()["ncclAllReduce"]


def test_many_operations_are_launched_before_their_inputs_exist(on_gpus):
    def program(rank):
        cupy = start()
        own = cupy.asarray(np.full(5, rank + 1.0))
        tensors = [hvd.allreduce(own, op=hvd.Sum) for _ in range(20)]
        with cupy.cuda.Stream(non_blocking=True) as stream, held(stream):
            handles = []
            for count, tensor in enumerate(tensors, 21):
                cupy.copyto(tensor, own)
                handles.append(hvd.allreduce_async_(tensor, op=hvd.Sum))
                until(lambda count=count: launches() == count, "the launch")
            # Nor do they hold up a large operation on the host.
            assert hvd.allreduce(np.ones(1 << 20), op=hvd.Sum)[-1] == 2
            assert not any(map(hvd.poll, handles))
        assert [fetched(hvd.synchronize(h)).tolist() for h in handles] == [[3] * 5] * 20

    on_gpus(program, 2).succeed()


@pytest.mark.parametrize("overlapping", [False, True])
def test_a_stream_follows_a_chain_of_operations_under_one_name(on_gpus, overlapping):
    def program(rank):
        cupy = start()
        sets = [hvd.global_process_set, *([hvd.add_process_set([0, 1])] if overlapping else [])]
        sets = [each for each in sets if each.included()]
        own = cupy.asarray(np.full(3, rank + 1.0))
        for each in sets:
            tensor = hvd.allreduce(own, op=hvd.Sum, process_set=each)
        cupy.copyto(copy := cupy.empty(3), own)
        cupy.cuda.get_current_stream().synchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream, held(stream):
            cupy.copyto(tensor, own)
            for each in sets * 3:
                handle = hvd.allreduce_async_(tensor, op=hvd.Sum, name="x", process_set=each)
                assert follow(handle, stream.ptr) is tensor
            cupy.copyto(copy, tensor)
        stream.synchronize()
        result = fetched(copy)[0]
        finish_followed()
        return result

    values = np.array([1.0, 2, 3])
    for _ in range(3):
        values[:] = values.sum()
        if overlapping:
            values[:2] = values[:2].sum()
    assert on_gpus(program, 3).succeed() == values.tolist()


def test_an_input_outlives_its_kernel_if_another_stream_follows(simulated):
    def program(rank):
        cupy = start()
        hvd.allreduce(cupy.asarray(np.ones(3)))
        other = cupy.cuda.Stream(non_blocking=True)
        with cupy.cuda.Stream(non_blocking=True) as stream, held(stream):
            inputs = [cupy.asarray(np.full(3, rank + 1.0)) for _ in range(2)]
            alive = [weakref.ref(tensor) for tensor in inputs]
            # The stream that submitted frees in its own order, so nothing need be kept for it.
            results = [
                follow(hvd.allreduce_async(inputs.pop(0)), each.ptr) for each in (stream, other)
            ]
            gc.collect()
            assert [reference() is not None for reference in alive] == [False, True]
        other.synchronize()
        assert [fetched(result).tolist() for result in results] == [[1.5] * 3] * 2
        finish_followed()
        assert alive[1]() is None

    simulated(program, 2).succeed()


def test_with_one_set_a_launch_needs_nothing_after_the_match(simulated):
    def program(rank):
        cupy = start()
        tensor = cupy.asarray(np.full(3, rank + 1.0))
        hvd.allreduce(tensor)
        if rank == 0:
            post("the first is over")
            await_stop(1)
        handle = hvd.allreduce_async(tensor)
        if rank == 0:
            until(lambda: launches() == 2, "the launch")
            send(1, signal.SIGCONT)
        else:
            hvd.poll(handle)
            fetch("the first is over")
            signal.raise_signal(signal.SIGSTOP)
        assert fetched(hvd.synchronize(handle)).tolist() == [1.5] * 3

    simulated(program, 2).succeed()


def test_a_large_group_is_one_launch(simulated):
    def program(rank):
        cupy = start()
        tensors = [cupy.asarray(np.ones(n, "float32")) for n in (3, 1 << 21, 5, 1 << 20)]
        hvd.allreduce(tensors[0])
        before = counter("groups")
        results = hvd.grouped_allreduce(tensors, op=hvd.Sum)
        assert counter("groups") == before + 1
        assert [fetched(result)[-1] for result in results] == [2] * 4

    simulated(program, 2).succeed()


@pytest.mark.parametrize("backend", ["auto", "shm"], ids=["nccl", "host"])
def test_a_gather_gets_its_memory_while_the_program_is_elsewhere(on_gpus, backend):
    def program(rank):
        cupy = start()
        rows = [cupy.asarray(np.full((n, 2), rank)) for n in (0, rank + 1)]
        cupy.cuda.get_current_stream().synchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            if rank == 1:
                fetch("submitted")
            handle = hvd.grouped_allgather_async(rows)
        del stream
        if rank == 0:
            post("submitted")
            fetch("gathered")
        empty, whole = hvd.synchronize(handle)
        post("gathered" if rank else "done")
        assert (empty.shape, fetched(whole)[:, 0].tolist()) == ((0, 2), [0, 1, 1])

    on_gpus(program, 2, backend=backend).succeed()


def test_a_gathered_result_is_allocated_once_and_by_the_framework(simulated):
    def program(rank):
        cupy = start()
        tensor, made = cupy.asarray(np.ones(rank + 2)), []
        empty = cupy.empty
        cupy.empty = lambda *arguments: made.append(empty(*arguments)) or made[-1]
        before = counter("allocations")
        results = [hvd.allgather(tensor), hvd.synchronize(hvd.allgather_async(tensor))]
        assert list(map(id, results)) == list(map(id, made))
        assert counter("allocations") == before + 2

    simulated(program, 2).succeed()


def test_a_gather_leaves_the_current_stream_as_it_is(on_gpus):
    def program(rank):
        cupy = start()
        stream = cupy.cuda.Stream(non_blocking=True)
        stream.use()
        hvd.allgather(cupy.asarray([rank]))
        assert cupy.cuda.get_current_stream().ptr == stream.ptr

    on_gpus(program, 2).succeed()


def test_the_nccl_thread_sleeps_while_nothing_is_in_flight(simulated):
    def program(rank):
        hvd.allreduce(start().asarray(np.ones(3)))
        tasks = Path("/proc/self/task").iterdir()
        [task] = [task for task in tasks if (task / "comm").read_text() == "hvdlib-nccl\n"]

        def sleeps():
            return int(
                re.search(r"\nvoluntary_ctxt_switches:\s*(\d+)", (task / "status").read_text())[1]
            )

        before = sleeps()
        for _ in range(2000):
            hvd.barrier()
        assert sleeps() - before <= 5

    simulated(program, 2).succeed()


@pytest.mark.parametrize("version", [22005, 22602, 22703])
def test_one_ordinary_thread_makes_the_calls_so_older_nccl_serves(simulated, version):
    def program(rank):
        cupy = start()
        sets = [hvd.global_process_set, *map(hvd.add_process_set, ([0, 1], [1, 2]))]
        sets = [each for each in sets if each.included()]
        tensor = cupy.asarray(np.ones(3))
        for turn in range(4):
            handles = [hvd.allreduce_async(tensor, op=hvd.Sum, process_set=s) for s in sets]
            if turn % 2:  # so the background thread drives, and else this one
                until(lambda turn=turn: launches() == (turn + 1) * len(sets), "the launches")
            assert [fetched(hvd.synchronize(h))[0] for h in handles] == [s.size() for s in sets]
        assert counter("nccl threads") == 1

    job = simulated(program, 3, SIMULATED_NCCL_VERSION=version)
    job.succeed()
    assert job.output == ""
