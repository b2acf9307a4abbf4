"""Which gradients reach a step: unused parameters, several optimizers, accumulation, clipping."""

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

from hvdlib.torch import Average, Sum
from torch_adapter.reference import (
    STEPS,
    OnRanks,
    assert_same_training,
    batch,
    error,
    mlp,
    sgd,
    unrelated_loss,
)

pytestmark = [pytest.mark.ranks(3), pytest.mark.usefixtures("hvd", "small_buckets")]
both_ops = pytest.mark.parametrize("op", [Average, Sum], ids=["average", "sum"])


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("backend", ["shm", "mpi"])
@both_ops
def test_training_equals_one_process_on_the_joined_batch(world, op):
    def program(run):
        model = mlp()
        optimizer = run.wrap(torch.optim.AdamW(model.parameters()), model.named_parameters(), op=op)
        for step in STEPS:
            optimizer.zero_grad()
            run.loss(lambda rank, step: error(model, rank, step), step).backward()
            run.record(*(parameter.grad for parameter in model.parameters()))
            optimizer.step()
            run.record(model)

    assert_same_training(world, program)


@both_ops
def test_branches_that_some_ranks_use_and_one_that_none_does(world, op):
    def program(run):
        model = nn.ModuleList(mlp(seed) for seed in range(5))
        optimizer = run.wrap(sgd(model.parameters()), model.named_parameters(), op=op)

        def loss(rank, step):
            return error(model[(rank * step + step) % 4], rank, step)

        for step in range(8):
            run.train(optimizer, model, loss, [step])
            run.record(*(parameter.grad for parameter in model.parameters()))
        assert all(parameter.grad is None for parameter in model[4].parameters())
        torch.testing.assert_close(model[4].state_dict(), mlp(4).state_dict(), rtol=0, atol=0)

    assert_same_training(world, program)


def test_ranks_whose_gradients_come_in_different_orders(world):
    def program(run):
        model = nn.ModuleList(mlp(seed, (5, 5)) for seed in range(3))

        def loss(rank, step):
            return error(nn.Sequential(*(model[(rank + i) % 3] for i in range(3))), rank, step)

        run.train(run.wrap(sgd(model.parameters())), model, loss)

    assert_same_training(world, program)


def sometimes_missing(model):
    """Step 0 misses rank 0, and later steps miss one other rank, two, and all."""
    missed = [{0}, {1}, {0, 2}, {0, 1, 2}, set(), {2}]
    return lambda rank, step: unrelated_loss() if rank in missed[step] else error(model, rank, step)


@both_ops
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("between", ["nothing", "clip", "synchronize and clip"])
def test_a_backward_pass_that_never_reaches_the_model(world, op, between, set_to_none):
    def program(run):
        model = mlp()
        optimizer, loss = run.wrap(sgd(model.parameters()), op=op), sometimes_missing(model)
        for step in range(6):
            optimizer.zero_grad(set_to_none=set_to_none)
            run.loss(loss, step).backward()
            if "synchronize" in between:
                run.synchronize(optimizer)
            if "clip" in between:
                clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            run.record(model)

    assert_same_training(world, program)


@both_ops
@pytest.mark.parametrize("backend", ["shm", "mpi"])
@pytest.mark.parametrize(
    "between",
    [
        "log",
        "clip log",
        "log clip",
        "log clip log",
        "backward log",
        "log backward",
        "wait",
        "barrier",
        "evaluate",
    ],
)
def test_other_collectives_after_a_pass_that_misses_a_rank(world, hvd, op, between):
    def program(run):
        model = mlp()
        optimizer, loss = run.wrap(sgd(model.parameters()), op=op), sometimes_missing(model)
        ranks = torch.tensor(world.rank)
        for step in range(6):
            optimizer.zero_grad()
            early = hvd.allreduce_async(ranks, op=hvd.Max) if between == "wait" else None
            run.loss(loss, step).backward()
            for action in between.split():
                if action == "log":
                    assert hvd.allreduce(ranks + step, op=Sum) == 3 + 3 * step
                elif action == "wait":
                    assert hvd.synchronize(hvd.allgather_async(ranks)).tolist() == [0, 1, 2]
                    assert hvd.synchronize(early) == 2
                elif action == "barrier":
                    hvd.barrier()
                elif action == "evaluate":
                    with torch.inference_mode():
                        assert hvd.allreduce(ranks, op=Sum) == 3
                elif action == "clip":
                    clip_grad_norm_(model.parameters(), 0.05)
                else:
                    run.loss(loss, 5 - step).backward()
            optimizer.step()
            run.record(model)

    assert_same_training(world, program)


