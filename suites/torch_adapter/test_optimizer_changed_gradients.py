"""Whatever each rank leaves in `.grad`, all ranks step on the same, correctly reduced gradient."""

import io
import threading
import warnings

import pytest
import torch
from torch import nn

from hvdlib.torch import Average, DistributedOptimizer, Max, Sum
from torch_adapter.reference import (
    STEPS,
    assert_same_training,
    error,
    loss_of,
    mlp,
    one_weight,
    sgd,
    unrelated_loss,
)

pytestmark = [pytest.mark.ranks(3), pytest.mark.usefixtures("hvd", "small_buckets")]
both_ops = pytest.mark.parametrize("op", [Average, Sum], ids=["average", "sum"])
# The suite's limits make the second large.
both_sizes = pytest.mark.parametrize("size", [3, 1000], ids=["small", "large"])

WRITES = {
    "copy_": lambda p, values: p.grad.copy_(values),
    "data": lambda p, values: p.grad.data.copy_(values),
    "rebound data": lambda p, values: setattr(p.grad, "data", values),
    "numpy": lambda p, values: p.grad.numpy().__setitem__(..., values.numpy()),
    "dlpack": lambda p, values: torch.from_dlpack(p.grad).copy_(values),
    "assign": lambda p, values: setattr(p, "grad", values),
}
every_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


@both_sizes
@every_write
def test_a_change_to_the_last_element_on_one_rank(world, size, write):
    weight, optimizer = one_weight(size)
    for set_to_none in (True, False, False):
        optimizer.zero_grad(set_to_none)
        weight.sum().backward()
        if world.rank == 2:
            write(weight, torch.tensor([1.0] * (size - 1) + [4.0]))
        optimizer.step()
    assert weight.tolist() == [-3] * (size - 1) + [-6]


@both_sizes
@pytest.mark.parametrize("alias", [torch.Tensor.numpy, torch.from_dlpack], ids=["numpy", "dlpack"])
def test_a_change_through_an_alias_from_an_earlier_step(world, size, alias):
    weight, optimizer = one_weight(size)
    weight.sum().backward()
    kept = alias(weight.grad)
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        weight.sum().backward()
        kept[-1] += 3 * world.rank
        optimizer.step()
    assert weight.tolist() == [-2] * (size - 1) + [-8]


def test_a_change_to_a_sparse_gradient(world):
    table = nn.Embedding(4, 1, sparse=True, _weight=torch.zeros(4, 1))
    optimizer = DistributedOptimizer(torch.optim.SGD(table.parameters(), lr=1))
    table(torch.tensor([1, 3])).sum().backward()
    table.weight.grad._values().data[-1] += 3 * world.rank
    optimizer.step()
    assert table.weight.flatten().tolist() == pytest.approx([0, -1, 0, -4])


@both_ops
@both_sizes
@every_write
@pytest.mark.parametrize("ending", ["step", "synchronize", "synchronize, clip, step"])
def test_a_gradient_that_is_refilled_with_no_backward_pass(world, op, size, write, ending):
    weight, optimizer = one_weight(size, op=op)
    weight.grad = torch.zeros(size)
    for base in (10.0, 0.0, 0.0, 1.0):
        write(weight, torch.full([size], base + world.rank))
        expected = (base + 1) * (3 if op == Sum else 1)
        if "synchronize" in ending:
            optimizer.synchronize()
        if "clip" in ending:
            weight.grad.mul_(0.5)
            expected /= 2
        if "step" in ending:
            optimizer.step()
        assert weight.grad.tolist() == [expected] * size


@both_ops
@pytest.mark.parametrize("source", ["backward", "hand"])
def test_gradients_that_lie_in_a_buffer_of_the_programs(world, op, source):
    def program(run):
        model = mlp()
        parameters = list(model.parameters())
        flat = torch.zeros(sum(p.numel() for p in parameters), dtype=torch.float64)
        for parameter, part in zip(
            parameters, flat.split([p.numel() for p in parameters]), strict=True
        ):
            parameter.grad = part.view_as(parameter)
        optimizer = run.wrap(sgd(parameters), op=op)
        for step in STEPS:
            loss = run.loss(loss_of(model), step)
            if source == "hand":
                flat.copy_(torch.cat([g.flatten() for g in torch.autograd.grad(loss, parameters)]))
                run.synchronize(optimizer)
            else:
                flat.zero_()
                loss.backward()
            flat.clamp_(-0.1, 0.1)
            optimizer.step()
            run.record(model, flat)

    assert_same_training(world, program)


@both_sizes
def test_assigned_tensors_that_are_reused_shared_or_the_weights_themselves(world, size):
    weights = [torch.ones(size, requires_grad=True) for _ in range(4)]
    optimizer = DistributedOptimizer(torch.optim.SGD(weights, lr=1), op=Sum)
    constant = torch.full([size], 1.0 + world.rank)
    for _ in range(2):
        optimizer.zero_grad()
        weights[0].grad = constant
        weights[1].grad = weights[2].grad = torch.full([size], 2.0 * world.rank)
        weights[3].grad = weights[3].detach()
        optimizer.step()
    assert [set(weight.tolist()) for weight in weights] == [{-11}, {-11}, {-11}, {4}]


