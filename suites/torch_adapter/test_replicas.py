"""Broadcasting a model and an optimizer, and finding parameters that have diverged."""

import copy
import gc
from types import SimpleNamespace

import numpy as np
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
        assert np.all(actual == expected)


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
        lambda model, rank: [*model.named_parameters(), *model.named_buffers()][
            :: -1 if rank else 1
        ],
        lambda model, rank: iter([*model.parameters(), *model.buffers()]),
    ],
    ids=["dict in any order", "pairs in any order", "iterator"],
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


class Holder(nn.Linear):
    """Its extra state is `give(self.kept)`."""

    def __init__(self, kept, give=lambda kept: kept):
        super().__init__(2, 2)
        self.kept, self.give = kept, give

    def get_extra_state(self):
        return self.give(self.kept)

    def set_extra_state(self, state):
        self.kept = state


def seeded(build, seed):
    torch.manual_seed(seed)
    return build(seed)


@pytest.mark.parametrize(
    "build",
    [
        lambda n: Holder({"n": n, f"only {n}": [n] * n, "scale": torch.full([n + 1], 0.5)}),
        lambda n: Holder([n] * n),
        lambda n: Holder({n, "text"}),
        lambda n: Holder(SimpleNamespace(n=n)),
        lambda n: Holder(torch.full([2], n)),
        lambda n: Holder(torch.full([2], n), lambda kept: {"version": 1, "view": (kept[:], None)}),
        lambda n: Holder(np.full(2, n), lambda kept: [kept]),
        lambda n: Holder(None),
        lambda n: Holder(7, lambda kept: {"made": torch.tensor(kept), "set": set("abcdef")}),
    ],
    ids=["dict", "list", "set", "object", "tensor", "view", "array", "None", "equal copy"],
)
def test_extra_state_that_can_be_reached_is_updated_in_place(hvd, world, build):
    model, expected = seeded(build, world.rank), seeded(build, 1)
    identity = id(model.kept)
    hvd.broadcast_parameters(model.state_dict(), 1)
    assert id(model.kept) == identity
    assert torch.equal(model.weight, expected.weight)
    assert_identical(model.kept, expected.kept)
    assert hvd.diverged_parameters(model.state_dict()) == []