@both_ops
@pytest.mark.parametrize("through", ["grad", "data"])
def test_noise_that_differs_between_ranks_is_averaged(world, op, through):
    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), op=op)
        ranks = [world.rank] if isinstance(run, OnRanks) else range(world.size)
        for step in STEPS:
            optimizer.zero_grad()
            run.loss(lambda *key: error(model, *key), step).backward()
            for parameter in model[2].parameters():
                noise = sum(batch(rank, step, shape=parameter.shape) for rank in ranks) / len(ranks)
                (parameter.grad if through == "grad" else parameter.grad.data).add_(noise)
            optimizer.step()
            run.record(model)

    assert_same_training(world, program)


@both_ops
def test_ranks_that_run_different_numbers_of_backward_passes(world, hvd, op):
    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), op=op)

        def loss(rank, step, part):
            return error(model, rank, step, part) if part <= rank else unrelated_loss()

        for step in STEPS:
            optimizer.zero_grad()
            for part in range(3):
                run.loss(loss, step, part).backward()
            optimizer.step()
            run.record(model)

    assert_same_training(world, program)


def test_a_discarded_pass_on_ranks_of_which_one_is_never_reached(world):
    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()))

        def loss(rank, *key):
            return unrelated_loss() if rank == 1 else error(model, rank, *key)

        for step in STEPS:
            for part in range(2):
                optimizer.zero_grad()
                run.loss(loss, step, part).backward()
            optimizer.step()
            run.record(model)

    assert_same_training(world, program)


