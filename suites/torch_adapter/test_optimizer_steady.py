"""Steady steps exchange no reports, and one rank may depart from them at any time."""

import contextlib
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

from hvdlib import _native
from hvdlib._core.dispatch import Caller
from hvdlib._core.replica_check import CYCLE_STEPS
from hvdlib._core.runtime import current_runtime
from hvdlib.torch import Average, Compression, DistributedOptimizer, Sum
from torch_adapter.reference import (
    OnRanks,
    assert_same_training,
    batch,
    error,
    loss_of,
    mlp,
    sgd,
    unrelated_loss,
)

pytestmark = [pytest.mark.ranks(3), pytest.mark.usefixtures("hvd")]

SYNC = "optimizers: end of backward(), synchronize() or step()"
# Rank 1 departs in these steps. There are steady ones before, between and after.
ODD_STEPS, STEPS = (8, 11, 12), range(16)


@pytest.fixture(params=["one bucket", "early buckets", "early but on rank 1"])
def buckets(request, world, monkeypatch):
    if request.param != "one bucket":
        request.getfixturevalue("small_buckets")
    overlaps = {"one bucket": False, "early buckets": True}.get(request.param, world.rank != 1)
    monkeypatch.setattr("hvdlib.torch._optimizer.reducer.can_overlap", lambda *_: overlaps)


@pytest.fixture
def calls(monkeypatch):
    """The name of each collective of the optimizer's, or "bucket"."""
    names = []

    def note(owner, function, name_at):
        call = getattr(owner, function)

        def listed(*args, **kwargs):
            result = call(*args, **kwargs)
            if result is not None:
                name = ", bucket " if name_at is None else args[name_at]
                names.append("bucket" if ", bucket " in str(name) else name)
            return result

        monkeypatch.setattr(owner, function, listed)

    note(Caller, "call", 4)
    note(_native, "sum_and_count", 2)
    note(_native.SteadyGradients, "launch", None)
    return names


def assert_steady(calls):
    """The sync at the end of the pass is awaited with the buckets, and step() has its own."""
    assert calls[-2:] == [SYNC, SYNC]
    assert set(calls[:-2]) == {"bucket"}


@pytest.mark.usefixtures("buckets")
@pytest.mark.parametrize(
    "loop", ["plain", "module", "zeros", "clip", "accumulate", "frozen", "compressed", "sum"]
)
def test_the_collectives_of_a_steady_step(world, calls, loop):
    model = mlp()
    model[0].requires_grad_(loop != "frozen")
    options = {
        "accumulate": {"backward_passes_per_step": 2},
        "compressed": {"compression": Compression.fp16},
        "sum": {"op": Sum},
    }.get(loop, {})
    optimizer = DistributedOptimizer(sgd(model.parameters()), **options)
    for step in range(6):
        calls.clear()
        (model if loop == "module" else optimizer).zero_grad(set_to_none=loop != "zeros")
        for part in range(optimizer.backward_passes_per_step):
            error(model, world.rank, step, part).backward()
        if loop == "clip":
            clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        if step:  # The first makes the plan.
            assert_steady(calls)


def test_the_replica_check_of_equal_ranks_adds_no_collective(world, calls):
    model = mlp()
    optimizer = DistributedOptimizer(sgd(model.parameters()))
    OnRanks().train(optimizer, model, loss_of(model), [0])
    calls.clear()
    OnRanks().train(optimizer, model, loss_of(model), range(CYCLE_STEPS + 1))
    assert calls == ["bucket", SYNC, SYNC] * (CYCLE_STEPS + 1)


