"""The optimizer as an object, and its place in a changing job."""

import copy
import gc
import inspect
import re
import weakref

import pytest
import torch
from torch import nn

import hvdlib
from hvdlib._core.harness_api import pending_operations
from hvdlib.torch import Average, DistributedOptimizer, Sum
from torch_adapter.reference import (
    STEPS,
    OnRanks,
    assert_same_training,
    batch,
    error,
    loss_of,
    mlp,
    plain_training,
    sgd,
)

pytestmark = [pytest.mark.ranks(3), pytest.mark.usefixtures("small_buckets")]


@pytest.mark.ranks(1)
def test_it_has_horovods_signature_and_the_optimizers_class():
    assert list(inspect.signature(DistributedOptimizer).parameters) == [
        *("optimizer", "named_parameters", "compression", "backward_passes_per_step", "op"),
        *("gradient_predivide_factor", "num_groups", "groups", "sparse_as_dense", "process_set"),
    ]
    plain = torch.optim.Adam(mlp().parameters())
    optimizer = DistributedOptimizer(DistributedOptimizer(plain))
    assert optimizer is not plain
    assert isinstance(optimizer, torch.optim.Adam)
    assert type(optimizer).__name__ == "Adam"
    assert optimizer.param_groups is plain.param_groups
    with pytest.raises(hvdlib.HorovodInternalError, match="init"):
        optimizer.step()
    with pytest.warns(DeprecationWarning, match="num_groups"):
        DistributedOptimizer(plain, num_groups=2)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda a, b: {"named_parameters": [a, b]}, "tuples"),
        (lambda a, b: {"named_parameters": [("x", a), ("x", b)]}, "repeats"),
        (lambda a, b: {"named_parameters": [("x", a)]}, "no name for the optimizer's parameter 1"),
        (lambda a, b: {"groups": [[a], [a, b]]}, "more than once"),
        (lambda a, b: {"groups": [a, b]}, "list of lists of variables"),
        (lambda a, b: {"groups": -1}, "count"),
        (lambda a, b: {"backward_passes_per_step": 0}, "positive"),
        (lambda a, b: {"gradient_predivide_factor": 2, "op": Sum}, "op=Average"),
        (lambda a, b: {"gradient_predivide_factor": 0}, "positive"),
        (lambda a, b: {"op": 9}, "op must be"),
        (lambda a, b: {"process_set": [0]}, "ProcessSet"),
    ],
)
def test_bad_arguments(options, message):
    parameters = list(nn.Linear(2, 2).parameters())
    with pytest.raises(ValueError, match=message):
        DistributedOptimizer(sgd(parameters), **options(*parameters))


def test_step_hooks_run_once_and_see_reduced_gradients(hvd, world):
    weight, seen = torch.zeros(1, requires_grad=True), []
    optimizer = DistributedOptimizer(sgd([weight]), op=Sum)
    optimizer.register_step_pre_hook(lambda *_: seen.append(weight.grad.item()))
    optimizer.load_state_dict(optimizer.state_dict())
    weight.grad = torch.ones(1)
    optimizer.step()
    assert seen == [3]


def test_only_the_last_pass_of_a_window_communicates(hvd, world):
    weight = torch.zeros(1, requires_grad=True)
    optimizer = DistributedOptimizer(sgd([weight]), op=Sum)
    for passes in (3, 2):
        optimizer.set_backward_passes_per_step(passes)
        optimizer.zero_grad()
        for done in range(1, passes + 1):
            weight.sum().backward()
            assert weight.grad.item() == done * (3 if done == passes else 1)
        optimizer.step()


def test_backward_passes_per_step_can_be_assigned(hvd, world):
    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), backward_passes_per_step=4)
        for passes in (2, 1, 3):
            optimizer.backward_passes_per_step = passes
            assert optimizer.backward_passes_per_step == passes
            optimizer.zero_grad()
            for part in range(passes):
                run.loss(loss_of(model), passes, part).backward()
            run.record(*(parameter.grad for parameter in model.parameters()))
            optimizer.step()

    assert_same_training(world, program)
    with pytest.raises(ValueError, match="positive"):
        DistributedOptimizer(sgd(mlp().parameters())).backward_passes_per_step = 0


