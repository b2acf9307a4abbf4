"""Functional collectives and their gradients, eager and compiled, against plain torch."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torch_distributed.training import assert_close, assert_same_weights, batch, mlp, train

pytestmark = pytest.mark.ranks(2, 3, timeout=600)

COMPILERS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.extended)]


@pytest.fixture(params=["eager", *COMPILERS])
def prepare(request, default_group):
    if request.param == "eager":
        yield lambda function: function
    else:
        yield lambda function: torch.compile(function, backend=request.param, fullgraph=True)
        torch.compiler.reset()


def rows_of(world, seed=0):
    return [batch(seed, rank, shape=(6, 6)) for rank in range(world.size)]


def test_every_collective(world, prepare):
    rank, size, group = world.rank, world.size, dist.group.WORLD
    sent, received = [1, 2, 3][:size], [rank + 1] * size

    def collectives(own):
        results = {
            "sum": functional.all_reduce(own, "sum", group),
            "avg": functional.all_reduce(own, "avg", group),
            "max": functional.all_reduce(own.t(), "max", group),
            "broadcast": functional.broadcast(own, 1, group),
            "rows": functional.all_gather_single(own, 0, group),
            "columns": functional.all_gather_single(own, 1, group),
            "scattered": functional.reduce_scatter_single(own, "sum", 1, group),
            "exchanged": functional.all_to_all_single(own[: sum(sent)], received, sent, group),
        }
        pair = [own, own[:, :2] * 2]
        coalesced = {
            "sums": functional.all_reduce_coalesced(pair, "sum", group),
            "gathers": functional.all_gather_single_coalesced(pair, group),
            "scatters": functional.reduce_scatter_single_coalesced(pair, "sum", [0, 0], group),
        }
        results |= {name: torch.cat(parts, 1) for name, parts in coalesced.items()}
        return {name: result + 1 for name, result in results.items()}

    run = prepare(collectives)
    for seed in range(2):
        rows = rows_of(world, seed)
        pairs = [torch.cat([own, own[:, :2] * 2], 1) for own in rows]
        expected = {
            "sum": sum(rows),
            "avg": sum(rows) / size,
            "max": torch.stack(rows).amax(0).t(),
            "broadcast": rows[1],
            "rows": torch.cat(rows),
            "columns": torch.cat(rows, 1),
            "scattered": sum(rows).chunk(size, 1)[rank],
            "exchanged": torch.cat([own[: sum(sent)].split(sent)[rank] for own in rows]),
            "sums": sum(pairs),
            "gathers": torch.cat(pairs),
            "scatters": sum(pairs).chunk(size)[rank],
        }
        own = rows[rank].clone()
        assert_close(run(own), {name: value + 1 for name, value in expected.items()})
        assert torch.equal(own, rows[rank])


def test_gradients(world, prepare):
    group, share = dist.group.WORLD, [6 // world.size] * world.size

    def loss(own, weight):
        gathered = functional.all_gather_single_autograd(own.sin(), 0, group)
        scattered = functional.reduce_scatter_single_autograd(gathered * weight, "sum", 0, group)
        exchanged = functional.all_to_all_single_autograd(scattered.cos(), share, share, group)
        return (exchanged * weight).sum()

    own = rows_of(world)[world.rank].requires_grad_()
    prepare(loss)(own, batch(world.rank, shape=(6,))).backward()

    rows = [own.requires_grad_() for own in rows_of(world)]
    factors = [batch(rank, shape=(6,)) for rank in range(world.size)]
    sent = [(own.sin() * sum(factors)).cos().split(share) for own in rows]
    sum(
        (parts[rank] * factors[rank]).sum() for parts in sent for rank in range(world.size)
    ).backward()
    assert_close(own.grad, rows[world.rank].grad)


def test_ordinary_calls_in_a_function(world, prepare):
    """The compiler turns them into functional ones."""

    def calls(own):
        total, gathered = own * 2, own.new_empty(6 * world.size, 6)
        dist.all_reduce(total)
        dist.all_gather_single(gathered, own + total)
        return gathered - 1

    rows = rows_of(world)
    expected = torch.cat([own + 2 * sum(rows) for own in rows]) - 1
    assert_close(prepare(calls)(rows[world.rank]), expected)


class OnlyCompiled(nn.Sequential):
    """Torch would leave a model of its own classes uncompiled."""

    def forward(self, rows):
        assert torch.compiler.is_compiling()
        return super().forward(rows)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_compiled_ddp(world, default_group, compiler):
    widths = (5, 400, 400, 400, 2)  # The graph is cut between buckets.
    model = DistributedDataParallel(OnlyCompiled(*mlp(world.rank, widths)), bucket_cap_mb=1)
    train(torch.compile(model, backend=compiler), [world.rank])
    torch.compiler.reset()
    assert_same_weights(model, train(mlp(0, widths), range(world.size)))
