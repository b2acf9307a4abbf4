"""SyncBatchNorm against torch's own layer, in float64, on the joined batch."""

import copy
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hvdlib.torch import SyncBatchNorm
from torch_adapter.reference import OnRanks, batch, bits, sgd

pytestmark = [pytest.mark.ranks(4), pytest.mark.filterwarnings("ignore:.*(torch.jit|TorchScript)")]


def compare(world, sizes, extent=(), mean=0, dtype=torch.float32, tolerance=2e-5, **options):
    synced = SyncBatchNorm(3, **options)
    for parameter in synced.parameters():
        parameter.data = batch(7, shape=[3], dtype=torch.float32)
    plain = nn.BatchNorm2d(3, **options) if len(extent) == 2 else nn.BatchNorm1d(3, **options)
    plain.double().load_state_dict(synced.state_dict())
    mine = slice(sum(sizes[: world.rank]), sum(sizes[: world.rank + 1]))

    def close(actual, expected):
        torch.testing.assert_close(
            actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False
        )

    for step in range(3):
        shape = (sum(sizes), 3, *extent)
        inputs = (batch(step, shape=shape) + mean).to(dtype)
        incoming = batch(step, 1, shape=shape, dtype=dtype)
        own, joined = inputs[mine].clone().requires_grad_(), inputs.double().requires_grad_()
        result, expected = synced(own), plain(joined)
        result.backward(incoming[mine])
        expected.backward(incoming.double())
        assert result.dtype == dtype
        close(result, expected[mine])
        close(own.grad, joined.grad[mine])
    for ours, theirs in zip(synced.parameters(), plain.parameters(), strict=True):
        close(sum(world.gather(ours.grad)), theirs.grad)
    close(synced.state_dict(), plain.state_dict())
    assert len(set(world.gather(tuple(map(bits, synced.buffers()))))) == 1


@pytest.mark.parametrize("sizes", [(1, 2, 3, 4), (0, 1, 2, 1), (0, 0, 5, 0)])
@pytest.mark.parametrize("extent", [(), (2, 3)])
@pytest.mark.parametrize("mean", [0, 1e4])
def test_uneven_and_empty_batches(hvd, world, sizes, extent, mean):
    compare(world, sizes, extent, mean)


@pytest.mark.parametrize(
    "options",
    [
        {"momentum": None},
        {"affine": False, "eps": 0.1},
        {"track_running_stats": False},
        {"dtype": torch.bfloat16, "tolerance": 2e-2},
        {"dtype": torch.float16, "tolerance": 2e-3, "mean": 1000},
    ],
    ids=["cumulative", "no affine", "no statistics", "bfloat16", "float16"],
)
def test_options(hvd, world, options):
    compare(world, (1, 2, 3, 4), (5,), **options)


def test_too_few_values_over_all_ranks(hvd, world):
    layer = SyncBatchNorm(3)
    assert layer(torch.ones(0, 3)).shape == (0, 3)
    assert layer.running_var.tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="more than 1 value"):
        layer(torch.ones(int(world.rank == 2), 3))


def test_the_ranks_are_those_at_the_time_of_the_call(start, world):
    layer = SyncBatchNorm(1, momentum=1.0)
    hvd = start()
    layer(torch.full([2, 1], float(world.rank)))
    assert layer.running_mean.item() == 1.5
    layer.process_set = hvd.add_process_set([1, 3])
    layer(torch.full([2, 1], float(world.rank)))
    assert layer.running_mean.item() == [0, 2, 2, 2][world.rank]
    hvd.remove_process_set(layer.process_set)


