"""While steps are alike, native code has the gradients, and may hand them back at any moment."""

import gc
import sys
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import hvdlib
from hvdlib.torch import Average, DistributedOptimizer, Sum
from hvdlib.torch._optimizer.controller import controller_of
from torch_adapter.reference import (
    STEPS,
    OnRanks,
    assert_same_training,
    batch,
    error,
    loss_of,
    mlp,
    sgd,
)

pytestmark = [pytest.mark.ranks(2), pytest.mark.usefixtures("hvd")]
both_ops = pytest.mark.parametrize("op", [Average, Sum], ids=["average", "sum"])


def is_native(optimizer):
    return controller_of(optimizer).reducer.steady is not None


def lines_run_by(step):
    """How often each line of hvdlib's runs."""
    lines, package = Counter(), str(Path(hvdlib.__file__).parent)

    def count(frame, *_):
        if not frame.f_code.co_filename.startswith(package):
            return None
        lines[frame.f_code.co_qualname, frame.f_lineno] += 1
        return count

    sys.settrace(count)
    try:
        step()
    finally:
        sys.settrace(None)
    return lines


@pytest.mark.parametrize("loop", ["plain", "module", "clip", "synchronize", "frozen", "sum"])
def test_a_steady_step_runs_no_python_for_each_parameter(world, loop):
    def lines_with(layers):
        model = mlp(widths=[5] * (layers + 1))
        model[:layers].requires_grad_(loop != "frozen")
        optimizer = DistributedOptimizer(
            sgd(model.parameters()), op=Sum if loop == "sum" else Average
        )

        def step():
            (model if loop == "module" else optimizer).zero_grad()
            error(model, world.rank).backward()
            if loop == "synchronize":
                optimizer.synchronize()
            if loop == "clip":
                clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()

        for _ in STEPS:
            step()
        gc.collect()  # of the other model's optimizer
        return lines_run_by(step)

    assert lines_with(4) == lines_with(12)


@both_ops
@pytest.mark.usefixtures("small_buckets")
@pytest.mark.parametrize("overlaps", [False, True], ids=["late", "early"])
def test_one_rank_takes_its_gradients_back_at_each_moment(world, monkeypatch, op, overlaps):
    monkeypatch.setattr("hvdlib.torch._optimizer.reducer.can_overlap", lambda *_: overlaps)
    monkeypatch.setattr("hvdlib.torch._optimizer.buckets.LATE_BUCKET_BYTES", 256)
    taken_back = []

    def program(run):
        model, moments = mlp(), []

        def moment(*_):
            moments.append(None)
            if isinstance(run, OnRanks) and world.rank == 1 and len(moments) == chosen:
                taken_back.append(is_native(optimizer))
                assert controller_of(optimizer).reducer.gradients[0].state
                assert not is_native(optimizer)

        def watch():
            for parameter in model.parameters():
                parameter.register_hook(moment)
                parameter.register_post_accumulate_grad_hook(moment)

        watch()
        optimizer = run.wrap(sgd(model.parameters()), op=op)
        watch()
        optimizer.register_step_pre_hook(moment)
        optimizer.register_step_post_hook(moment)
        # Every other step is left alone, so native code has the gradients again for the next.
        for step, chosen in enumerate([0] * 4 + [n for at in range(1, 32) for n in (at, 0)]):  # noqa: B007
            moments.clear()
            moment()
            optimizer.zero_grad()
            moment()
            run.loss(loss_of(model), step).backward()
            moment()
            run.synchronize(optimizer)
            moment()
            clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            moment()
            run.record(model, *(parameter.grad for parameter in model.parameters()))
            assert len(moments) == 31

    assert_same_training(world, program)
    assert taken_back == [True] * 31 * world.rank


@both_ops
@pytest.mark.usefixtures("small_buckets")
def test_a_new_optimizer_takes_over_reduced_gradients(world, op):
    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), op=op)
        run.train(optimizer, model, loss_of(model))
        optimizer.zero_grad()
        run.loss(loss_of(model), 9).backward()
        optimizer = run.wrap(sgd(model.parameters()), op=op)
        gc.collect()
        optimizer.step()
        run.train(optimizer, model, loss_of(model))

    assert_same_training(world, program)


@pytest.mark.usefixtures("small_buckets")
def test_parameters_of_every_form(world):
    def program(run):
        torch.manual_seed(0)
        shapes = [(), (0,), (3, 0), (1, 1), (40, 1, 3), (2, 5, 4, 3), (2, 5, 4, 3)]
        tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
        tensors[-1] = tensors[-1].contiguous(memory_format=torch.channels_last)
        tensors += [torch.randn(size, dtype=torch.complex128) for size in (2, 50)]
        model = nn.ParameterList(tensors)
        optimizer = run.wrap(sgd(model.parameters()))
        run.train(optimizer, model, lambda rank, _: sum((p - rank).abs().sum() for p in model))
        assert not isinstance(run, OnRanks) or is_native(optimizer)

    assert_same_training(world, program)


def test_an_optimizer_that_is_dropped_lets_go_of_the_model(world):
    model = mlp()
    optimizer = DistributedOptimizer(sgd(model.parameters()))
    OnRanks().train(optimizer, model, loss_of(model))
    assert is_native(optimizer)
    del optimizer
    gc.collect()
    model.zero_grad()
    if world.rank == 0:
        error(model, 0).backward()
    weight = weakref.ref(model[0].weight)
    del model
    assert weight() is None


def test_an_optimizer_that_a_hook_of_its_parameter_holds_is_collected():
    model = mlp()
    optimizer = DistributedOptimizer(sgd(model.parameters()))
    model[0].weight.register_hook(lambda _, held=optimizer: None)
    OnRanks().train(optimizer, model, loss_of(model))
    assert is_native(optimizer)
    reducer = weakref.ref(controller_of(optimizer).reducer)
    del model, optimizer
    gc.collect()
    assert reducer() is None


def test_zero_grad_in_another_thread_concerns_only_its_modules_optimizer(world):
    model = mlp()
    optimizer = DistributedOptimizer(sgd(model.parameters()))
    OnRanks().train(optimizer, model, loss_of(model))
    model[0].weight.grad.neg_()  # which native code leaves to Python, at a zero_grad()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(mlp().zero_grad).result()
        assert is_native(optimizer)
        pool.submit(model[2].zero_grad).result()
        assert not is_native(optimizer)


@pytest.mark.usefixtures("small_buckets")
def test_the_model_is_cast_after_a_pass_that_raised(world):
    def explode(_):
        raise MemoryError

    def program(run):
        model = mlp()
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.1))
        run.train(optimizer, model, loss_of(model))
        optimizer.zero_grad()
        hidden = model[0](batch(0))
        hidden.register_hook(explode)
        with pytest.raises(MemoryError):
            model[1:](hidden).sum().backward()
        model.float()
        run.train(optimizer, model, lambda *key: error(model, *key, dtype=torch.float32))

    assert_same_training(world, program, tolerance=1e-6)