@both_ops
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("missed", ["the first, then synchronize", "both", "the second"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_module_discards_one_of_two_passes_that_may_miss_a_rank(
    world, op, bias, missed, set_to_none
):
    def program(run):
        torch.manual_seed(0)
        model = nn.Linear(5, 3, bias).double()
        optimizer = run.wrap(sgd(model.parameters()), op=op)

        def loss(rank, step, part):
            misses = rank == step % 3 and (missed == "both" or ("first", "second")[part] in missed)
            return unrelated_loss() if misses else error(model, rank, step, part)

        for step in STEPS:
            model.zero_grad()
            run.loss(loss, step, 0).backward()
            if "synchronize" in missed:
                run.synchronize(optimizer)
            model.zero_grad(set_to_none)
            run.loss(loss, step, 1).backward()
            optimizer.step()
            run.record(model)

    assert_same_training(world, program)


@both_ops
def test_one_gradient_is_set_to_none_after_a_pass_that_misses_a_rank(world, op):
    def program(run):
        model = mlp()
        optimizer, loss = run.wrap(sgd(model.parameters()), op=op), sometimes_missing(model)
        for step in range(6):
            model.zero_grad()
            run.loss(loss, step).backward()
            model[4].weight.grad = None
            optimizer.step()
            run.record(model)

    assert_same_training(world, program)


@both_ops
@pytest.mark.parametrize("zeroed_by", ["optimizer", "module"])
@pytest.mark.parametrize("uneven", [False, True])
def test_a_gan_whose_models_have_the_same_parameter_names(world, op, zeroed_by, uneven):
    def program(run):
        generator, critic = mlp(1, (5, 6, 5)), mlp(2, (5, 6, 1))
        assert dict(generator.named_parameters()).keys() == dict(critic.named_parameters()).keys()
        for_generator = run.wrap(sgd(generator.parameters()), generator.named_parameters(), op=op)
        for_critic = run.wrap(sgd(critic.parameters()), critic.named_parameters(), op=op)

        def on_real(rank, step):
            return error(critic, rank, step)

        def on_fake(rank, step):
            return critic(generator(batch(rank, step, 1)).detach()).square().mean()

        def of_maker(rank, step):
            alone = uneven and rank == step % 3
            return error(generator if alone else nn.Sequential(generator, critic), rank, step, 1)

        for step in STEPS:
            (for_critic if zeroed_by == "optimizer" else critic).zero_grad()
            run.loss(on_real, step).backward()
            run.loss(on_fake, step).backward()
            for_critic.step()
            (for_generator if zeroed_by == "optimizer" else generator).zero_grad()
            run.loss(of_maker, step).backward()
            for_generator.step()
            run.record(generator, critic)

    assert_same_training(world, program)


def test_two_optimizers_that_share_parameters(world):
    def program(run):
        trunk, heads = mlp(0, (5, 5)), [mlp(1), mlp(2)]
        models = [nn.Sequential(trunk, head) for head in heads]
        optimizers = [run.wrap(sgd(model.parameters())) for model in models]
        for step in STEPS:
            for model, optimizer in zip(models, optimizers, strict=True):
                run.train(optimizer, model, lambda *key, model=model: error(model, *key), [step])

    assert_same_training(world, program)


@both_ops
@pytest.mark.parametrize("made_first", ["part", "whole"])
def test_an_optimizer_over_part_of_the_parameters_of_another(world, op, made_first):
    def program(run):
        model = mlp()
        modules = {"part": model[0], "whole": model}
        order = sorted(modules, key=lambda name: name != made_first)
        optimizers = {name: run.wrap(sgd(modules[name].parameters()), op=op) for name in order}
        for step in STEPS:
            run.loss(lambda *key: error(model, *key), step).backward()
            for name in modules:
                optimizers[name].step()
                optimizers[name].zero_grad()
            run.record(model)

    assert_same_training(world, program)


def test_a_new_optimizer_replaces_one_that_is_kept_or_dropped(world):
    def program(run):
        model, kept = mlp(), []
        for phase in range(4):
            optimizer = run.wrap(sgd(model.parameters()))
            run.train(optimizer, model, lambda *key: error(model, *key))
            if phase == 1:
                kept.append(optimizer)
        del optimizer
        run.train(kept[0], model, lambda *key: error(model, *key))

    assert_same_training(world, program)


@both_ops
@pytest.mark.parametrize("declared", [1, 2, 3])
def test_accumulation_with_a_partial_window_at_the_end_of_each_epoch(world, op, declared):
    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), backward_passes_per_step=declared, op=op)
        for epoch in range(2):
            for index in range(7):
                run.loss(lambda *key: error(model, *key), epoch, index).backward()
                if index % 3 == 2 or index == 6:
                    optimizer.step()
                    optimizer.zero_grad()
                    run.record(model)

    assert_same_training(world, program)


@both_ops
def test_gradients_that_are_never_zeroed_add_up_across_steps(world, op):
    def program(run):
        model = nn.ModuleList([mlp(0), mlp(1)])
        optimizer = run.wrap(sgd(model.parameters()), op=op)
        for step in STEPS:
            run.loss(lambda rank, step: error(model[step % 2], rank, step), step).backward()
            optimizer.step()
            run.record(model)

    assert_same_training(world, program)


class Counting:
    def __init__(self):
        self.sent = 0

    def compress(self, tensor):
        self.sent += 1
        return tensor.clone(), None

    def decompress(self, tensor, context):
        return tensor