def test_one_sync_serves_all_steady_optimizers(world, calls):
    model = mlp()
    optimizers = [DistributedOptimizer(sgd(part.parameters())) for part in (model[0], model[1:])]
    for step in range(3):
        model.zero_grad()
        calls.clear()
        error(model, world.rank, step).backward()
        assert step == 0 or calls == ["bucket", "bucket", SYNC]
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize("cores_each", [0.5, 1, 2])
def test_buckets_leave_during_backward_only_if_a_core_is_spare(
    world, calls, monkeypatch, cores_each
):
    for name in ("BUCKET_BYTES", "LATE_BUCKET_BYTES"):
        monkeypatch.setattr(f"hvdlib.torch._optimizer.buckets.{name}", 256)
    runtime = current_runtime()
    monkeypatch.setattr(runtime, "job", replace(runtime.job, cores_each=cores_each))
    model, launched = mlp(), []
    model[0].weight.register_hook(lambda _: launched.append("bucket" in calls))
    optimizer = DistributedOptimizer(sgd(model.parameters()))
    for step in range(3):
        calls.clear()
        OnRanks().train(optimizer, model, loss_of(model), [step])
    assert launched == [False, cores_each > 1, cores_each > 1]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.spare = (mlp(seed, (5, 8, 5)) for seed in range(3))
        self.table = nn.Parameter(batch(0, shape=(9, 5)))

    def forward(self, inputs):
        return self.second(self.first(inputs)) + self.table[:4]


def in_checkpoints(model, inputs):
    hidden = inputs.requires_grad_()
    for part in (model.first, model.second, model.first):
        hidden = checkpoint(part, hidden, use_reentrant=True)
    return hidden + model.table[:4]


def with_a_penalty(model, inputs):
    outputs = model(inputs)
    slopes = torch.autograd.grad(outputs.sum(), list(model.first.parameters()), create_graph=True)
    return outputs + sum(slope.square().mean() for slope in slopes)


def with_a_sparse_table(model, inputs):
    rows = nn.functional.embedding(torch.arange(4), model.table, sparse=True)
    return model.second(model.first(inputs)) + rows


def with_shared_gradients(model, inputs):
    """Autograd makes both views of one tensor."""
    biases = model.first[2].bias.view(1, 5) + model.second[2].bias.view(1, 5)
    weights = model.first[2].weight + model.second[2].weight
    hidden = model.first[:2](inputs) + model.second[:2](inputs)
    return (hidden @ weights.T + model.table[:4])[:1] + biases


FORWARDS = {
    "skips the first layers": lambda m, x: m.second(x) + m.table[:4],
    "skips the last layers": lambda m, x: m.first(x),
    "uses a parameter outside the plan": lambda m, x: m.spare(m(x)),
    "uses only such parameters": lambda m, x: m.spare(x),
    "has another order": lambda m, x: m.first(m.second(x + m.table[:4])),
    "misses the model": lambda m, x: unrelated_loss(),
    "reuses a layer": in_checkpoints,
    "calls autograd.grad": with_a_penalty,
    "has a sparse gradient": with_a_sparse_table,
    "has gradients that share memory": with_shared_gradients,
}


def train(run, calls, op, step_of):
    """`step_of(model, optimizer, step)` makes a step's gradients."""
    model = Model()
    optimizer = run.wrap(sgd(model.parameters()), model.named_parameters(), op=op)
    for step in STEPS:
        calls.clear()
        optimizer.zero_grad()
        step_of(model, optimizer, step)
        optimizer.step()
        run.record(model, *(parameter.grad for parameter in model.parameters()))
        # A parameter that has entered the plan stays in it, and then makes each step unusual.
        is_back = step == STEPS[-1] and not optimizer.state.get(model.spare[0].bias)
        if isinstance(run, OnRanks) and (step == ODD_STEPS[0] - 1 or is_back):
            assert_steady(calls)


@pytest.mark.usefixtures("buckets")
@pytest.mark.parametrize("how", FORWARDS)
def test_one_ranks_pass_is_unusual(world, calls, how):
    def program(run):
        def loss(rank, model, step):
            is_odd = rank == 1 and step in ODD_STEPS
            return error((lambda x: FORWARDS[how](model, x)) if is_odd else model, rank, step)

        train(run, calls, Average, lambda m, _, step: run.loss(loss, m, step).backward())

    assert_same_training(world, program)


