"""The optimizer with the many kinds of model and training loop that torch allows."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from hvdlib.torch import Average, Compression, Sum
from torch_adapter.reference import STEPS, OnRanks, assert_same_training, batch, error, mlp, sgd

pytestmark = [pytest.mark.ranks(2), pytest.mark.usefixtures("hvd", "small_buckets")]


def loss_of(model, **options):
    return lambda *key: error(model, *key, **options)


@pytest.mark.parametrize("op", [Average, Sum])
@pytest.mark.parametrize("zeroed_by", ["optimizer", "module"])
@pytest.mark.parametrize("set_to_none", [[True], [False], [True, False, False]])
def test_zero_grad_either_way(world, op, zeroed_by, set_to_none):
    def program(run):
        model = nn.ModuleList([mlp(0), mlp(1)])
        optimizer = run.wrap(sgd(model.parameters()), op=op)
        for step in range(6):
            owner = optimizer if zeroed_by == "optimizer" else model
            owner.zero_grad(set_to_none=set_to_none[step % len(set_to_none)])
            run.loss(loss_of(model[step // 2 % 2]), step).backward()
            optimizer.step()
            run.record(model)

    assert_same_training(world, program)


@pytest.mark.parametrize("built", ["before", "after"])
def test_a_scheduler_keeps_control_even_after_state_is_loaded(world, built):
    def program(run):
        model = mlp()
        plain = sgd(model.parameters())
        if built == "before":
            scheduler = torch.optim.lr_scheduler.StepLR(plain, 1, 0.5)
        optimizer = run.wrap(plain)
        if built == "after":
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for step in STEPS:
            run.train(optimizer, model, loss_of(model), [step])
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                scheduler.step()
            (optimizer if step % 2 else plain).load_state_dict(copy.deepcopy(plain.state_dict()))
        assert optimizer.param_groups[0]["lr"] == 0.1 / 16

    assert_same_training(world, program)


def test_state_and_gradients_from_before_wrapping_are_kept(world):
    def program(run):
        model = mlp()
        earlier = torch.optim.Adam(model.parameters(), lr=0.05)
        error(model, 99).backward()
        earlier.step()
        plain = torch.optim.Adam(model.parameters())
        plain.load_state_dict(earlier.state_dict())
        optimizer = run.wrap(plain)
        optimizer.step()
        run.train(optimizer, model, loss_of(model))
        assert optimizer.state[model[0].weight]["step"] == 2 + len(STEPS)

    assert_same_training(world, program)


def test_parameters_that_thaw_freeze_come_and_go(world):
    def program(run):
        model = mlp()
        model[0].requires_grad_(False)
        optimizer = run.wrap(sgd(model[:3].parameters()), model[:3].named_parameters())
        for change in (
            lambda: model[0].requires_grad_(True),
            lambda: optimizer.add_param_group({"params": model[4].weight, "lr": 0.01}),
            lambda: optimizer.param_groups[0]["params"].append(model[4].bias),
            lambda: model[2].weight.requires_grad_(False),
            lambda: optimizer.param_groups[0]["params"].pop(0),
        ):
            change()
            for step in range(2):
                model.zero_grad()
                run.loss(loss_of(model), step).backward()
                run.record(*(p.grad for group in optimizer.param_groups for p in group["params"]))
                optimizer.step()
                run.record(model)

    assert_same_training(world, program)


@pytest.mark.parametrize("op", [Average, Sum])
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("algorithm", ["SGD", "LBFGS"])
def test_step_with_a_closure(world, algorithm, passes, op):
    def program(run):
        model = mlp()
        options = {"line_search_fn": "strong_wolfe", "max_iter": 4} if algorithm == "LBFGS" else {}
        plain = getattr(torch.optim, algorithm)(model.parameters(), lr=0.5, **options)
        optimizer = run.wrap(plain, backward_passes_per_step=passes, op=op)
        for step in range(3):
            losses = []

            def closure(step=step, losses=losses):
                optimizer.zero_grad()
                losses.append(run.loss(loss_of(model), step))
                losses[-1].backward()
                return losses[-1]

            assert optimizer.step(closure=closure) is losses[0]
            run.record(model)

    assert_same_training(world, program, tolerance=1e-8)


def test_tied_weights(world):
    def program(run):
        model = mlp(0, (5, 5, 5, 5))
        model[4].weight = model[0].weight
        run.train(
            run.wrap(sgd(model.parameters()), model.named_parameters()), model, loss_of(model)
        )

    assert_same_training(world, program)


@pytest.mark.parametrize("fused", [False, True])
def test_channels_last_parameters_from_the_start_or_later(world, fused):
    def program(run):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Conv2d(4, 2, 2), nn.Conv2d(2, 2, 1)).double()
        model[0].to(memory_format=torch.channels_last)
        optimizer = run.wrap(sgd(model.parameters(), momentum=0, fused=fused))
        for _ in range(2):
            run.train(optimizer, model, loss_of(model, shape=(2, 3, 5, 5)))
            assert all(p.grad.stride() == p.stride() for p in model[:2].parameters())
            model.to(memory_format=torch.channels_last)

    assert_same_training(world, program)


def test_mixed_dtypes_and_odd_shapes(world):
    def program(run):
        dtypes = [torch.float64, torch.float16, torch.float32, torch.bfloat16, torch.complex64]
        model = nn.ParameterList(
            nn.Parameter(torch.ones(shape, dtype=dtype))
            for shape in [(3,), (), (0, 2)]
            for dtype in dtypes
        )
        model.append(nn.Parameter(torch.ones(2, dtype=torch.int64), requires_grad=False))

        def loss(rank, step):
            # Small whole numbers, so that even 16 bits are exact.
            return sum((p * (2 * rank + step + i)).sum().real.double() for i, p in enumerate(model))

        run.train(run.wrap(torch.optim.SGD(model.parameters(), lr=0.5)), model, loss)

    assert_same_training(world, program, tolerance=0)


def test_a_model_that_is_cast_after_training_has_begun(world):
    def program(run):
        model = mlp().float()
        optimizer = run.wrap(sgd(model.parameters(), momentum=0))
        run.train(optimizer, model, loss_of(model, dtype=torch.float32))
        run.train(optimizer, model.double(), loss_of(model))

    assert_same_training(world, program, tolerance=1e-5)


@pytest.mark.parametrize("op", [Average, Sum])
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_with_blocks_that_repeat(world, reentrant, passes, op):
    def program(run):
        model = nn.ModuleList(mlp(seed, (5, 6, 5)) for seed in range(3))
        optimizer = run.wrap(sgd(model.parameters()), backward_passes_per_step=passes, op=op)

        def loss(rank, step, part):
            values = batch(rank, step, part).requires_grad_()
            # The repeat begins once the buckets exist, and on one rank only.
            for index in [2, 0, 1, 2] if rank == 1 and step >= 2 else [0, 1, 2]:
                values = checkpoint(model[index], values, use_reentrant=reentrant)
            return values.square().mean()

        for step in STEPS:
            optimizer.zero_grad()
            for part in range(passes):
                run.loss(loss, step, part).backward()
            run.record(*(parameter.grad for parameter in model.parameters()))
            optimizer.step()
            run.record(model)

    assert_same_training(world, program)


def test_a_compiled_model_and_a_compiled_step(world):
    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), model.named_parameters())
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        step = torch.compile(lambda: optimizer.step(), backend="eager")
        for index in STEPS:
            optimizer.zero_grad()
            run.loss(loss_of(compiled), index).backward()
            step()
            run.record(model)

    assert_same_training(world, program)


def test_a_compiled_function_that_calls_backward_and_step(world):
    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()))

        @torch.compile(backend="eager")
        def update(loss):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        for step in STEPS:
            update(run.loss(loss_of(model), step))
            run.record(model)

    assert_same_training(world, program)


@pytest.mark.filterwarnings("error:Dynamo does not know")
@pytest.mark.parametrize("op", [Average, Sum], ids=["average", "sum"])
@torch._dynamo.config.patch(compiled_autograd=True)
def test_compiled_autograd_reduces_before_backward_returns(world, op):
    torch.compiler.reset()
    compiled_backward = torch.compile(lambda loss: loss.backward(), backend="eager")

    def program(run):
        model = mlp(widths=(5, 3))
        optimizer = run.wrap(sgd(model.parameters()), op=op)
        for step in range(10):
            is_compiled = isinstance(run, OnRanks) and step not in (2, 3, 4)
            optimizer.zero_grad()
            for part in range(2 if step > 7 else 1):
                loss = run.loss(loss_of(model), step, part)
                compiled_backward(loss) if is_compiled else loss.backward()
                run.record(model[0].weight.grad)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            run.record(model)

    assert_same_training(world, program)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_dataloader_workers_that_are_forked_every_epoch(world):
    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()))
        for _ in range(2):
            loader = DataLoader(range(3), None, num_workers=1, multiprocessing_context="fork")
            run.train(optimizer, model, loss_of(model), loader)

    assert_same_training(world, program)


@pytest.mark.parametrize("layers", [1, 2])
def test_a_lazy_module_that_is_wrapped_before_its_first_pass(world, layers):
    def program(run):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LazyLinear(3, dtype=torch.float64), mlp(0, (3, 2)))[:layers]
        optimizer = run.wrap(sgd(model.parameters()))
        run.loss(loss_of(model), 0).backward()
        run.record(*(parameter.grad for parameter in model.parameters()))
        run.train(optimizer, model, loss_of(model))

    assert_same_training(world, program)


def test_the_programs_own_hooks_see_and_change_local_gradients(world):
    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()))

        def halve(parameter):
            parameter.grad.mul_(0.5)

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(halve)
        run.train(optimizer, model, loss_of(model))

    assert_same_training(world, program)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_create_graph_leaves_reduced_gradients_that_can_be_differentiated(hvd, world):
    weight = torch.full([2], 3.0, requires_grad=True)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=0))
    for _ in range(2):
        optimizer.zero_grad()
        ((world.rank + 1) * weight**2).sum().backward(create_graph=True)
        assert weight.grad.tolist() == [9, 9]
        assert (
            torch.autograd.grad(weight.grad.sum(), weight)[0].tolist() == [2 * world.rank + 2] * 2
        )
        optimizer.step()


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"compression": Compression.fp16}, 2e-3),
        ({"compression": Compression.bf16}, 2e-2),
        ({"gradient_predivide_factor": 8.0, "groups": 2}, 1e-10),
    ],
    ids=["fp16", "bf16", "predivide"],
)
def test_options_that_change_only_the_rounding(world, options, tolerance):
    def program(run):
        model = mlp()
        run.train(run.wrap(sgd(model.parameters()), **options), model, loss_of(model))

    assert_same_training(world, program, tolerance=tolerance)
