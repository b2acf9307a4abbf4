"""The torch.distributed backend leaves the waiting to streams, as NCCL's does."""

import copy
import signal
from datetime import timedelta

import pytest

from gpu.rank import held_by_handle, nccl, nccl_calls
from gpu.test_torch_on_gpus import on_gpus, start
from jobs.inside_rank import caught, fetch, post, until

__all__ = ["on_gpus"]

pytestmark = pytest.mark.ranks(1)


def start_group(rank, **options):
    torch, _ = start()
    dist = torch.distributed
    dist.init_process_group(
        "hvdlib", store=dist.FileStore("store", 2), rank=rank, world_size=2, **options
    )
    dist.all_reduce(torch.ones(1).cuda())
    dist.barrier()
    return torch, dist


def test_calls_return_while_their_stream_is_held(on_gpus):
    def program(rank):
        torch, dist = start_group(rank)
        own = (torch.arange(2.0) + 10 * rank).cuda()
        stream, reader = torch.cuda.Stream(), torch.cuda.Stream()

        def chain():
            dist.all_reduce(total := own.clone())
            dist.broadcast(total, 0, async_op=True)  # which nothing waits for but the next call
            work = dist.all_reduce(total, async_op=True)
            work.wait()
            parts = [torch.empty_like(own) for _ in range(2)]
            dist.all_gather(parts, total)
            others = [torch.empty_like(own) for _ in range(2)]
            gather = dist.all_gather(others, own, async_op=True)
            gather.wait()
            future = dist.all_reduce(later := total.clone(), async_op=True).get_future()
            doubled = future.then(lambda done: done.value()[0].clone())
            with torch.cuda.stream(reader):
                gather.wait()
                copies = [others[1].clone()]
                copies.append(doubled.wait().clone())
            return work, [parts[0].clone(), *copies], (others, later)

        with torch.cuda.stream(stream):
            torch.cuda.synchronize()
            first = chain()  # CUDA waits for every stream when it loads a kernel or allocates
            torch.cuda.synchronize()
            del first  # not before the reader is done with it
            with held_by_handle(stream.cuda_stream):
                work, results, _ = chain()
                assert not work.is_completed()
        reader.synchronize()
        assert [each.tolist() for each in results[1:]] == [[10, 11], [40, 48]]
        stream.synchronize()
        assert results[0].tolist() == [20, 24]
        dist.destroy_process_group()
        assert work.is_completed()

    on_gpus(program).succeed(120)


