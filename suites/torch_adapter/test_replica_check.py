"""The optimizer finds replicas that differ, and evens out rounding."""

import pickle

import pytest
import torch
from torch import nn

import hvdlib
from hvdlib.torch import DistributedOptimizer, DivergenceError
from torch_adapter.reference import error, mlp, sgd

pytestmark = pytest.mark.ranks(3)


@pytest.fixture
def small_parts(monkeypatch):
    """Cuts the tests' models into all 96 parts, across and within their weights."""
    monkeypatch.setattr("hvdlib._core.replica_check.PART_BYTES", 1)
    monkeypatch.setattr("hvdlib._core.replica_check.PIECE_BYTES", 64)


def wrapped(model, **options):
    return DistributedOptimizer(sgd(model.parameters()), model.named_parameters(), **options)


def train(optimizer, model, steps, after=lambda step: None):
    dtype = next(model.parameters()).dtype
    for step in range(steps):
        optimizer.zero_grad()
        error(model, hvdlib.rank(), step, dtype=dtype).backward()
        optimizer.step()
        with torch.no_grad():
            after(step)


def step_without_gradients(optimizer, steps):
    for _ in range(steps):
        optimizer.step()


def test_a_forgotten_broadcast_raises_before_the_first_update_and_a_broadcast_mends_it(hvd, world):
    model = mlp(seed=world.rank == 0)
    optimizer = wrapped(model)
    with pytest.raises(DivergenceError, match="broadcast_parameters") as caught:
        train(optimizer, model, 1)
    found = pickle.loads(pickle.dumps(caught.value))
    first, second = (dict(mlp(seed).named_parameters()) for seed in (0, 1))
    gaps = {name: (first[name] - second[name]).abs().max().item() for name in first}
    assert isinstance(found, hvd.MismatchError)
    assert (found.parameter, found.gap) == max(gaps.items(), key=lambda item: item[1])
    assert (found.ranks, found.steps) == ([0, 1, 2], (0, 0))
    assert "on rank 0 it differs from that on ranks 1, 2" in str(found)
    torch.testing.assert_close(
        model.state_dict(), mlp(world.rank == 0).state_dict(), rtol=0, atol=0
    )

    hvd.broadcast_parameters(model.state_dict(), 0)
    train(optimizer, model, 3)


@pytest.mark.ranks(2)
@pytest.mark.usefixtures("small_parts")
def test_a_change_to_any_element_is_found_within_100_steps(hvd, world):
    shapes = {"odd": (3, 1, 2, 3), "scalar": (), "empty": (0,), "half": (7,), "complex": (5,)}
    dtypes = {"half": torch.bfloat16, "complex": torch.complex64}
    weights = {
        n: torch.ones(shape, dtype=dtypes.get(n, torch.float32)) for n, shape in shapes.items()
    }
    weights["odd"] = weights["odd"].to(memory_format=torch.channels_last)
    weights["strided"] = torch.ones(8)[::2]
    parameters = {name: weight.requires_grad_() for name, weight in weights.items()}
    optimizer = DistributedOptimizer(torch.optim.SGD(parameters.values()), parameters.items())
    taken = 0
    for name, parameter in parameters.items():
        for index in torch.ones(parameter.shape).nonzero().tolist():
            step_without_gradients(optimizer, 2 + taken % 5)
            taken += 2 + taken % 5
            parameter.data[tuple(index)] += 0.25 * world.rank
            with pytest.raises(DivergenceError) as caught:
                step_without_gradients(optimizer, 100)
            since, until = caught.value.steps
            assert (caught.value.parameter, caught.value.gap) == (name, 0.25)
            assert since <= taken <= until
            assert f"between steps {since} and {until}" in str(caught.value)
            parameter.data.fill_(1)
            taken = until


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("value", [1.001, torch.nan, torch.inf])
def test_the_check_goes_on_in_later_cycles(hvd, world, value):
    weight = torch.ones(100, requires_grad=True)
    optimizer = DistributedOptimizer(torch.optim.SGD([weight]))
    step_without_gradients(optimizer, 250)
    if world.rank == 2:
        weight.data[57] = value
    with pytest.raises(DivergenceError, match="on rank 2 it differs") as caught:
        step_without_gradients(optimizer, 100)
    assert caught.value.steps[1] - caught.value.steps[0] <= 100


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_scheduler_that_is_stepped_on_one_rank(hvd, world, as_tensor):
    model = mlp()
    plain = torch.optim.Adam(model.parameters(), torch.tensor(0.5) if as_tensor else 0.5)
    optimizer = DistributedOptimizer(plain)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)
    with pytest.raises(DivergenceError, match=r"(?s)rank 0: 0\.25.*scheduler") as caught:
        train(optimizer, model, 6, lambda _: world.rank or scheduler.step())
    assert (caught.value.parameter, caught.value.steps) == ("the learning rate", (4, 5))
    assert hvd.diverged_parameters(model.named_parameters()) == []