@both_ops
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("skipping", [False, True])
def test_synchronize_clip_step_reduces_each_gradient_once(world, op, passes, skipping):
    counter = Counting()

    def program(run):
        model = mlp()
        optimizer = run.wrap(
            sgd(model.parameters()), compression=counter, backward_passes_per_step=passes, op=op
        )
        for step in STEPS:
            optimizer.zero_grad()
            for part in range(passes):
                run.loss(lambda *key: error(model, *key), step, part).backward()
            run.synchronize(optimizer)
            run.record(clip_grad_norm_(model.parameters(), 0.05))
            if skipping and hasattr(optimizer, "skip_synchronize"):
                with optimizer.skip_synchronize():
                    optimizer.step()
            else:
                optimizer.step()
            run.record(model)

    assert_same_training(world, program)
    assert counter.sent == len(STEPS) * len(list(mlp().parameters()))


@both_ops
def test_gradients_that_the_program_assigns_or_replaces(world, op):
    def program(run):
        model = mlp()
        parameters = list(model.parameters())
        optimizer = run.wrap(sgd(parameters), op=op)
        for step in STEPS:
            model.zero_grad()
            loss = run.loss(lambda *key: error(model, *key), step)
            if step % 2:
                loss.backward()
                gradients = [parameter.grad.clamp(-0.05, 0.05) for parameter in parameters]
            else:
                gradients = torch.autograd.grad(loss, parameters)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
            run.record(model)

    assert_same_training(world, program)


@both_ops
@pytest.mark.parametrize("how", ["clamp", "clamp and keep", "cast and back"])
def test_gradients_whose_data_is_rebound(world, op, how):
    def program(run):
        model, kept = mlp(), []
        optimizer = run.wrap(sgd(model.parameters()), op=op)
        for step in STEPS:
            optimizer.zero_grad(set_to_none=False)
            run.loss(lambda *key: error(model, *key), step).backward()
            if "keep" in how:
                kept += [parameter.grad.data for parameter in model.parameters()]
            if "clamp" in how:
                for parameter in model.parameters():
                    parameter.grad.data = parameter.grad.data.clamp(-0.05, 0.05)
            optimizer.step()
            if "cast" in how:
                model.float().double()
            run.record(model)
        run.record(*kept)

    assert_same_training(world, program)


@both_ops
def test_gradients_are_detached_and_penalised_in_place(world, op):
    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), op=op)
        for step in STEPS:
            run.loss(lambda *key: error(model, *key), step).backward()
            for parameter in model.parameters():
                parameter.grad.add_(1e-3 * torch.sign(parameter))
            optimizer.step()
            for parameter in model.parameters():
                parameter.grad.detach_()
                parameter.grad.zero_()
            run.record(model)

    assert_same_training(world, program)


def test_a_gradient_that_the_program_keeps_is_not_overwritten(world):
    def program(run):
        model, kept = mlp(), []
        optimizer = run.wrap(sgd(model.parameters()))
        for step in STEPS:
            run.train(optimizer, model, lambda *key: error(model, *key), [step])
            kept += [model[0].weight.grad, model[4].bias.grad.detach()[1:]]
        run.record(*kept)

    assert_same_training(world, program)


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("situation", ["plain", "partial window", "a rank is not reached"])
def test_an_overflow_on_one_rank_makes_all_skip_that_step(world, situation, unscale_first):
    def program(run):
        model, scaler = mlp().float(), torch.amp.GradScaler("cpu", init_scale=64.0)
        passes = 2 if situation == "partial window" else 1
        optimizer = run.wrap(sgd(model.parameters()), backward_passes_per_step=passes)

        def loss(rank, step):
            if situation == "a rank is not reached" and rank == 0:
                return unrelated_loss().float()
            overflow = 1e38 if (rank, step) == (1, 2) else 1
            return error(model, rank, step, dtype=torch.float32) * overflow

        for step in range(5):
            before = model[0].weight.clone()
            model.zero_grad()
            scaler.scale(run.loss(loss, step)).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            assert torch.equal(model[0].weight, before) == (step == 2)
            run.record(model)
        assert scaler.get_scale() == 32

    assert_same_training(world, program, tolerance=1e-5)