def test_a_future_does_not_hold_up_the_stream_that_asked_for_it(on_gpus):
    def program(rank):
        torch, dist = start_group(rank)
        tensor, stream = torch.ones(2).cuda(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with held_by_handle(stream.cuda_stream):
            with torch.cuda.stream(stream):
                work = dist.all_reduce(tensor, async_op=True)
            future = work.get_future()
            assert future.done()
            torch.cuda.current_stream().synchronize()
        assert future.wait()[0].tolist() == [2, 2]

    on_gpus(program).succeed(120)


def test_calls_on_one_tensor_stay_in_order_after_a_future(on_gpus):
    def program(rank):
        torch, dist = start_group(rank)
        tensor, other = torch.full([4], rank + 1.0).cuda(), torch.ones(1).cuda()
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with held_by_handle(stream.cuda_stream):
            with torch.cuda.stream(stream):
                dist.all_reduce(other, async_op=True)
            until(lambda: nccl_calls()["ncclAllReduce"] == 2, "a kernel to hold up the next")
            dist.all_reduce(tensor, async_op=True).get_future()
            # This one goes through the host, and gets time to overtake the kernel.
            work = dist.all_reduce(tensor, dist.ReduceOp.MAX, async_op=True)
            for _ in range(100):
                dist.all_reduce(torch.ones(1))
        work.wait()
        assert tensor.tolist() == [3] * 4

    on_gpus(program).succeed(120)


def test_callbacks_that_start_collectives_run_in_the_programs_order(on_gpus):
    def program(rank):
        torch, dist = start_group(rank)

        def reduce(tensor):
            return dist.all_reduce(tensor, async_op=True).get_future()

        futures = []
        for number in range(20):
            tensor = torch.full([2], float(number)).cuda()
            if number % 2 == rank:  # Each is the later one in turn.
                fetch(f"began {number}")
            else:
                post(f"began {number}")
            futures.append(reduce(tensor).then(lambda done: reduce(done.value()[0]).wait()[0]))
        assert [future.wait()[0].item() for future in futures] == list(range(0, 80, 4))

    on_gpus(program).succeed(120)


def test_a_barrier_delivers_what_nobody_has_waited_for(on_gpus):
    def program(rank):
        torch, dist = start_group(rank)
        parts = [torch.zeros(1).cuda() for _ in range(2)]
        dist.all_gather(parts, torch.full([1], rank + 1.0).cuda(), async_op=True)
        dist.barrier()
        assert [part.item() for part in parts] == [1, 2]

    on_gpus(program).succeed(120)


def test_a_gather_does_not_wait_for_what_was_queued_after_it(on_gpus):
    def program(rank):
        torch, hvd = start()
        own, copy = torch.full([2], rank).cuda(), torch.zeros(2, dtype=torch.int64).cuda()
        hvd.synchronize(hvd.allgather_async(own))
        if rank == 1:
            fetch("queued")
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            handle = hvd.allgather_async(own)
            stream.synchronize()
            with held_by_handle(stream.cuda_stream):
                copy.copy_(own)
                post("queued" if rank == 0 else "matched")
                result = hvd.synchronize(handle)
        stream.synchronize()
        assert result.tolist() == [0, 0, 1, 1]

    on_gpus(program).succeed(120)


def test_ddp_trains_as_one_process_on_the_joined_batch(on_gpus):
    def program(rank):
        torch, _ = start_group(rank)
        nn = torch.nn
        torch.manual_seed(0)
        reference = nn.Sequential(nn.Linear(4, 300), nn.Tanh(), nn.Linear(300, 300)).double()
        batches = torch.randn(5, 8, 4, dtype=torch.float64)
        model = nn.parallel.DistributedDataParallel(
            copy.deepcopy(reference).cuda(), bucket_cap_mb=0.01
        )
        for trained, own in [(model, batches[:, rank::2].cuda()), (reference, batches)]:
            optimizer = torch.optim.SGD(trained.parameters(), lr=0.1, foreach=False)
            for batch in own:
                optimizer.zero_grad()
                trained(batch).square().mean().backward()
                optimizer.step()
        for own, expected in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(own.cpu(), expected)

    on_gpus(program).succeed(120)


def test_a_group_can_be_made_and_used_while_a_call_waits_for_its_peer(on_gpus):
    def program(rank):
        torch, dist = start_group(rank)
        first, second = (torch.full([2], rank + n).cuda() for n in (1.0, 10.0))

        def begin():
            return dist.all_reduce(first, async_op=True)

        work = None
        for has_turn in (rank == 0, rank == 1):
            if has_turn:
                work = begin()
                work.is_completed()
            if second[0] < 20:
                dist.all_reduce(second, group=dist.new_group([0, 1]))
        work.wait()
        assert (first.tolist(), second.tolist()) == ([3, 3], [21, 21])

    on_gpus(program).succeed(120)


@pytest.mark.parametrize("on_gpus", ["simulated"], indirect=True)
def test_a_checkpoint_is_not_overwritten_with_what_a_lost_kernel_left(on_gpus):
    def program(rank):
        torch, dist = start_group(rank)
        torch.save("good", f"checkpoint {rank}")
        weights = torch.ones(2).cuda()
        nccl().simNcclHold(rank)
        dist.all_reduce(weights)
        if rank == 1:
            fetch("returned")
            signal.raise_signal(signal.SIGKILL)
        post("returned")
        error = caught(torch.save, weights, "checkpoint 0")
        assert isinstance(error, dist.DistBackendError)
        assert "rank 1" in str(error)
        assert torch.load("checkpoint 0") == "good"

    assert on_gpus(program).wait(120).statuses == [0, -signal.SIGKILL]


@pytest.mark.parametrize("on_gpus", ["simulated"], indirect=True)
def test_the_groups_timeout_ends_a_kernel_that_only_a_stream_waits_for(on_gpus):
    def program(rank):
        torch, dist = start_group(rank)
        if rank == 0:
            dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
        nccl().simNcclHold(1)
        first, second = torch.ones(2).cuda(), torch.ones(2).cuda()
        dist.all_reduce(first, async_op=True)
        until(lambda: nccl_calls()["ncclAllReduce"] == 2, "the launch")
        dist.all_reduce(second)
        torch.cuda.synchronize()
        with pytest.raises(dist.DistBackendError, match="Timed out: the GPU has not finished"):
            dist.barrier()

    on_gpus(program).succeed(120)