@pytest.mark.parametrize("how", ["plain", "closure", "skip_synchronize"])
def test_an_optimizer_that_adds_its_own_noise(hvd, world, how):
    class Noisy(torch.optim.SGD):
        def step(self, closure=None):
            loss = super().step(closure)
            self.param_groups[0]["params"][2].data += 1e-6 * world.rank
            return loss

    model = mlp()
    optimizer = DistributedOptimizer(Noisy(model.parameters()), model.named_parameters())

    def step():
        if how == "closure":
            return optimizer.step(lambda: error(model, world.rank).backward())
        error(model, world.rank).backward()
        if how == "plain":
            return optimizer.step()
        optimizer.synchronize()
        with optimizer.skip_synchronize():
            return optimizer.step()

    step()
    with pytest.raises(DivergenceError, match=r"(?s)'2\.weight'.*steps 0 and 1.*noise"):
        step()


@pytest.mark.ranks(2)
def test_adasum_checks_its_weights_too(hvd, world):
    model = mlp(world.rank)
    with pytest.raises(DivergenceError):
        train(wrapped(model, op=hvd.Adasum), model, 1)


def test_ranks_that_step_their_optimizers_in_different_orders(hvd, world):
    weights = [torch.ones(2, requires_grad=True) for _ in range(3)]
    optimizers = [
        DistributedOptimizer(torch.optim.SGD([w], 0.001 * w.sum().item())) for w in weights
    ]

    def run(steps):
        for _ in range(steps):
            sum(weights).sum().backward()
            for index in range(3):
                optimizers[(index + world.rank) % 3].step()
                optimizers[(index + world.rank) % 3].zero_grad()

    run(100)
    weights[1].data += world.rank
    with pytest.raises(DivergenceError):
        run(100)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("parts", ["one", "many"])
def test_rounding_on_one_rank_in_every_step_never_adds_up(hvd, world, request, dtype, parts):
    """Without being evened out, the weights would end 700 ulps apart, and the state too."""
    if parts == "many":
        request.getfixturevalue("small_parts")
    weight = torch.linspace(1, 1.5, 50, dtype=dtype).requires_grad_()
    optimizer = DistributedOptimizer(torch.optim.SGD([weight], 0.1))
    slow = optimizer.state[weight]["slow weights"] = weight.detach().clone()
    for step in range(700):
        optimizer.param_groups[0]["lr"] = 0.1 * (1 + 1e-15 * world.rank * (step % 2))
        optimizer.step()
        for tensor in (weight.data, slow) * world.rank:
            tensor.copy_(tensor.nextafter(tensor + 1))
    for tensor in (weight.data, slow):
        first, second = hvd.allgather(tensor[None])
        assert 0 < (first - second).abs().max() <= 100 * torch.finfo(dtype).eps


def test_frozen_weights_and_batch_statistics_may_differ_until_they_are_trained(hvd, world):
    model = nn.Sequential(mlp(), nn.BatchNorm1d(3).double(), nn.Linear(3, 3).double())
    model[2].requires_grad_(False).weight.add_(world.rank)
    optimizer = wrapped(model)
    train(optimizer, model, 100)
    model[2].requires_grad_(True)
    with pytest.raises(DivergenceError, match=r"'2\.weight'"):
        train(optimizer, model, 100)


