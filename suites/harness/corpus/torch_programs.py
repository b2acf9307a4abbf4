"""Faulty torch.distributed programs, each with its correct twin."""

import os

import pytest
import torch
import torch.distributed as dist
from pairs import pair

pytestmark = pytest.mark.ranks(3)


@pytest.fixture(scope="module", autouse=True)
def process_group():
    dist.init_process_group(os.environ.get("CORPUS_BACKEND", "gloo"))
    yield
    dist.destroy_process_group()


@pair("collectives", "all_reduce", "broadcast")
def test_broadcast_meets_all_reduce(wrong):
    data = torch.ones(4)
    if wrong and dist.get_rank() == 0:
        dist.broadcast(data, src=0)
    else:
        dist.all_reduce(data)
    assert wrong or data.tolist() == [3] * 4


@pair("collectives", "barrier", "all_gather")
def test_two_collectives_in_another_order(wrong):
    rank, parts = dist.get_rank(), [torch.zeros(1) for _ in range(3)]
    steps = [dist.barrier, lambda: dist.all_gather(parts, torch.tensor([float(rank)]))]
    if wrong and rank == 2:
        steps.reverse()
    for step in steps:
        step()
    assert wrong or torch.cat(parts).tolist() == [0, 1, 2]


@pair("collectives", "broadcast", "src=1")
def test_broadcast_from_two_sources(wrong):
    rank = dist.get_rank()
    data = torch.full((2,), rank + 10)
    dist.broadcast(data, src=1 if wrong and rank == 1 else 0)
    assert wrong or data.tolist() == [10, 10]


@pair("collectives", "all_reduce", "MAX", "SUM")
def test_all_reduce_with_two_operations(wrong):
    rank = dist.get_rank()
    data = torch.full((3,), rank + 1.0)
    dist.all_reduce(data, dist.ReduceOp.MAX if wrong and rank == 1 else dist.ReduceOp.SUM)
    assert wrong or data.tolist() == [6, 6, 6]


@pair("collectives", "all_reduce", "int32", "float32")
def test_all_reduce_of_two_types_of_one_size(wrong):
    data = torch.ones(4, dtype=torch.int32 if wrong and dist.get_rank() == 2 else torch.float32)
    dist.all_reduce(data)
    assert wrong or data.tolist() == [3] * 4


@pair("collectives", "broadcast")
def test_broadcast_of_less_than_a_rank_expects(wrong):
    rank = dist.get_rank()
    data = torch.full((7 if wrong and rank == 1 else 5,), rank + 1.0)
    dist.broadcast(data, src=0)
    assert wrong or data.tolist() == [1] * 5


@pair("collectives", "all_to_all_single")
def test_all_to_all_with_one_split_short(wrong):
    rank, got = dist.get_rank(), torch.zeros(6)
    splits = [1, 2, 2] if wrong and rank == 1 else [2, 2, 2]
    dist.all_to_all_single(got, torch.full((sum(splits),), float(rank)), [2, 2, 2], splits)
    assert wrong or got.tolist() == [0, 0, 1, 1, 2, 2]


@pair("collectives", "broadcast_object_list", "src=2")
def test_objects_from_two_sources(wrong):
    rank = dist.get_rank()
    settings = [{"seed": rank}]
    dist.broadcast_object_list(settings, src=2 if wrong and rank == 2 else 0)
    assert wrong or settings == [{"seed": 0}]


@pair("collectives", "reduce", "dst=2")
def test_destinations_differ_in_a_subgroup(wrong):
    rank, data = dist.get_rank(), torch.ones(2)
    group = dist.new_group([1, 2])
    if rank:
        dist.reduce(data, dst=2 if wrong and rank == 2 else 1, group=group)
    if rank == 1:
        assert wrong or data.tolist() == [2, 2]
    dist.barrier()


@pair("deadlock", "recv")
def test_ring_in_which_all_receive_first(wrong):
    rank, got = dist.get_rank(), torch.zeros(1, dtype=torch.int64)
    after, before = (rank + 1) % 3, (rank - 1) % 3
    if rank == 0 and not wrong:
        dist.send(torch.tensor([rank]), after)
        dist.recv(got, before)
    else:
        dist.recv(got, before)
        dist.send(torch.tensor([rank]), after)
    assert wrong or got.item() == before


@pair("deadlock", "send")
def test_large_sends_head_to_head(wrong):
    rank = dist.get_rank()
    out, got = torch.full((1 << 22,), float(rank)), torch.zeros(1 << 22)
    if rank == 1 or (rank == 2 and wrong):
        dist.send(out, 3 - rank)
        dist.recv(got, 3 - rank)
    elif rank == 2:
        dist.recv(got, 1)
        dist.send(out, 1)
    assert wrong or got[-1] == [0, 2, 1][rank]


@pair("deadlock", "recv", "tag=8")
def test_receive_with_another_tag(wrong):
    rank = dist.get_rank()
    data = torch.full((2,), float(rank))
    if rank == 0:
        dist.send(data, 1, tag=7)
    elif rank == 1:
        dist.recv(data, 0, tag=8 if wrong else 7)
        assert wrong or data.tolist() == [0, 0]
    dist.barrier()


@pair("deadlock", "all_reduce")
def test_rank_without_a_batch_skips_the_sum(wrong):
    batch = torch.ones([2, 1, 0][dist.get_rank()])
    if wrong and not len(batch):
        return
    total = batch.sum()
    dist.all_reduce(total)
    assert wrong or total == 3


@pair("deadlock", "all_reduce", "barrier")
def test_cycle_over_two_groups(wrong):
    group, data = dist.new_group([0, 1, 2]), torch.ones(1)
    steps = [dist.barrier, lambda: dist.all_reduce(data, group=group)]
    if wrong and dist.get_rank() == 1:
        steps.reverse()
    for step in steps:
        step()
    assert wrong or data.item() == 3


@pair("messages", "send", "recv")
def test_integers_received_as_floats(wrong):
    if dist.get_rank() == 0:
        dist.send(torch.arange(4, dtype=torch.int32), 2, tag=10)
    elif dist.get_rank() == 2:
        data = torch.zeros(4, dtype=torch.float32 if wrong else torch.int32)
        dist.recv(data, 0, tag=10)
        assert wrong or data.tolist() == [0, 1, 2, 3]


@pair("messages", "send", "recv")
def test_message_shorter_than_its_tensor(wrong):
    if dist.get_rank() == 1:
        dist.send(torch.ones(3 if wrong else 4), 0, tag=11)
    elif dist.get_rank() == 0:
        data = torch.zeros(4)
        dist.recv(data, 1, tag=11)
        assert wrong or data.tolist() == [1] * 4


@pair("requests", "all_reduce")
def test_asynchronous_work_is_never_awaited(wrong):
    data = torch.ones(4)
    work = dist.all_reduce(data, async_op=True)
    if not (wrong and dist.get_rank() == 1):
        work.wait()
    assert wrong or data.tolist() == [3] * 4


@pair("requests", "isend")
def test_tensor_is_reused_in_flight(wrong):
    data = torch.full((8,), float(dist.get_rank()))
    if dist.get_rank() == 2:
        work = dist.isend(data, 0, tag=12)
        if wrong:
            data.zero_()
        work.wait()
        data.zero_()
    elif dist.get_rank() == 0:
        dist.recv(data, 2, tag=12)
        assert wrong or data.tolist() == [2] * 8