def network():
    torch.manual_seed(0)
    shared = nn.BatchNorm1d(4)
    head = nn.Sequential(nn.Flatten(), nn.Linear(16, 4), shared, nn.Tanh(), shared)
    return nn.Sequential(
        nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.ReLU(inplace=True), head
    ).double()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_converted_network_trains_like_the_plain_one(hvd, world, compiled):
    plain, model = network(), network()
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()))
    assert SyncBatchNorm.convert_sync_batchnorm(model) is model
    assert type(model[1]) is type(model[3][2]) is SyncBatchNorm
    assert model[3][2] is model[3][4]
    forward = torch.compile(model, backend="aot_eager") if compiled else model

    def images(step):
        return batch(step, shape=(6, 2, 3, 3))

    OnRanks().train(
        optimizer, model, lambda rank, step: forward(images(step)[rank::2]).sin().mean()
    )
    OnRanks().train(
        sgd(plain.parameters()), plain, lambda _, step: plain(images(step)).sin().mean()
    )
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.ranks(1)
def test_what_the_converter_keeps_and_leaves():
    class WithActivation(nn.BatchNorm1d):
        def forward(self, values):
            return super().forward(values).relu()

    frozen = nn.BatchNorm3d(2, eps=0.5, momentum=None).requires_grad_(False).eval()
    converted = SyncBatchNorm.convert_sync_batchnorm(frozen)
    assert (converted.eps, converted.momentum, converted.training) == (0.5, None, False)
    assert converted.weight is frozen.weight
    assert copy.deepcopy(converted).process_set is converted.process_set
    assert type(SyncBatchNorm.convert_sync_batchnorm(nn.InstanceNorm1d(2))) is nn.InstanceNorm1d
    model = nn.Sequential(nn.BatchNorm1d(2), WithActivation(2))
    with pytest.raises(ValueError, match=r"'1', a WithActivation: it has a forward\(\) of its own"):
        SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[0]) is nn.BatchNorm1d
    with pytest.raises(ValueError, match="forward pass"):
        SyncBatchNorm.convert_sync_batchnorm(nn.LazyBatchNorm1d())


@pytest.mark.ranks(1)
def test_the_converter_keeps_attributes_and_hooks():
    layer, seen = nn.BatchNorm1d(2), []
    layer.qconfig, layer.bias = "a qconfig", None
    layer.register_buffer("extra", torch.ones(1), persistent=False)
    handle = layer.register_forward_hook(lambda module, *_: seen.append(module))
    layer._register_load_state_dict_pre_hook(lambda m, *_: seen.append(m), with_module=True)
    state = layer.state_dict()
    layer = SyncBatchNorm.convert_sync_batchnorm(layer).eval()
    assert (layer.qconfig, layer.bias, layer.extra.item()) == ("a qconfig", None, 1)
    layer.load_state_dict(state)
    layer(torch.ones(2, 2))
    handle.remove()
    layer(torch.ones(2, 2))
    assert seen == [layer, layer]


HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
WITHOUT_HVDLIB = """
import sys
sys.modules["hvdlib"] = None
import torch
saved = torch.load("saved.pt", weights_only=False)
exported = torch.export.load("model.pt2").module()
torch.testing.assert_close(exported(saved["images"]), saved["result"])
saved["plain"].load_state_dict(saved["state"])
torch.testing.assert_close(saved["plain"].eval()(saved["images"]), saved["result"])
for model in (saved["fx"], *(torch.jit.load(name) for name in saved["TorchScript"])):
    torch.testing.assert_close(model(saved["images"]), saved["result"])
assert type(saved["optimizer"]) is torch.optim.SGD and len(saved["optimizer"].state) == 8
"""


@pytest.mark.ranks(2)
def test_what_is_saved_loads_without_hvdlib(hvd, world):
    model = SyncBatchNorm.convert_sync_batchnorm(network())
    images = batch(world.rank, shape=(3, 2, 3, 3))
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()))
    OnRanks().train(optimizer, model, lambda *_: model(images).sin().mean())
    if world.rank == 0:
        exported = torch.export.export(model.eval(), (images,))
        torch.export.save(exported, world.tmp_path / "model.pt2")
        saved = {"images": images, "result": model(images), "state": model.state_dict()}
        saved["fx"] = torch.fx.symbolic_trace(model)
        saved["TorchScript"] = ["scripted.pt", "traced.pt"] if HAS_TORCHSCRIPT else []
        if HAS_TORCHSCRIPT:
            torch.jit.script(model).save(world.tmp_path / "scripted.pt")
            torch.jit.trace(model, images).save(world.tmp_path / "traced.pt")
        torch.save(
            saved | {"plain": network(), "optimizer": optimizer}, world.tmp_path / "saved.pt"
        )
        subprocess.run([sys.executable, "-c", WITHOUT_HVDLIB], cwd=world.tmp_path, check=True)