def test_only_the_members_of_the_process_set_are_compared(hvd, world):
    ends = hvd.add_process_set([0, 2])
    model = mlp(world.rank == 1)
    train(wrapped(model, process_set=ends), model, 3)
    if world.rank != 1:
        model = mlp(world.rank)
        with pytest.raises(DivergenceError, match="on rank 2") as caught:
            train(wrapped(model, process_set=ends), model, 1)
        assert caught.value.ranks == [0, 2]
    hvd.remove_process_set(ends)


@pytest.mark.parametrize(
    ("text", "mode"), [("warn", "warn"), (" Warning", "warn"), ("off", "off"), ("0", "off")]
)
def test_the_check_can_warn_once_or_be_off(start, world, monkeypatch, recwarn, text, mode):
    monkeypatch.setenv("HVDLIB_REPLICA_CHECK", text)
    start()
    model = mlp(world.rank)
    train(wrapped(model), model, 100)
    warned = [w for w in recwarn if "ranks disagree about the weight" in str(w.message)]
    assert [w.filename for w in warned] == [__file__] * (mode == "warn")
    assert len(hvdlib.torch.diverged_parameters(model.named_parameters())) == 6


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("then", ["optimizer.zero_grad", "model.zero_grad", "retry"])
def test_a_scaler_goes_on_correctly_after_the_error(hvd, world, fused, then):
    model, scaler = nn.Linear(1, 1, bias=False), torch.amp.GradScaler("cpu")
    model.weight.data.fill_(world.rank)
    optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.5, fused=fused))
    scaler.scale(model.weight.sum()).backward()
    with pytest.raises(DivergenceError):
        scaler.step(optimizer)
    hvd.broadcast_parameters(model.state_dict(), 0)
    if then != "retry":
        (optimizer if "optimizer" in then else model).zero_grad()
        scaler.scale(model.weight.sum()).backward()
    scaler.step(optimizer)
    assert model.weight.item() == -0.5


def test_scalers_that_differ_and_rates_that_are_nan_everywhere(hvd, world):
    weight = torch.ones(1, requires_grad=True)
    optimizer = DistributedOptimizer(torch.optim.SGD([weight]))
    optimizer.param_groups[0]["lr"] = torch.nan
    optimizer.step()
    scaler = torch.amp.GradScaler("cpu", 2.0 ** (world.rank == 1))
    scaler.scale(weight.sum()).backward()
    with pytest.raises(DivergenceError, match="GradScaler's scale"):
        scaler.step(optimizer)


@pytest.mark.parametrize("steps_before", [0, 3])
def test_small_differences_in_bfloat16_are_no_rounding(hvd, world, steps_before):
    weight = torch.ones(9, dtype=torch.bfloat16, requires_grad=True)
    optimizer = DistributedOptimizer(torch.optim.SGD([weight]))
    step_without_gradients(optimizer, steps_before)
    if steps_before:
        weight.data[4] += 2.0**-7 * (world.rank == 0)
        step_without_gradients(optimizer, 100)
        assert weight.tolist() == [1] * 9
    weight.data[4] += (0.03 if steps_before else 2.0**-7) * (world.rank == 0)
    with pytest.raises(DivergenceError):
        step_without_gradients(optimizer, 100)


@pytest.mark.parametrize("stepped", ["the original", "the one inside", "one around it"])
def test_updates_that_pass_the_wrapper_by(hvd, world, stepped):
    class Around(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state

        def step(self):
            self.inner.step()

    model = mlp()
    plain = sgd(model.parameters())
    wrapper = DistributedOptimizer(Around(plain) if stepped == "the one inside" else plain)
    optimizer = Around(wrapper) if stepped == "one around it" else plain
    train(optimizer, model, 1 + world.rank)
    hvd.join()
    train(optimizer, model, 3)
    model[0].bias.data += world.rank
    with pytest.raises(DivergenceError) as caught:
        train(optimizer, model, 100)
    assert caught.value.steps[1] == 96
    hvd.shutdown()
    plain.step()