@pytest.mark.parametrize(
    "give",
    [
        lambda n: n,
        lambda n: n or None,
        lambda n: {"n": n},
        lambda n: [{"n": n}] * 2,
        lambda n: SimpleNamespace(n=n),
        lambda n: torch.tensor(n),
        lambda n: torch.tensor([n, n]).view(2, 1),
        lambda n: torch.frombuffer(bytearray([n] * (n + 1)), dtype=torch.uint8),
        lambda n: torch.tensor([n + 1]).to_sparse(),
    ],
    ids=["number", "None", "dict", "twice", "object", "tensor", "view", "bytes", "sparse"],
)
def test_extra_state_that_is_a_copy_and_differs_is_refused(hvd, world, give):
    model = nn.Sequential(Holder(world.rank // 2, give))
    assert "0._extra_state" in hvd.diverged_parameters(model.state_dict())
    for form in (lambda state: state, dict, lambda state: state.items(), lambda s: [*s.items()]):
        with pytest.raises(hvd.MismatchError, match=r"'0._extra_state': on rank 2 .*load_state"):
            hvd.broadcast_parameters(form(model.state_dict()), 0)


def test_a_copy_that_a_hook_made_is_refused_but_a_checkpoint_is_overwritten(hvd, world):
    def halve(module, state, prefix, _):
        state["weight"] = state["weight"].half()

    model = seeded(Holder, world.rank)
    checkpoint = copy.deepcopy(model.state_dict())
    hvd.broadcast_parameters(checkpoint, 1)
    assert_identical(checkpoint, seeded(Holder, 1).state_dict())
    model.kept = 0
    model._register_state_dict_hook(halve)
    with pytest.raises(hvd.MismatchError, match="about 'weight':"):
        hvd.broadcast_parameters(model.state_dict(), 1)
    with pytest.raises(hvd.MismatchError, match="about 'weight':"):
        hvd.broadcast_parameters(dict(model.state_dict()), 1)


def test_the_programs_own_tensors_are_overwritten_however_it_holds_them(hvd, world):
    array, kept = np.full(2, world.rank), {"epoch": torch.tensor(world.rank)}
    hvd.broadcast_parameters(kept, 1)
    hvd.broadcast_parameters({"array": torch.from_numpy(array), "kept": kept["epoch"]}, 2)
    assert (array.tolist(), kept["epoch"].item()) == ([2, 2], 1)


def unusual_tensors(seed):
    model, values = nn.Linear(3, 3).to(torch.float8_e4m3fn), torch.randn(3, 4)
    model.register_buffer("transposed", values.to(torch.float8_e5m2).T)
    model.register_buffer("coo", values.tril(seed).to_sparse())
    model.register_buffer("csr", values.tril(seed).to_sparse_csr())
    model.register_buffer("quantized", torch.quantize_per_tensor(values, 1 + seed, 0, torch.qint8))
    model.sparse = nn.Parameter(values.to_sparse())
    return model


@pytest.mark.filterwarnings("ignore:.*(beta state|deprecated)")
def test_tensors_that_the_engine_lacks(hvd, world):
    model, expected = seeded(unusual_tensors, world.rank), seeded(unusual_tensors, 1)
    assert hvd.diverged_parameters(model.state_dict()) == sorted(model.state_dict())
    hvd.broadcast_parameters(model.state_dict(), 1)
    assert hvd.diverged_parameters(model.state_dict()) == []
    for name, value in model.state_dict().items():
        own, roots = (
            t.dequantize() if t.is_quantized else t.to_dense().float()
            for t in (value, expected.state_dict()[name])
        )
        assert torch.equal(own, roots), name


def quantized(seed):
    layers = nn.Sequential(nn.Linear(2, 2), nn.LSTM(2, 2))
    model = torch.ao.quantization.quantize_dynamic(layers)
    convolution = torch.ao.nn.quantized.Conv1d(1, 1, 1)
    weight = torch.quantize_per_tensor(torch.full([1, 1, 1], 1.0 + seed), 1, 0, torch.qint8)
    convolution.set_weight_bias(weight, None)
    return model.append(convolution)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_packed_weights_are_equal_or_refused_or_loaded_by_an_elastic_state(hvd, world):
    hvd.broadcast_parameters(seeded(quantized, 0).state_dict(), 0)
    model = seeded(quantized, world.rank)
    with pytest.raises(hvd.MismatchError, match=r"0\._packed_params.*1\._all_weight.*2\.weight"):
        hvd.broadcast_parameters(model.state_dict(), 0)
    hvd.elastic.TorchState(model).sync()
    expected, inputs = seeded(quantized, 0), torch.ones(1, 1, 2)
    assert torch.equal(model[:2](inputs)[0], expected[:2](inputs)[0])
    assert model[2].weight().dequantize().item() == 1


@pytest.mark.parametrize(
    ("build", "advice"),
    [(lambda: nn.Linear(2, 2, device="meta"), "to_empty"), (lambda: nn.LazyLinear(2), "forward")],
    ids=["meta", "lazy"],
)
def test_a_model_without_values_on_one_rank_is_refused_on_all(hvd, world, build, advice):
    model = build() if world.rank == 1 else nn.Linear(2, 2)
    with pytest.raises(ValueError, match=rf"on rank 1, params\['bias'\] .*{advice}"):
        hvd.broadcast_parameters(model.state_dict(), 0)


def kept_objects(optimizer):
    groups, states = optimizer.param_groups, list(optimizer.state.values())
    options = [group[key] for group in groups for key in ("params", "lr")]
    return [groups, *groups, *options, optimizer.state, *states, *(s["exp_avg"] for s in states)]


class Outer(torch.optim.Optimizer):
    """Shares the groups of an optimizer inside, and has state of its own, as SAM does."""

    def __init__(self, parameters, **options):
        super().__init__(parameters, options)
        self.inner = torch.optim.Adam(self.param_groups, **options)
        self.param_groups, self.state = self.inner.param_groups, self.inner.state
        self.steps = 0

    def step(self):
        self.steps += 1
        self.inner.step()

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "steps": self.steps}

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved["inner"])
        self.param_groups, self.state = self.inner.param_groups, self.inner.state
        self.steps = saved["steps"]


