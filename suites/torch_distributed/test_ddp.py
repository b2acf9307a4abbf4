"""DistributedDataParallel and ZeroRedundancyOptimizer train as one process does, or as on Gloo."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from torch_distributed.backends import BACKEND, on_each_backend, process_group
from torch_distributed.training import (
    assert_close,
    assert_same_weights,
    batch,
    error,
    mlp,
    train,
    weights,
)

pytestmark = pytest.mark.ranks(2, 3)

SMALL_BUCKETS = {"bucket_cap_mb": 200 / 2**20}


@pytest.mark.parametrize(
    "options",
    [{}, SMALL_BUCKETS, {"gradient_as_bucket_view": True}, {"static_graph": True} | SMALL_BUCKETS],
    ids=["plain", "several buckets", "bucket views", "static graph"],
)
def test_ranks_start_from_the_first_ones_weights_and_train_as_one(world, default_group, options):
    model = train(DistributedDataParallel(mlp(seed=world.rank), **options), [world.rank])
    assert_same_weights(model, train(mlp(), range(world.size)))
    first, *others = world.gather([weight.tolist() for weight in weights(model)])
    assert all(other == first for other in others)


def test_buckets_of_megabytes(world, default_group):
    widths = (5, 600, 500, 400, 2)
    model = DistributedDataParallel(mlp(world.rank, widths), bucket_cap_mb=1)
    assert_same_weights(train(model, [world.rank]), train(mlp(0, widths), range(world.size)))


def test_a_group_beside_a_default_group_of_gloo(world):
    with process_group("gloo"):
        members = range(world.size - 2, world.size)
        group = dist.new_group(list(members), backend=BACKEND)
        if world.rank in members:
            model = DistributedDataParallel(mlp(world.rank), process_group=group)
            assert_same_weights(train(model, [world.rank]), train(mlp(members[0]), members))
        dist.barrier()


def test_no_sync_accumulates(world, default_group):
    def accumulate(model, step, rank):
        with model.no_sync():
            error(model, 100 + step, rank).backward()
        return error(model, step, rank)

    def both(model, step, rank):
        return error(model, 100 + step, rank) + error(model, step, rank)

    model = train(DistributedDataParallel(mlp()), [world.rank], accumulate)
    assert_same_weights(model, train(mlp(), range(world.size), both))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(mlp(seed) for seed in range(5))

    def forward(self, rows, branch):
        return self.branches[branch](rows)


@pytest.mark.parametrize("options", [{}, SMALL_BUCKETS], ids=["one bucket", "several buckets"])
def test_parameters_that_some_or_all_ranks_leave_unused(world, default_group, options):
    def loss(model, step, rank):
        return model(batch(step, rank), (step + rank) % 4).square().mean()

    model = DistributedDataParallel(Branches(), find_unused_parameters=True, **options)
    assert_same_weights(
        train(model, [world.rank], loss), train(Branches(), range(world.size), loss)
    )


def test_sparse_embeddings(world, default_group):
    def trained(wrap, ranks):
        head = mlp()
        model = wrap(nn.Sequential(nn.Embedding(20, 5, sparse=True).double(), head))
        return train(model, ranks, loss, torch.optim.SGD(model.parameters(), lr=0.1))

    def loss(model, step, rank):
        """Ranks have different numbers of rows, of which some repeat and some are shared."""
        return model(torch.tensor([step, step, 19, *range(5, 6 + 3 * rank)])).square().mean()

    model = trained(DistributedDataParallel, [world.rank])
    assert model.module[0].weight.grad.is_sparse
    assert_same_weights(model, trained(lambda model: model, range(world.size)))


def test_buffers_are_broadcast_as_on_gloo(world):
    def script():
        model = DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(5).double(), mlp()))
        train(model, [world.rank]).eval()(batch(0))
        return model.state_dict()

    assert_close(*on_each_backend(world, script))


def test_a_hook_that_chains_futures(world, default_group):
    buckets = set()

    def average(_, bucket):
        buckets.add(bucket.index())
        future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        return future.then(lambda done: done.value()[0] / world.size)

    model = DistributedDataParallel(mlp(), **SMALL_BUCKETS)
    model.register_comm_hook(None, average)
    assert_same_weights(train(model, [world.rank]), train(mlp(), range(world.size)))
    assert len(buckets) > 1


def test_the_allreduce_hook(world, default_group):
    model = DistributedDataParallel(mlp(), **SMALL_BUCKETS)
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    assert_same_weights(train(model, [world.rank]), train(mlp(), range(world.size)))


def test_the_fp16_hook_as_on_gloo(world):
    def script():
        model = DistributedDataParallel(mlp(), **SMALL_BUCKETS)
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        return weights(train(model, [world.rank]))

    # The sum of two is rounded once, but that of three depends on the order.
    tolerance = 0 if world.size == 2 else 1e-3
    torch.testing.assert_close(*on_each_backend(world, script), rtol=0, atol=tolerance)


def test_powersgd_as_on_gloo(world):
    """This hook starts collectives, and waits for them, inside the callbacks of futures."""

    def script():
        model = DistributedDataParallel(mlp())
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        train(model, [world.rank], steps=range(6))
        assert state.error_dict, "nothing was compressed"
        return weights(model)

    assert_close(*on_each_backend(world, script))


UNEVEN = pytest.mark.parametrize("counts", [(5, 2, 3), (1, 4, 0)], ids=["0 is last", "1 is last"])


@UNEVEN
def test_join_with_uneven_inputs(world, default_group, counts):
    def while_it_lasts(model, step, rank):
        return error(model, step, rank) * (step < counts[rank])

    model = DistributedDataParallel(mlp(), **SMALL_BUCKETS)
    with Join([model]):
        train(model, [world.rank], steps=range(counts[world.rank]))
    reference = train(mlp(), range(world.size), while_it_lasts, steps=range(max(counts)))
    assert_same_weights(model, reference)


@UNEVEN
def test_join_that_divides_by_the_ranks_that_are_left(world, counts):
    def script():
        model = DistributedDataParallel(mlp())
        with model.join(divide_by_initial_world_size=False):
            train(model, [world.rank], steps=range(counts[world.rank]))
        return weights(model)

    assert_close(*on_each_backend(world, script))


@pytest.mark.parametrize("hook", ["ALLREDUCE", "FP16_COMPRESS"])
def test_the_hooks_that_are_built_into_the_reducer(world, hook):
    def script():
        model = DistributedDataParallel(torch.nn.Linear(2, 1))
        model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook))
        model(torch.full([2], 6.0 * world.rank)).sum().backward()
        return model.module.weight.grad

    assert_close(*on_each_backend(world, script))


@UNEVEN
def test_join_with_zero_as_on_gloo(world, counts):
    """A rank that has joined steps with its last gradients, so this differs from one process."""

    def script():
        model = DistributedDataParallel(mlp())
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
        with Join([model, optimizer]):
            train(model, [world.rank], error, optimizer, range(counts[world.rank]))
        return weights(model)

    assert_close(*on_each_backend(world, script))


def test_join_can_stop_every_rank_with_the_first(world, default_group):
    model = DistributedDataParallel(mlp())
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        Join([model], throw_on_early_termination=True),
    ):
        train(model, [world.rank], steps=range(2 + world.rank))
    assert_same_weights(model, train(mlp(), range(world.size), steps=range(2)))


@pytest.mark.parametrize("views", [False, True], ids=["plain", "bucket views"])
def test_zero_trains_and_consolidates_its_state(world, default_group, views):
    model, reference = DistributedDataParallel(mlp(world.rank)), mlp()
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.Adam, parameters_as_bucket_view=views, lr=0.01
    )
    adam = torch.optim.Adam(reference.parameters(), lr=0.01)
    train(model, [world.rank], error, optimizer)
    train(reference, range(world.size), error, adam)
    assert_same_weights(model, reference)
    optimizer.consolidate_state_dict(to=1)
    if world.rank == 1:
        assert_close(optimizer.state_dict()["state"], adam.state_dict()["state"])