def test_buckets_leave_while_backward_is_still_running(hvd, world):
    model, pending = mlp(), []
    optimizer = DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
    OnRanks().train(optimizer, model, loss_of(model))

    def look(_):
        # Nothing can complete while the other ranks are held back.
        pending.extend(pending_operations())
        world.barrier()

    if world.rank == 0:
        model[0].weight.register_hook(look)
    else:
        world.barrier()
    OnRanks().train(optimizer, model, loss_of(model), [0])
    assert world.rank != 0 or "bucket 0: 4.bias to" in pending[0]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_shared_memory_is_allocated_once_and_large_gradients_stay_where_they_are(
    hvd, world, monkeypatch, set_to_none
):
    model, allocated, born_at = mlp(), [], {}

    def allocate(count):
        allocated.append(hvdlib.empty(count, "uint8"))
        return allocated[-1]

    monkeypatch.setattr("hvdlib.torch._optimizer.buckets.shared_bytes", allocate)
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda p: born_at.update({p: p.grad.data_ptr()})
        )
    optimizer, counts = DistributedOptimizer(sgd(model.parameters())), []
    for step in STEPS:
        optimizer.zero_grad(set_to_none=set_to_none)
        error(model, world.rank, step).backward()
        optimizer.step()
        counts.append(len(allocated))
    assert set(counts) == {counts[0]} != {0}
    for layer in (model[0], model[2]):
        assert layer.weight.grad.data_ptr() == born_at[layer.weight]


def test_a_large_gradient_that_shares_memory_is_not_reduced_where_it_lies(hvd, world):
    """Autograd gives both offsets views of one gradient, which the first layer then needs too."""

    def program(run):
        model = mlp(0, (5, 40, 40))
        model.offsets = nn.ParameterList(torch.zeros(160, dtype=torch.float64) for _ in range(2))

        def loss(*key):
            hidden = model[0](batch(*key))
            for offset in model.offsets:
                hidden = hidden + offset.view(4, 40)
            return model[2](hidden).square().mean()

        run.train(run.wrap(sgd(model.parameters()), op=Sum), model, loss)

    assert_same_training(world, program)


def test_a_large_gradient_that_a_hook_keeps_stays_local(hvd, world):
    model, alone, kept = mlp(), mlp(), []
    model[2].weight.register_post_accumulate_grad_hook(lambda p: kept.append(p.grad))
    optimizer = DistributedOptimizer(sgd(model.parameters()))
    for step in STEPS:
        for module in (model, alone):
            module.zero_grad()
            error(module, world.rank, step).backward()
        optimizer.synchronize()
        assert torch.equal(kept[-1], alone[2].weight.grad)
        assert not torch.equal(kept[-1], model[2].weight.grad)


def test_gradients_that_are_kept_every_step_pin_no_shared_memory(hvd, world, monkeypatch):
    allocated = []

    def allocate(count):
        allocated.append(count)
        return hvdlib.empty(count, "uint8")

    def program(run):
        model, kept, counts = mlp(), [], []
        optimizer = run.wrap(sgd(model.parameters()))
        for step in range(6):
            run.train(optimizer, model, loss_of(model), [step])
            kept.append(model[4].bias.grad.detach())
            counts.append(len(allocated))
        run.record(*kept)
        assert counts[-1] == counts[0]

    monkeypatch.setattr("hvdlib.torch._optimizer.buckets.shared_bytes", allocate)
    assert_same_training(world, program)


def test_a_copy_trains_the_copied_model_even_if_one_rank_makes_more(hvd, world):
    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), model.named_parameters())
        run.train(optimizer, model, loss_of(model))
        model, optimizer = copy.deepcopy((model, optimizer))
        run.train(optimizer, model, loss_of(model))
        if world.rank == 0:
            copy.deepcopy(optimizer)
        run.train(optimizer, model, loss_of(model))

    assert_same_training(world, program)