@pytest.mark.ranks(2)
def test_a_traced_or_exported_model_trains_synchronised_or_not_at_all(hvd, world):
    model, images = SyncBatchNorm.convert_sync_batchnorm(network()), batch(0, shape=(6, 2, 3, 3))
    own = images[world.rank :: 2]
    result = torch.fx.symbolic_trace(model)(own)
    torch.testing.assert_close(result, network()(images)[world.rank :: 2])
    with pytest.raises(RuntimeError, match=r"call eval\(\) first"):
        torch.export.export(model, (own,))
    for part, inputs in [(model, own), (model[1], batch(0, shape=(2, 4)))]:
        with pytest.raises(AssertionError, match="cannot train"):
            torch.fx.symbolic_trace(part.eval()).train()(inputs)


@pytest.mark.ranks(2)
@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
def test_a_scripted_model_only_evaluates(hvd, world):
    model = SyncBatchNorm.convert_sync_batchnorm(network())
    own = batch(0, shape=(6, 2, 3, 3))[world.rank :: 2]
    with pytest.raises(RuntimeError, match=r"call eval\(\) first"):
        torch.jit.trace(model, (own,))
    with pytest.raises(torch.jit.Error, match="cannot synchronise"):
        torch.jit.script(model)(own)
    for part, inputs in [(model, own), (model[1], batch(0, shape=(2, 4)))]:
        traced = torch.fx.symbolic_trace(part.eval())
        torch.testing.assert_close(torch.jit.script(traced)(inputs), part(inputs))
    bare = SyncBatchNorm(2, momentum=None, affine=False, track_running_stats=False).eval()
    torch.testing.assert_close(torch.jit.script(bare)(own), bare(own))


def norm():
    return SyncBatchNorm(3, dtype=torch.float64)


def reloaded(module):
    return pickle.loads(pickle.dumps(module))


def on_two_lines(rank):
    first = norm()
    second = norm()
    return first, second


def with_copy(duplicate):
    model = nn.Sequential(norm())
    return model, duplicate(model)


def in_any_order(rank):
    heads = nn.ModuleDict({name: norm() for name in "ab"[:: -1 if rank else 1]})
    return heads["a"], heads["b"], heads


def loaded_on_one_rank(rank):
    heads = nn.ModuleList([norm(), norm()])
    return reloaded(heads) if rank else heads


PAIRS = {
    "list": lambda rank: [norm() for _ in range(2)],
    "two lines": on_two_lines,
    "clones": lambda rank: [copy.deepcopy(layer) for layer in [norm()] * 2],
    "deep copy": lambda rank: with_copy(copy.deepcopy),
    "pickle": lambda rank: with_copy(reloaded),
    "loaded on one rank": loaded_on_one_rank,
    "built in any order": in_any_order,
    "last of more models": lambda rank: (
        *(models := [nn.ModuleList([norm(), norm()]) for _ in range(rank + 1)])[-1],
        models,
    ),
    "other sizes": lambda rank: [norm(), nn.Sequential(nn.ZeroPad1d(1), SyncBatchNorm(5).double())],
}


def assert_synchronised(layer, ranks, rank):
    inputs = batch(1, shape=(2 * len(ranks), 3))
    mine = slice(ranks.index(rank), None, len(ranks))
    own, joined = inputs[mine].clone().requires_grad_(), inputs.requires_grad_()
    layer(own).sin().sum().backward()
    nn.BatchNorm1d(3).double()(joined).sin().sum().backward()
    torch.testing.assert_close(own.grad, joined.grad[mine])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", PAIRS)
