"""An optimizer follows its parameters, which pair by name or by position."""

import copy

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

from hvdlib.torch import Average, DistributedOptimizer, Sum
from torch_adapter.reference import (
    STEPS,
    OnRanks,
    assert_same_training,
    loss_of,
    mlp,
    one_weight,
    sgd,
)

pytestmark = [pytest.mark.ranks(3), pytest.mark.usefixtures("hvd", "small_buckets")]
both_ops = pytest.mark.parametrize("op", [Average, Sum], ids=["average", "sum"])


def test_optimizers_that_share_a_parameter_but_not_their_op(world):
    weight, first = one_weight(1, op=Sum)
    second = DistributedOptimizer(torch.optim.SGD([weight]))
    with pytest.raises(ValueError, match="differ in op or process_set"):
        first.step()
    second.detach()
    weight.sum().backward()
    assert weight.grad.item() == 3


@both_ops
@pytest.mark.parametrize("how", ["cast", "swapped cast", "swapped load", "replaced", "unannounced"])
def test_parameters_that_are_cast_or_swapped(world, op, how, request):
    request.addfinalizer(lambda: torch.__future__.set_swap_module_params_on_conversion(False))

    def program(run):
        torch.__future__.set_swap_module_params_on_conversion("swapped" in how)
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters(), momentum=0), op=op)
        for step in STEPS:
            run.loss(loss_of(model), step).backward()
            clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            run.record(model)
            if "cast" in how:
                model.float().double()
            elif "load" in how:
                model.load_state_dict(copy.deepcopy(model.state_dict()))
            elif how == "replaced":
                model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
                optimizer.param_groups[0]["params"] = list(model.parameters())
            else:  # as by a program that imported the function before hvdlib
                swap = getattr(torch.utils.swap_tensors, "__wrapped__", torch.utils.swap_tensors)
                swap(model[0].weight, copy.deepcopy(model[0].weight))
            (model if "swapped" in how else optimizer).zero_grad()

    assert_same_training(world, program, tolerance=1e-6)


def test_named_parameters_match_by_name_in_any_order(hvd, world):
    def program(run):
        model = mlp(0, (5, 5, 5, 5))
        model[4].weight = model[0].weight
        named = list(model.named_parameters(remove_duplicate=False))
        named = named[world.rank :] + named[: world.rank]
        parameters = list(dict.fromkeys(parameter for _, parameter in named))
        run.train(run.wrap(sgd(parameters), named), model, loss_of(model))

    assert_same_training(world, program)


def test_unnamed_parameters_in_different_orders_are_an_error(hvd, world):
    model = mlp(0, (5, 5, 5))
    weights = [model[0].weight, model[2].weight][:: -1 if world.rank else 1]
    with pytest.raises(hvd.DivergenceError, match="named_parameters was not given"):
        OnRanks().train(DistributedOptimizer(sgd(weights)), model, loss_of(model))


def test_after_detach_one_rank_trains_alone(hvd, world):
    model, alone = mlp(), mlp()
    optimizer, plain = DistributedOptimizer(sgd(model.parameters())), sgd(alone.parameters())
    if world.rank == 0:
        optimizer.detach()
        optimizer.detach()
        optimizer.add_param_group({"params": [torch.zeros(1, requires_grad=True)]})
        for module, its_optimizer in ((model, optimizer), (alone, plain)):
            OnRanks().train(its_optimizer, module, loss_of(module))
        optimizer.synchronize()
        torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=0)
    hvd.barrier()


def test_a_copy_on_one_rank_before_the_first_step(world):
    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()))
        kept = [copy.deepcopy(optimizer) for _ in range(world.rank)]
        run.train(optimizer, model, loss_of(model))
        del kept

    assert_same_training(world, program)


def test_an_older_optimizer_is_reached_while_a_newer_one_reduces_what_was_its(world):
    def program(run):
        model = mlp(0, (5, 7, 6, 6, 6))
        older = run.wrap(sgd(model.parameters()))
        run.train(older, model, loss_of(model))
        newer = run.wrap(sgd(model[2:].parameters()))
        for step in STEPS:
            model[0].requires_grad_(step > 1)
            model.zero_grad()
            run.loss(loss_of(model), step).backward()
            newer.step()
            run.record(model)

    assert_same_training(world, program)