def test_a_dropped_optimizer_frees_everything_and_leaves_the_model_local(hvd, world):
    gc.disable()
    try:
        model = mlp()
        optimizer = DistributedOptimizer(sgd(model.parameters()))
        OnRanks().train(optimizer, model, loss_of(model))
        del optimizer
        for _ in range(world.rank):
            error(model, 0).backward()
        weight = weakref.ref(model[0].weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_it_may_be_made_before_init_and_outlives_a_restart(start, world):
    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()))
        for _ in range(2):
            hvdlib.shutdown()
            start()
            run.train(optimizer, model, loss_of(model))

    assert_same_training(world, program)


def test_ranks_outside_the_process_set_train_alone(hvd, world):
    ends = hvd.add_process_set([0, 2])
    assert_same_training(world, lambda run: plain_training(run, process_set=ends), ranks=[0, 2])
    hvd.remove_process_set(ends)


def test_one_pass_reaches_optimizers_of_overlapping_sets(hvd, world):
    sets = [hvd.add_process_set(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
    weights = [torch.zeros(1, requires_grad=True) for _ in sets]
    optimizers = [
        DistributedOptimizer(torch.optim.SGD([weight], lr=1), op=Sum, process_set=members)
        for weight, members in zip(weights, sets, strict=True)
    ]
    sum(weights[(world.rank + i) % 3] * 10**world.rank for i in range(3)).backward()
    expected = [[11, 1, 101], [11, 110, 10], [100, 110, 101]][world.rank]
    assert [weight.grad.item() for weight in weights] == expected
    for optimizer, members in zip(optimizers, sets, strict=True):
        optimizer.step()
        hvd.remove_process_set(members)


def test_ranks_that_run_out_of_data_join(hvd, world):
    """Rank 0 has no batch at all in the first epoch, and rank 1 misses the second model's start."""

    def program(run):
        model = nn.ModuleList([mlp(0), mlp(1)])
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.1))
        for batches in ([0, 1, 3], [2, 1, 3]):

            def loss(rank, step, batches=batches):
                return error(model[step % 2], rank, step) * (step < batches[rank])

            on_ranks = isinstance(run, OnRanks)
            for step in range(batches[world.rank] if on_ranks else 3):
                optimizer.zero_grad()
                run.loss(loss, step).backward()
                optimizer.step()
            if on_ranks:
                hvd.join()
                hvd.broadcast_parameters(model.state_dict(), 2)
            run.record(model)

    assert_same_training(world, program)


@pytest.mark.parametrize("op", [Average, Sum], ids=["average", "sum"])
@pytest.mark.parametrize("again", ["second pass", "assignment"])
def test_totals_that_are_reduced_again_after_peers_have_joined(hvd, world, op, again):
    def program(run):
        model, on_ranks = mlp(), isinstance(run, OnRanks)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.1), op=op)
        for batches in ([1, 2, 4], [3, 0, 4]):

            def loss(rank, step, part, batches=batches):
                return error(model, rank, step, part) * (step < batches[rank])

            for step in range(batches[world.rank] if on_ranks else 4):
                optimizer.zero_grad()
                run.loss(loss, step, 0).backward()
                if again == "second pass":
                    run.loss(loss, step, 1).backward()
                else:
                    for parameter in model.parameters():
                        parameter.grad = parameter.grad.clamp(-0.5, 0.5)
                optimizer.step()
            if on_ranks:
                hvd.join()
                hvd.broadcast_parameters(model.state_dict(), 2)
            run.record(model)

    assert_same_training(world, program)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    "name", ["_C._current_autograd_node", "_C._storage_Use_Count", "amp.GradScaler._unscale_grads_"]
)
def test_a_missing_part_of_torch_is_named_with_the_version(monkeypatch, name):
    monkeypatch.delattr(f"torch.{name}")
    with pytest.raises(ImportError, match=re.escape(f"{name}, which torch {torch.__version__}")):
        DistributedOptimizer(sgd(mlp().parameters()))
