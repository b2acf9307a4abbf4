"""What Horovod's clients reach for besides the documented names."""

import importlib
import runpy
import subprocess
import sys

import pytest
import torch
from hvdlib.torch.compression import Compressor, FP16Compressor, NoneCompressor

import hvdlib.torch

CLIENT = """
import hvdlib.compat; hvdlib.compat.install()
import horovod.torch as hvd
assert hvd.mpi_ops.Sum == hvd.Sum and hvd.functions.broadcast_object is hvd.broadcast_object
assert hvd.optimizer.DistributedOptimizer is hvd.DistributedOptimizer
assert hvd.sync_batch_norm.SyncBatchNorm is hvd.SyncBatchNorm
assert hvd.elastic.state.TorchState and hvd.elastic.sampler.ElasticSampler

import horovod, os
assert horovod.common.exceptions.HorovodInternalError is hvd.HorovodInternalError
assert horovod.runner.run is horovod.run and not hasattr(horovod, "mxnet")
import horovod.torch.compression
from horovod.torch.compression import Compressor
from horovod.torch.mpi_ops import *
assert horovod.torch.compression.Compressor is Compressor and allreduce is hvd.allreduce

from horovod.common.util import env, extension_available, gpu_available, nccl_built, split_list
assert nccl_built(verbose=True) == hvd.nccl_built() and gpu_available("torch") == hvd.cuda_built()
assert extension_available("torch") and not extension_available("mxnet")
assert split_list(list(range(5)), 3) == [[0, 1], [2, 3], [4]]
os.environ["OLD"] = "old"
with env(OLD="1", NEW="2", UNSET=None):
    assert [os.getenv(name) for name in ("OLD", "NEW", "UNSET")] == ["1", "2", None]
assert [os.getenv(name) for name in ("OLD", "NEW")] == ["old", None]
"""


@pytest.mark.ranks(1, timeout=300)
def test_submodules_are_attributes_and_can_be_imported():
    subprocess.run([sys.executable, "-c", CLIENT], check=True)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    "name", ["compression", "functions", "mpi_ops", "optimizer", "sync_batch_norm"]
)
def test_they_are_there_without_compat(name):
    module = importlib.import_module(f"hvdlib.torch.{name}")
    assert module is getattr(hvdlib.torch, name)
    assert all(hasattr(module, listed) for listed in module.__all__)
    assert not hasattr(module, "absent")


@pytest.mark.ranks(2)
def test_a_compressor_of_the_programs_own(hvd, world):
    class Rounding(Compressor):
        @staticmethod
        def compress(tensor):
            return FP16Compressor.compress(tensor.round())

        decompress = staticmethod(FP16Compressor.decompress)

    assert (hvd.Compression.none, hvd.Compression.fp16) == (NoneCompressor, FP16Compressor)
    assert all(issubclass(kind, Compressor) for kind in (NoneCompressor, FP16Compressor))
    given = torch.tensor([0.8, 2.1]) + world.rank
    assert hvd.allreduce(given, compression=Rounding).tolist() == [1.5, 2.5]
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1.0), compression=Rounding)
    weight.dot(given).backward()
    optimizer.step()
    assert weight.tolist() == [-1.5, -2.5]
    with pytest.raises(NotImplementedError, match="must define compress"):
        hvd.allreduce(given, compression=Compressor)


@pytest.mark.ranks(1)
def test_an_older_torch_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.7.1+cpu")
    with pytest.raises(ImportError, match=r"needs PyTorch 2\.8 or later, not 2\.7\.1\+cpu"):
        runpy.run_path(hvdlib.torch._internals.__file__)
