"""Broadcasting a model and an optimizer, and finding parameters that have diverged."""

import copy

import pytest
import torch
from torch import nn

from torch_adapter.reference import batch, error, mlp, sgd

pytestmark = pytest.mark.ranks(3)

OPTIMIZERS = [
    name
    for name, member in vars(torch.optim).items()
    if isinstance(member, type) and torch.optim.Optimizer in member.__mro__[1:]
]


def assert_identical(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    assert type(actual) is type(expected)
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    else:
        assert actual == expected


def varied_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 3, 2), nn.BatchNorm2d(3), nn.Conv2d(3, 3, 2))
    model[2].weight = model[0].weight
    model.to(memory_format=torch.channels_last)(torch.randn(2, 3, 4, 4))
    model.register_buffer("mask", torch.rand(9) > 0.5)
    return model


@pytest.mark.parametrize(
    "listing",
    [
        lambda model, rank: dict(list(model.state_dict().items())[:: -1 if rank else 1]),
        lambda model, rank: [*model.named_parameters(), *model.named_buffers()],
        lambda model, rank: iter([*model.parameters(), *model.buffers()]),
    ],
    ids=["dict in any order", "pairs", "iterator"],
)
def test_broadcast_parameters(hvd, world, listing):
    model = varied_model(world.rank)
    hvd.broadcast_parameters(listing(model, world.rank), root_rank=1)
    assert_identical(model.state_dict(), varied_model(1).state_dict())


@pytest.mark.parametrize("params", [mlp(), torch.ones(2, 2), 3, {"x": "text"}], ids=type)
def test_what_is_no_list_of_tensors_is_refused(hvd, params):
    with pytest.raises(ValueError, match="params"):
        hvd.broadcast_parameters(params, 0)


def test_different_models_are_a_mismatch_that_names_the_parameter(hvd, world):
    model = mlp(0, (5, 7, 4 if world.rank == 2 else 3))
    with pytest.raises(hvd.MismatchError, match=r"rank 2: 2\.bias, torch.float64 \[4\]"):
        hvd.broadcast_parameters(model.state_dict(), 0)
    with pytest.raises(hvd.MismatchError, match=r"rank 2: \[4, 7\] in group 0"):
        hvd.broadcast_optimizer_state(sgd(model.parameters()), 0)


def optimizer_for(name, steps, rate):
    torch.manual_seed(0)
    sparse = name == "SparseAdam"
    model = nn.Sequential(nn.Embedding(6, 4, sparse=sparse), nn.Linear(4, 2, bias=False)).double()
    parameters = [model[0].weight] if sparse else model.parameters()
    options = {"SGD": {"momentum": rate}, "LBFGS": {"max_iter": 3}}.get(name, {})
    optimizer = getattr(torch.optim, name)(parameters, lr=rate, **options)
    for _ in range(steps):
        take_step(model, optimizer)
    return model, optimizer


def take_step(model, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = model(torch.tensor([1, 4])).cos().sum()
        loss.backward()
        return loss

    optimizer.step(closure)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_only_the_root_has_loaded_a_checkpoint(hvd, world, name):
    # Rank 1 has no state yet, and rank 2 has some of its own.
    model, plain = optimizer_for(name, [2, 0, 1][world.rank], 0.1 / (1 + world.rank))
    optimizer = hvd.DistributedOptimizer(plain)
    before = copy.deepcopy([[p.data, p.grad] for p in model.parameters()])
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    assert_identical([[p.data, p.grad] for p in model.parameters()], before)
    root_model, root_optimizer = optimizer_for(name, 2, 0.1)
    assert_identical(optimizer.state_dict(), root_optimizer.state_dict())

    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    take_step(model, optimizer)
    take_step(root_model, root_optimizer)
    torch.testing.assert_close(model.state_dict(), root_model.state_dict())


def test_options_travel_and_stale_state_goes_when_the_root_has_none(hvd, world):
    model = mlp()
    optimizer = sgd(model.parameters(), lr=torch.tensor(0.5 + world.rank))
    optimizer.param_groups[0][f"key of {world.rank}"] = lambda: 7
    if world.rank != 2:
        error(model, 0).backward()
        optimizer.step()
    hvd.broadcast_optimizer_state(optimizer, 2)
    [group] = optimizer.param_groups
    assert (group["lr"], group["key of 2"](), optimizer.state) == (2.5, 7, {})
    assert "key of 0" not in group


def test_state_keeps_its_memory_format_within_a_process_set(hvd, world):
    pair, model = hvd.add_process_set([1, 2]), varied_model(0)
    optimizer = torch.optim.Adam(model.parameters())
    if world.rank == 2:
        model(batch(0, shape=(2, 3, 4, 4), dtype=torch.float32)).sum().backward()
        optimizer.step()
    if pair.included():
        hvd.broadcast_optimizer_state(optimizer, 2, process_set=pair)
        hvd.broadcast_parameters(model.state_dict(), 2, process_set=pair)
        state = optimizer.state[model[0].weight]
        assert state["exp_avg"].stride() == model[0].weight.stride()
        assert hvd.diverged_parameters(state | model.state_dict(), pair) == []
    hvd.remove_process_set(pair)


def test_diverged_parameters_names_those_that_differ_by_one_bit_or_a_swap(hvd, world):
    model = varied_model(0)
    model.register_buffer("nan", torch.tensor(torch.nan, dtype=torch.bfloat16))
    model.register_buffer("nothing", torch.ones(0, 2))
    if world.rank == 0:
        model.to(memory_format=torch.contiguous_format)
    assert hvd.diverged_parameters(model.state_dict()) == []
    if world.rank == 1:
        model[1].weight.data.view(torch.int32)[2] ^= 1
    if world.rank == 2:
        model[2].bias.data = model[2].bias.data.flip(0)
    assert hvd.diverged_parameters(model.named_parameters()) == ["1.weight", "2.bias"]


def test_a_buffer_that_is_expanded_is_broadcast_too(hvd):
    model = torch.nn.Linear(2, 2)
    model.register_buffer("mask", (torch.arange(5.0) + hvd.rank()).expand(3, 5))
    hvd.broadcast_parameters(model.state_dict(), 1)
    assert model.mask.tolist() == [[1, 2, 3, 4, 5]] * 3
