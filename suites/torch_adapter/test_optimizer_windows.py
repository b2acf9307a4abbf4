"""Which backward passes one reduction covers."""

import pytest
import torch
from torch import nn

from hvdlib.torch import Average, Sum
from torch_adapter.reference import (
    assert_same_training,
    loss_of,
    mlp,
    one_weight,
    sgd,
)

pytestmark = [pytest.mark.ranks(3), pytest.mark.usefixtures("hvd", "small_buckets")]
both_ops = pytest.mark.parametrize("op", [Average, Sum], ids=["average", "sum"])


@both_ops
@pytest.mark.parametrize("passes", [1, 3])
def test_passes_under_no_sync_stay_local_until_the_next(world, op, passes):
    weight, optimizer = one_weight(1, op=op, backward_passes_per_step=passes)
    model = nn.ParameterList([])
    model._parameters["weight"] = weight
    for _ in range(2):
        with optimizer.no_sync():
            for _ in range(world.rank):  # a saliency map, which is thrown away
                weight.sum().backward()
            model.zero_grad()
            for _ in range(2):
                (weight * world.rank).sum().backward()
            assert weight.grad.item() == 2 * world.rank
        weight.grad.clamp_(max=2)
        (weight * (4 / 3 if op == Sum else 2 / 3)).sum().backward()
        assert weight.grad.item() == pytest.approx(8 if op == Sum else 2)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("through", ["grad", "data"])
@pytest.mark.parametrize("story", ["short", "short, synchronized", "full", "no_sync", "unchanged"])
def test_changing_the_gradients_of_a_short_window_warns_once(world, recwarn, story, through):
    weight, optimizer = one_weight(3, backward_passes_per_step=1 if story == "full" else 2)
    weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad.mul_(2)))
    for _ in range(3):
        with optimizer.no_sync() if story == "no_sync" else torch.enable_grad():
            weight.sum().backward()
        if "synchronized" in story:
            optimizer.synchronize()
        if story != "unchanged":
            (weight.grad if through == "grad" else weight.grad.data).mul_(0.5)
        optimizer.step()
        optimizer.zero_grad()
    warned = [w.filename for w in recwarn if "before they were reduced" in str(w.message)]
    assert warned == [__file__] * (story == "short")


def test_clearing_part_of_a_model_leaves_the_window_open(world):
    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), backward_passes_per_step=2)
        for part in range(2):
            model[4].zero_grad()
            run.loss(loss_of(model), part).backward()
        run.record(*(parameter.grad for parameter in model.parameters()))
        optimizer.step()

    assert_same_training(world, program)


@both_ops
def test_a_window_starts_anew_when_the_program_sets_the_gradients_to_none(world, op):
    weight, optimizer = one_weight(1, op=op, backward_passes_per_step=2)
    weight.sum().backward()
    weight.grad = None
    for _ in range(2):
        (weight * world.rank).sum().backward()
    assert weight.grad.item() == (6 if op == Sum else 2)
    optimizer.step()