def stepped(kind, seed, steps=1):
    model = mlp()
    optimizer = kind(model.parameters(), lr=torch.tensor(0.1 + seed))
    for step in range(steps):
        error(model, seed + step).backward()
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("kind", [torch.optim.Adam, Outer])
@pytest.mark.parametrize("how", ["broadcast", "sync", "restore"])
def test_an_optimizer_keeps_its_objects(hvd, world, kind, how):
    optimizer = stepped(kind, 0, 2) if how == "restore" else stepped(kind, world.rank, 2)
    state, before = hvd.elastic.TorchState(optimizer=optimizer), kept_objects(optimizer)
    if how == "broadcast":
        hvd.broadcast_optimizer_state(optimizer, 0)
    else:
        optimizer.param_groups[0]["lr"] += world.rank
        if world.rank:
            optimizer.step()
        getattr(state, how)()
    for holder in (optimizer, getattr(optimizer, "inner", optimizer)):
        assert list(map(id, kept_objects(holder))) == list(map(id, before))
    assert_identical(optimizer.state_dict(), stepped(kind, 0, 2).state_dict())


def test_state_of_any_form_arrives_and_overwrites_nothing_else(hvd, world):
    def build(rank):
        model = mlp()
        first, second = model[0].weight, model[0].bias
        optimizer = sgd([{"params": [first]}, {"params": [second]}], lr=torch.tensor(1.0))
        if rank == 0:  # On the others, the groups share one tensor.
            optimizer.param_groups[1]["lr"] = torch.tensor(2.0)
        optimizer.state["steps"] = {"count": rank}
        start = first.detach() if rank else torch.zeros_like(first)
        optimizer.state[first] = {"start": start, "phase": "up", "rows": [torch.tensor([rank])]}
        return model, optimizer

    model, optimizer = build(world.rank)
    hvd.broadcast_optimizer_state(optimizer, 0)
    assert_identical(optimizer.state_dict(), build(0)[1].state_dict())
    assert_identical(model.state_dict(), mlp().state_dict())


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.LBFGS])
@pytest.mark.parametrize("names", ["named_parameters", "param_names", "model"])
def test_state_matches_by_name(hvd, world, kind, names):
    def build(shift):
        model = mlp(0, (5, 5, 3))
        pairs = list(model.named_parameters())
        pairs = pairs[shift:] + pairs[:shift]
        return model, kind(pairs if names == "param_names" else [p for _, p in pairs], lr=0.01)

    def step(model, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = error(model, 0)
            loss.backward()
            return loss

        optimizer.step(closure)

    (model, optimizer), (reference, expected) = build(world.rank), build(0)
    order = list(map(id, optimizer.param_groups[0]["params"]))
    step(reference, expected)
    if world.rank == 0:
        step(model, optimizer)
    hvd.broadcast_parameters(model.state_dict(), 0)
    if names == "named_parameters":
        hvd.broadcast_optimizer_state(
            hvd.DistributedOptimizer(optimizer, model.named_parameters()), 0
        )
    else:
        hvd.broadcast_optimizer_state(optimizer, 0, model if names == "model" else None)
    [group] = optimizer.param_groups
    if kind is torch.optim.Adam:
        assert list(map(id, group["params"])) == order
    for name, parameter in zip(group.get("param_names", ()), group["params"], strict=False):
        assert model.get_parameter(name) is parameter
    gc.collect()  # The wrapper goes, and each rank steps alone.
    step(model, optimizer)
    step(reference, expected)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_parameters_in_different_groups_are_a_mismatch(hvd, world):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    groups = [{"params": layer.parameters()} for layer in model][:: -1 if world.rank == 2 else 1]
    with pytest.raises(hvd.MismatchError, match=r"rank 2: 0\.bias, \[2\] in group 1"):
        hvd.broadcast_optimizer_state(sgd(groups), 0, model)


def test_an_elastic_state_can_restore_extra_state_twice(hvd):
    model = Holder({"seen": 0})
    state = hvd.elastic.TorchState(model)
    for _ in range(2):
        model.kept["seen"] += 1
        state.restore()
        assert model.kept == {"seen": 0}
