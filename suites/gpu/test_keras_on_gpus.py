"""Keras on torch's CUDA tensors, against one process on the CPU."""

import sys
from importlib.util import find_spec

import numpy as np
import pytest

from gpu.test_torch_on_gpus import on_gpus

__all__ = ["on_gpus"]

pytestmark = [
    pytest.mark.ranks(1),
    pytest.mark.skipif(find_spec("keras") is None, reason="keras is not installed"),
]


def test_parallel_branches_and_the_replica_check(on_gpus):
    def program(rank):
        sys.modules["tensorflow"] = None  # which Keras would import for nothing
        import keras
        import torch

        import hvdlib.keras as hvd

        hvd.init()
        assert hvd.pin_device(allow_sharing=True) is not None

        def loss_of(x, norm):
            first, second, third = (norm() for _ in range(3))
            short = first(x * 2, training=True).tanh()
            long = third(second(x + 1, training=True).tanh(), training=True).sigmoid()
            return (short + long).square().sum()

        def devices_of_nodes(loss):
            seen, stack = set(), [loss.grad_fn]
            while stack:
                if (node := stack.pop()) is not None and node not in seen:
                    seen.add(node)
                    stack += [earlier for earlier, _ in node.next_functions]
            return {given.device.type for node in seen for given in node._input_metadata}

        whole = torch.tensor(np.random.default_rng(0).normal(size=(8, 4)).astype("float32"))
        own = whole[rank::2].cuda().requires_grad_()
        with keras.device("cpu"):
            loss_of(whole.requires_grad_(), keras.layers.BatchNormalization).backward()
        loss = loss_of(own, hvd.SyncBatchNormalization)
        # A node on the CPU would race with the device's thread, and only sometimes lose.
        assert devices_of_nodes(loss) == {"cuda"}
        loss.backward()
        np.testing.assert_allclose(own.grad.cpu(), whole.grad[rank::2], rtol=1e-3, atol=1e-5)

        weight = keras.Variable([0.0, 1.0 + rank])
        assert weight.value.is_cuda
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD())
        optimizer.apply([keras.ops.ones(2)], [weight])
        with pytest.raises(hvd.DivergenceError, match="by up to 1,"):
            optimizer.apply([keras.ops.ones(2)], [weight])

    on_gpus(program, KERAS_BACKEND="torch").succeed(120)