ACTIONS = [
    "adds a local pass",
    "adds a second pass",
    "keeps its pass local",
    "zeroes in place",
    "fills in a gradient first",
    "fills in a gradient from a hook",
    "freezes a layer",
    "creates a graph",
    "waits in a collective",
]


@pytest.mark.usefixtures("buckets")
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph=True")
@pytest.mark.parametrize("how", ACTIONS)
def test_one_rank_makes_its_gradients_in_another_way(world, hvd, calls, how):
    def odd_step(model, optimizer, step):
        """In one process, `optimizer` is None, and the other ranks' gradients come later."""
        early = model.first[0].weight
        local = optimizer.no_sync if optimizer else contextlib.nullcontext

        def fill(*_):
            early.grad = torch.ones_like(early)

        model.second.requires_grad_(how != "freezes a layer")
        if how == "adds a local pass":
            with local():
                error(model, 1, step, 1).backward()
        elif how == "zeroes in place":
            for parameter in [model.table, *model.first.parameters(), *model.second.parameters()]:
                parameter.grad = torch.zeros_like(parameter)
        elif how == "fills in a gradient first":
            fill()
        hook = model.first[2].weight.register_hook(fill if "hook" in how else lambda _: None)
        with local() if how == "keeps its pass local" else contextlib.nullcontext():
            if how != "waits in a collective":
                error(model, 1, step).backward(create_graph=how == "creates a graph")
        hook.remove()
        if how == "adds a second pass":
            error(model, 1, step, 1).backward()
        model.second.requires_grad_(True)

    def on_ranks(model, optimizer, step):
        if world.rank == 1 and step in ODD_STEPS:
            odd_step(model, optimizer, step)
        else:
            error(model, world.rank, step).backward()
        if step in ODD_STEPS and how == "waits in a collective":
            assert hvd.allreduce(torch.ones(()), op=Sum) == world.size

    def in_one_process(model, _, step):
        if step in ODD_STEPS:
            odd_step(model, None, step)
        for rank in range(world.size):
            if rank != 1 or step not in ODD_STEPS:
                error(model, rank, step).backward()

    def program(run):
        train(run, calls, Sum, on_ranks if isinstance(run, OnRanks) else in_one_process)

    assert_same_training(world, program)


@pytest.mark.usefixtures("buckets")
@pytest.mark.parametrize("name", ["table", "first.0.bias"])
@pytest.mark.parametrize("through", ["grad", "data", "numpy", "assignment", "none"])
def test_one_rank_changes_one_reduced_gradient(world, calls, name, through):
    def program(run):
        def step_of(model, _, step):
            run.loss(loss_of(model), step).backward()
            parameter, on_ranks = model.get_parameter(name), isinstance(run, OnRanks)
            if step not in ODD_STEPS or (on_ranks and world.rank != 1):
                return
            factor = 0.0 if through == "none" else 4.0
            if not on_ranks:
                parameter.grad *= (factor + world.size - 1) / world.size
            elif through == "numpy":
                parameter.grad.numpy()[...] *= factor
            elif through in ("grad", "data"):
                (parameter.grad if through == "grad" else parameter.grad.data).mul_(factor)
            else:
                parameter.grad = parameter.grad * factor if factor else None

        train(run, calls, Average, step_of)

    assert_same_training(world, program)


@pytest.mark.usefixtures("buckets")
def test_gradients_that_one_ranks_hook_keeps_stay_local(world):
    model, kept = mlp(), []
    optimizer = DistributedOptimizer(sgd(model.parameters()))
    OnRanks().train(optimizer, model, loss_of(model))
    for parameter in model.parameters() if world.rank == 1 else ():
        parameter.register_post_accumulate_grad_hook(
            lambda p: kept.append((p.grad, p.grad.clone()))
        )
    OnRanks().train(optimizer, model, loss_of(model))
    assert all(torch.equal(*pair) for pair in kept)


