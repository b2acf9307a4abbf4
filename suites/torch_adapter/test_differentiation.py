"""The gradients of the collectives. Each rank weighs the result differently."""

import pytest
import torch

from torch_adapter.reference import batch

pytestmark = pytest.mark.ranks(1, 3)


def leaf(*shape):
    return torch.ones(shape, dtype=torch.float64, requires_grad=True)


def weights(rank, like):
    return batch(rank, shape=like.shape)


def gradient(world, result, source):
    return torch.autograd.grad(result, source, weights(world.rank, result))[0]


def all_weights(world, like):
    return torch.stack([weights(rank, like) for rank in range(world.size)])


@pytest.mark.parametrize(("op", "combine"), [("Sum", "sum"), ("Average", "mean"), ("Max", "amax")])
def test_allreduce(hvd, world, op, combine):
    source = leaf(2, 3)
    result = hvd.allreduce(source, op=getattr(hvd, op), prescale_factor=2, postscale_factor=3)
    expected = 6 * getattr(all_weights(world, result), combine)(0)
    torch.testing.assert_close(gradient(world, result, source), expected)


def test_through_compression_and_twice(hvd, world):
    source = leaf(2)
    result = hvd.allreduce(source, op=hvd.Sum, name="x", compression=hvd.Compression.fp16)
    [first] = torch.autograd.grad(result.square().sum(), source, create_graph=True)
    [second] = torch.autograd.grad(first.sum(), source)
    assert first.tolist() == second.tolist() == [2 * world.size**2] * 2


def test_allgather_of_uneven_rows(hvd, world):
    source, start = leaf(world.rank, 2), sum(range(world.rank))
    result = hvd.allgather(source)
    expected = all_weights(world, result).mean(0)[start : start + world.rank]
    torch.testing.assert_close(gradient(world, result, source), expected)


def test_allgather_of_scalars(hvd, world):
    source = leaf()
    result = hvd.allgather(source)
    expected = all_weights(world, result).mean(0)[world.rank]
    torch.testing.assert_close(gradient(world, result, source), expected)


def test_broadcast(hvd, world):
    source, root = leaf(4), world.size - 1
    result = hvd.broadcast(source, root)
    expected = all_weights(world, result).mean(0) * (world.rank == root)
    torch.testing.assert_close(gradient(world, result, source), expected)


def test_alltoall_with_rows_that_are_not_sent(hvd, world):
    source = leaf(world.rank * world.size + 2)
    result, received = hvd.alltoall(source, [world.rank] * world.size)
    assert not received.requires_grad
    start = sum(range(world.rank))
    returned = all_weights(world, result)[:, start : start + world.rank].flatten()
    expected = torch.cat([returned, torch.zeros(2)])
    torch.testing.assert_close(gradient(world, result, source), expected)


@pytest.mark.parametrize("op", ["Sum", "Average"])
def test_reducescatter(hvd, world, op):
    source = leaf(4, 2)
    result = hvd.reducescatter(source, op=getattr(hvd, op), prescale_factor=2, postscale_factor=3)
    parts = [weights(rank, part) for rank, part in enumerate(source.tensor_split(world.size))]
    expected = torch.cat(parts) * 6 * (world.size if op == "Sum" else 1)
    torch.testing.assert_close(gradient(world, result, source), expected)


@pytest.mark.parametrize("kind", ["allreduce", "allgather", "reducescatter"])
def test_a_group_has_the_gradients_of_its_members(hvd, world, kind):
    used, unused, integers = leaf(4, 2), leaf(3), torch.ones(3, dtype=torch.int64)
    results = getattr(hvd, f"grouped_{kind}")([integers, used, unused])
    assert type(results) is (tuple if kind == "allgather" else list)
    assert not results[0].requires_grad
    expected = gradient(world, getattr(hvd, kind)(used), used)
    results[1].backward(weights(world.rank, results[1]))
    torch.testing.assert_close(used.grad, expected)
    assert unused.grad.tolist() == [0, 0, 0]


@pytest.mark.ranks(3)
def test_within_a_process_set(hvd, world):
    ends = hvd.add_process_set([0, 2])
    if ends.included():
        source = leaf(1)
        gathered = hvd.allgather(source, process_set=ends) * torch.tensor([1, 10])
        (gathered.sum() + 100 * hvd.broadcast(source, 2, process_set=ends)).backward()
        assert source.grad.item() == {0: 1, 2: 110}[world.rank]
    hvd.remove_process_set(ends)


def test_only_the_blocking_forms_that_copy_are_differentiable(hvd):
    assert not hvd.synchronize(hvd.allreduce_async(leaf(2))).requires_grad
    assert hvd.allreduce_(leaf(2)).grad_fn is None
    with torch.no_grad():
        assert not hvd.allreduce(leaf(2)).requires_grad