@pytest.mark.parametrize("cleared_by", ["optimizer", "module"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_summed_gradients_are_filled_in_after_a_skipped_pass(world, cleared_by, set_to_none):
    model = nn.Linear(1, 1, bias=False)
    optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters()), op=Sum)
    model.weight.sum().backward()
    (optimizer if cleared_by == "optimizer" else model).zero_grad(set_to_none)
    model.weight.grad = torch.full([1, 1], 10.0 * world.rank)
    optimizer.step()
    assert model.weight.grad.item() == 30


@every_write
def test_a_summed_gradient_that_is_halved_between_the_steps_of_two_optimizers(world, write):
    weight, first = one_weight(3, op=Sum)
    second = DistributedOptimizer(torch.optim.SGD([weight], lr=1), op=Sum)
    weight.sum().backward()
    first.step()
    write(weight, weight.grad / 2)
    second.step()
    assert weight.tolist() == [-4.5] * 3


@pytest.mark.parametrize(
    "story",
    [
        "backward step halve step",
        "backward save zero_grad restore step",
        "fill synchronize noise step",
        "fill synchronize halve synchronize",
        "fill step halve step",
        "share backward step noise step",
    ],
)
def test_with_a_sum_an_ambiguous_change_is_an_error_and_training_can_go_on(hvd, world, story):
    weight, optimizer = one_weight(3, op=Sum)
    kept = []
    actions = {
        "backward": lambda: weight.sum().backward(),
        "fill": lambda: setattr(weight, "grad", torch.full([3], 1.0 + world.rank)),
        "halve": lambda: weight.grad.data.mul_(0.5),
        "noise": lambda: weight.grad.add_(world.rank),
        "save": lambda: kept.append(weight.grad.clone()),
        "restore": lambda: setattr(weight, "grad", kept[0]),
        "share": lambda: kept.append(DistributedOptimizer(torch.optim.SGD([weight]), op=Sum)),
    }
    *earlier, last = (actions.get(name) or getattr(optimizer, name) for name in story.split())
    for action in earlier:
        action()
    with pytest.raises(hvd.MismatchError, match=r"parameter 0.*It is ambiguous"):
        last()
    weight.sum().backward()
    assert weight.grad.tolist() == [3] * 3


def test_an_edit_of_a_maximum_is_averaged_and_not_compressed_again(hvd, world):
    weight, optimizer = one_weight(1, op=Max, compression=hvd.Compression.fp16)
    (weight * world.rank).sum().backward()
    assert weight.grad.item() == 2
    weight.grad.mul_(2.0**-41 * (1 + world.rank))
    optimizer.step()
    assert weight.item() == -(2.0**-39)


def test_a_gradient_that_is_changed_between_passes_that_miss_a_rank(hvd, world):
    """Rank 1's second pass goes with the others' first, so they would halve its gradient too."""
    weight, optimizer = one_weight(1)

    def train():
        (unrelated_loss() if world.rank == 1 else weight.sum()).backward()
        if weight.grad is not None:
            weight.grad.mul_(0.5)
        weight.sum().backward()
        optimizer.step()

    with pytest.raises(hvd.MismatchError, match=r"between two backward passes.*missed rank 1"):
        train()


def test_a_model_and_its_gradients_can_be_saved_between_backward_and_step(world):
    model = mlp()
    optimizer = DistributedOptimizer(sgd(model.parameters()))
    error(model, world.rank).backward()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.save([model, model[2].weight.grad], stream := io.BytesIO())
    stream.seek(0)
    assert torch.equal(torch.load(stream, weights_only=False)[1], model[2].weight.grad)
    optimizer.step()


def test_two_threads_in_backward_at_once_are_an_error(world):
    (first, _one), (second, _other), caught = one_weight(1), one_weight(1), []

    def elsewhere():
        with pytest.raises(RuntimeError, match="two threads") as raised:
            second.sum().backward()
        caught.append(raised.type)

    def meanwhile(_):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()

    first.register_post_accumulate_grad_hook(meanwhile)
    (first * world.rank).sum().backward()
    assert (caught, first.grad.item()) == ([RuntimeError], 1)


def test_a_gradient_that_is_filled_in_while_the_others_run_a_pass_that_they_discard(hvd, world):
    weight, optimizer = one_weight(1)

    def train():
        if world.rank:
            weight.sum().backward()
        optimizer.zero_grad()
        weight.grad = torch.full([1], 1.0 + world.rank)
        optimizer.step()

    with pytest.raises(hvd.MismatchError, match=r"call synchronize\(\) first"):
        train()


@both_sizes
def test_a_gradient_from_autograd_grad_is_reduced_in_the_buffer_that_it_is_put_in(world, size):
    weight, optimizer = one_weight(size)
    flat = torch.zeros(size + 1)
    weight.grad = flat[1:].copy_(*torch.autograd.grad(weight.sum() * world.rank * 2, weight))
    optimizer.synchronize()
    flat.mul_(0.25)
    optimizer.step()
    assert weight.tolist() == [-0.5] * size


@both_ops
def test_after_a_step_gradients_can_be_read_shared_and_added_to(world, op):
    weight, optimizer = one_weight(1000, op=op)
    for step, use in enumerate([torch.Tensor.share_memory_, torch.Tensor.numpy, len], 1):
        weight.sum().backward()
        optimizer.step()
        use(weight.grad)
        assert set(weight.grad.tolist()) == {step * (3 if op == Sum else 1)}