@pytest.mark.usefixtures("buckets")
def test_one_rank_joins_and_comes_back(world, hvd, calls):
    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()))

        def loss(rank, step):
            return error(model, rank, step) * (rank != 1 or step < 6)

        for _ in range(2):
            for step in range(6 if world.rank == 1 and isinstance(run, OnRanks) else 9):
                calls.clear()
                optimizer.zero_grad()
                run.loss(loss, step).backward()
                optimizer.step()
                if isinstance(run, OnRanks) and step >= 4:
                    assert_steady(calls)
            if isinstance(run, OnRanks):
                hvd.join()
            run.record(model)

    assert_same_training(world, program)


@pytest.mark.usefixtures("buckets")
@pytest.mark.parametrize("how", ["cast", "memory format", "frozen, cast", "removed", "added"])
def test_one_rank_changes_its_parameters(world, hvd, how):
    model = mlp()
    model.frozen = nn.Parameter(torch.zeros(3), requires_grad=False)
    optimizer = DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
    OnRanks().train(optimizer, model, loss_of(model), STEPS)
    optimizer.zero_grad()
    is_cast = world.rank == 1 and how == "cast"
    if world.rank == 1:
        weight = model[2].weight
        if how == "cast":
            model[:].float()
        elif how == "memory format":
            weight.data = weight.data.T.contiguous().T
        elif how == "frozen, cast":
            model.frozen.data = model.frozen.data.double()
        elif how == "removed":
            optimizer.param_groups[0]["params"].pop(1)
        else:
            optimizer.add_param_group({"params": [nn.Parameter(torch.zeros(1))]})
    with pytest.raises(hvd.MismatchError, match="disagree about an optimizer's parameters"):
        error(model, 0, dtype=torch.float32 if is_cast else torch.float64).backward()
    assert hvd.allreduce(torch.ones(()), op=Sum) == world.size


@pytest.mark.usefixtures("buckets")
def test_all_ranks_change_their_parameters(world):
    def program(run):
        model = mlp()
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.1))
        for _ in range(3):
            run.train(optimizer, model, loss_of(model))
            assert all(p.grad.stride() == p.stride() for p in model.parameters())
            for weight in (model[2].weight, model[4].weight):
                data = weight.data
                weight.data = data.T.contiguous().T if data.is_contiguous() else data.contiguous()

    assert_same_training(world, program)


@pytest.mark.usefixtures("buckets")
def test_one_ranks_pass_raises(world, hvd, monkeypatch):
    monkeypatch.setattr("hvdlib.torch._optimizer.buckets.BUCKET_BYTES", 256)

    def explode(_):
        raise MemoryError

    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()))
        run.train(optimizer, model, loss_of(model), STEPS)
        if isinstance(run, OnRanks):
            optimizer.zero_grad()
            hidden = model[0](batch(0))
            if world.rank == 1:
                hidden.register_hook(explode)
            with pytest.raises(MemoryError if world.rank == 1 else hvd.HorovodInternalError):
                model[1:](hidden).sum().backward()
        run.train(optimizer, model, loss_of(model))

    assert_same_training(world, program)


@pytest.mark.usefixtures("buckets")
@pytest.mark.parametrize("what", ["weight", "learning rate"])
def test_one_rank_diverges(world, hvd, what):
    model = mlp()
    optimizer = DistributedOptimizer(sgd(model.parameters()))
    OnRanks().train(optimizer, model, loss_of(model), STEPS)
    if world.rank == 1 and what == "weight":
        model[0].weight.data[0, 0] += 100
    elif world.rank == 1:
        optimizer.param_groups[0]["lr"] /= 2
    with pytest.raises(hvd.DivergenceError, match=what):
        OnRanks().train(optimizer, model, loss_of(model), range(CYCLE_STEPS))