def test_replicas_match_and_different_layers_do_not(hvd, world, kind):
    spare = [norm() for _ in range(world.rank)]
    layers = PAIRS[kind](world.rank)
    for _ in ("before they have paired", "and after"):
        with pytest.raises(hvd.MismatchError, match=r"(different|not in the same) SyncBatchNorm"):
            layers[world.rank](batch(0, shape=(2, 3)))
        assert_synchronised(layers[0], [0, 1], world.rank)
        layers[1](batch(0, shape=(2, 3)))
    del spare


@pytest.mark.ranks(3)
def test_layers_match_across_joins_and_replacements(hvd, world):
    template = nn.Sequential(norm())
    model = hvd.broadcast_object(template)
    for active in ([0, 1], [1, 2], [0, 1, 2]):
        if world.rank in active:
            assert_synchronised(model, active, world.rank)
        hvd.join()
    if world.rank == 2:  # as a worker that starts later does
        model = nn.Sequential(nn.Sequential(norm()))
    assert_synchronised(model, [0, 1, 2], world.rank)


@pytest.mark.ranks(2)
def test_one_ranks_copy_stands_for_the_layer_only_while_it_is_exact(hvd, world):
    layer = norm()
    assert_synchronised(layer, [0, 1], world.rank)
    stale = copy.deepcopy(layer) if world.rank else layer
    assert_synchronised(layer, [0, 1], world.rank)
    with pytest.raises(hvd.MismatchError, match="different SyncBatchNorm layers"):
        stale(batch(0, shape=(2, 3)))
    assert_synchronised(hvd.broadcast_object(layer), [0, 1], world.rank)


@pytest.mark.ranks(2)
def test_ranks_that_part_in_backward_are_refused(hvd, world):
    layer, inputs = norm(), batch(world.rank, shape=(2, 3)).requires_grad_()
    with pytest.raises(hvd.MismatchError, match="different calls of one"):
        [layer(inputs), layer(inputs + 1)][world.rank].sum().backward()
    # Five channels and a count are as many numbers as the two moments of three.
    result, wide = layer(inputs), SyncBatchNorm(5)
    with pytest.raises(hvd.MismatchError, match="forward while others run one backward"):
        wide(torch.ones(2, 5)) if world.rank else result.sum().backward()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_second_derivatives(hvd, world, reentrant):
    def gradient(layer, inputs):
        def twice(values):
            return layer(layer(values).tanh()).sin()

        inputs = inputs.clone().requires_grad_()
        [slope] = torch.autograd.grad(twice(inputs).sum(), inputs, create_graph=True)
        (slope.square() + checkpoint(twice, inputs, use_reentrant=reentrant)).sum().backward()
        return inputs.grad

    inputs, mine = batch(0, shape=(6, 3)), slice(world.rank, None, 2)
    expected = gradient(nn.BatchNorm1d(3).double(), inputs)
    torch.testing.assert_close(gradient(norm(), inputs[mine]), expected[mine])


@pytest.mark.ranks(2)
def test_a_pickle_holds_only_what_batch_norm_has_and_the_process_set(hvd, world):
    """So it has been in every release, whose pickles therefore load."""
    layer = norm()
    assert_synchronised(layer, [0, 1], world.rank)
    assert vars(layer).keys() == {*vars(nn.BatchNorm1d(3)), "process_set"}
    for protocol in (1, pickle.HIGHEST_PROTOCOL):
        assert_synchronised(pickle.loads(pickle.dumps(layer, protocol)), [0, 1], world.rank)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compiled", [False, True])
def test_torchs_own_layer_warns_once_that_nothing_synchronises_it(hvd, compiled):
    model, inputs = nn.Sequential(nn.SyncBatchNorm(2), nn.SyncBatchNorm(2)), torch.randn(3, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.eval()(inputs)
        assert not caught
        forward = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
        for _ in range(2):
            forward.train()(inputs)
    assert sum("convert_sync_batchnorm" in str(warning.message) for warning in caught) == 1
