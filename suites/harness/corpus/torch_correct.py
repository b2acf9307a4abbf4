"""Correct but unusual torch.distributed programs, which a checker must accept."""

import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.ranks(3)


@pytest.fixture(scope="module", autouse=True)
def process_group():
    dist.init_process_group(os.environ.get("CORPUS_BACKEND", "gloo"))
    yield
    dist.destroy_process_group()


def test_ddp_with_gradient_accumulation():
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    batch = torch.full((1, 2), float(dist.get_rank()))
    for _ in range(2):
        model.zero_grad()
        with model.no_sync():
            model(batch).sum().backward()
        model(batch).sum().backward()
        assert model.module.weight.grad[0].tolist() == pytest.approx([2, 2])


def test_ddp_with_join_and_uneven_inputs():
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with Join([model]):
        for _ in range(1 + 2 * dist.get_rank()):
            optimizer.zero_grad()
            model(torch.ones(1, 2)).sum().backward()
            optimizer.step()
    weights = [None] * 3
    dist.all_gather_object(weights, model.module.weight.tolist())
    assert weights[0] == weights[1] == weights[2]


def test_objects_of_different_sizes():
    rank, gathered, mine = dist.get_rank(), [None] * 3, [None]
    dist.gather_object("x" * 100 * rank, gathered if rank == 1 else None, dst=1)
    dist.scatter_object_list(mine, gathered if rank == 1 else None, src=1)
    assert mine == ["x" * 100 * rank]
    if rank == 2:
        dist.send_object_list([{"step": 4}], dst=0)
    elif rank == 0:
        dist.recv_object_list(mine, src=2)
        assert mine == [{"step": 4}]


def test_ring_with_batch_isend_irecv():
    rank = dist.get_rank()
    out, got = torch.tensor([rank]), torch.tensor([-1])
    ops = [dist.P2POp(dist.isend, out, (rank + 1) % 3), dist.P2POp(dist.irecv, got, (rank - 1) % 3)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert got.item() == (rank - 1) % 3


def test_work_completed_through_its_future():
    future = dist.all_reduce(torch.ones(2), async_op=True).get_future()
    mean = future.then(lambda done: done.value()[0].div_(3))
    assert mean.wait().tolist() == [1, 1]


def test_work_completed_by_polling():
    data = torch.ones(2)
    work = dist.all_reduce(data, async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    assert data.tolist() == [3, 3]


def test_work_awaited_in_each_ranks_own_order():
    rank = dist.get_rank()
    tensors = [torch.ones(size) for size in (1, 2, 3)]
    works = [dist.all_reduce(data, async_op=rank != 0) for data in tensors]
    if rank:
        for work in works[rank:] + works[:rank]:
            work.wait()
    assert torch.cat(tensors).tolist() == [3] * 6


def test_receive_from_any_source():
    data = torch.tensor([dist.get_rank()])
    if dist.get_rank() == 0:
        got = {dist.recv(data, tag=1): data.item() for _ in range(2)}
        assert got == {1: 1, 2: 2}
    else:
        dist.send(data, 0, tag=1)


def test_uneven_all_to_all_single():
    rank = dist.get_rank()
    got = torch.zeros(3 * rank + 3)
    sizes = [rank + peer for peer in range(3)]
    dist.all_to_all_single(got, torch.full((sum(sizes),), float(rank)), sizes, sizes)
    assert got.tolist() == [peer for peer in range(3) for _ in range(rank + peer)]


def test_overlapping_subgroups():
    rank = dist.get_rank()
    low, high = dist.new_group([0, 1]), dist.new_group([1, 2])
    data = torch.tensor([rank + 1])
    if rank < 2:
        dist.all_reduce(data, group=low)
    # One source, named by its global rank and by its rank in the group.
    if rank == 1:
        dist.broadcast(data, src=1, group=high)
    elif rank == 2:
        dist.broadcast(data, group=high, group_src=0)
    assert data.item() == 3
    dist.barrier()


def test_collective_called_outside_its_group():
    group, data = dist.new_group([0, 2]), torch.ones(1)
    if dist.get_rank() == 1:
        with pytest.warns(UserWarning, match="does not belong"):
            dist.all_reduce(data, group=group)
    else:
        dist.all_reduce(data, group=group)
    assert data.item() == [2, 1, 2][dist.get_rank()]
    dist.barrier()


def test_monitored_barrier():
    # Only Gloo has this barrier.
    group, data = dist.new_group(backend="gloo"), torch.ones(1)
    dist.monitored_barrier(group, timedelta(seconds=60), wait_all_ranks=True)
    dist.all_reduce(data, group=group)
    assert data.item() == 3


def test_functional_collectives():
    data = torch.tensor([float(dist.get_rank())])
    total = functional.all_reduce(data, "sum", dist.group.WORLD)
    largest = functional.all_reduce(data, "max", dist.group.WORLD)
    # Using a result is what waits for it.
    assert (total * largest).item() == 6
    dist.barrier()


def test_slow_rank():
    rank, data = dist.get_rank(), torch.ones(1)
    if rank == 0:
        time.sleep(2.5)
        dist.send(data * 2, 1, tag=2)
    elif rank == 1:
        dist.recv(data, 0, tag=2)
    dist.all_reduce(data)
    assert data.item() == 4


def test_thread_sends_while_every_main_thread_receives():
    rank, token = dist.get_rank(), torch.zeros(1)
    late = threading.Timer(2.5, dist.send, (torch.ones(1), 1), {"tag": 3})
    if rank == 0:
        late.start()
    dist.recv(token, (rank - 1) % 3, tag=3)
    if rank == 0:
        late.join()
    else:
        dist.send(token, (rank + 1) % 3, tag=3)
    assert token.item() == 1
