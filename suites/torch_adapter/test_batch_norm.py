"""SyncBatchNorm against torch's own layer, in float64, on the joined batch."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

from hvdlib.torch import SyncBatchNorm
from torch_adapter.reference import OnRanks, batch, bits, sgd

pytestmark = pytest.mark.ranks(4)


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
    with pytest.warns(UserWarning, match="WithActivation"):
        assert type(SyncBatchNorm.convert_sync_batchnorm(WithActivation(2))) is WithActivation
    with pytest.raises(ValueError, match="forward pass"):
        SyncBatchNorm.convert_sync_batchnorm(nn.LazyBatchNorm1d())


WITHOUT_HVDLIB = """
import sys
sys.modules["hvdlib"] = None
import torch
saved = torch.load("saved.pt", weights_only=False)
exported = torch.export.load("model.pt2").module()
torch.testing.assert_close(exported(saved["images"]), saved["result"])
saved["plain"].load_state_dict(saved["state"])
torch.testing.assert_close(saved["plain"].eval()(saved["images"]), saved["result"])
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
        torch.save(
            saved | {"plain": network(), "optimizer": optimizer}, world.tmp_path / "saved.pt"
        )
        subprocess.run([sys.executable, "-c", WITHOUT_HVDLIB], cwd=world.tmp_path, check=True)
