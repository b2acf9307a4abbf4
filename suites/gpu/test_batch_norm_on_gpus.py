"""Synchronised batch norm on CUDA tensors: its values, its errors, and that no host waits."""

import sys
from contextlib import contextmanager
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest

from gpu.rank import no_host_waits
from gpu.test_torch_on_gpus import on_gpus, start
from jobs.inside_rank import caught

__all__ = ["on_gpus"]

pytestmark = pytest.mark.ranks(1)


def test_two_derivatives_equal_one_process_and_no_host_waits(on_gpus):
    def program(rank):
        torch, hvd = start()

        def run(layer, inputs):
            result = layer(inputs).sin()
            [slope] = torch.autograd.grad(result.sum(), inputs, create_graph=True)
            (slope.square() + result).sum().backward()
            return result, slope, inputs.grad

        torch.manual_seed(0)
        for momentum in (0.1, None):
            options = {"momentum": momentum, "dtype": torch.float64}
            plain = torch.nn.BatchNorm1d(3, **options)
            synced = hvd.SyncBatchNorm(3, **options).cuda()
            for _ in range(2):  # The first calls connect NCCL, and match the layers.
                run(synced, torch.randn(2, 3, 2).double().cuda().requires_grad_())
            synced.reset_running_stats()
            synced.zero_grad()
            for first, second in [(2, 5), (0, 4), (3, 0)]:
                joined = torch.randn(first + second, 3, 2, dtype=torch.float64) + 100
                mine = [slice(first), slice(first, None)][rank]
                own = joined[mine].cuda().requires_grad_()
                with no_host_waits():
                    results = run(synced, own)
                expected = run(plain, joined.requires_grad_())
                for result, whole in zip(results, expected, strict=True):
                    torch.testing.assert_close(result.cpu(), whole[mine])
            for own, whole in zip(synced.parameters(), plain.parameters(), strict=True):
                torch.testing.assert_close(hvd.allreduce(own.grad, op=hvd.Sum).cpu(), whole.grad)

            nothing = torch.zeros(0, 3, 2, dtype=torch.float64)
            own = nothing.cuda().requires_grad_()
            with no_host_waits():
                synced(own).sum().backward()
            plain(nothing)
            for name, whole in plain.state_dict().items():
                torch.testing.assert_close(synced.state_dict()[name].cpu(), whole)

    on_gpus(program).succeed(120)


def test_ranks_that_differ_are_told_how_and_stay_in_step(on_gpus):
    def program(rank):
        torch, hvd = start()

        @contextmanager
        def refused(message):
            with pytest.raises(hvd.MismatchError, match=message):
                yield
            assert hvd.allreduce(torch.ones(1), op=hvd.Sum).item() == 2

        layer, other, wide = (hvd.SyncBatchNorm(size).cuda() for size in (3, 3, 5))
        inputs, wider = (torch.randn(4, size).cuda().requires_grad_() for size in (3, 5))
        other(layer(inputs))
        with refused("different SyncBatchNorm layers at the same time"):
            [layer, other][rank](inputs)
        with refused("(?s)not in the same SyncBatchNorm layer.*shape"):
            wide(wider) if rank else layer(inputs)
        with refused("different calls of one"):
            [layer(inputs), layer(inputs + 1)][rank].sum().backward()
        # Five channels and a count are as many numbers as the two moments of three.
        result = layer(inputs)
        with refused("forward while others run one backward"):
            wide(wider) if rank else result.sum().backward()
        with refused("CPU or GPU"):
            layer(inputs) if rank else other.cpu()(inputs.cpu())
        with pytest.raises(ValueError, match="more than 1 value"):
            layer(inputs[:rank])

    on_gpus(program).succeed(120)


def test_a_rank_that_has_joined_adds_nothing(on_gpus):
    def program(rank):
        torch, hvd = start()
        layer, inputs = hvd.SyncBatchNorm(3).cuda(), torch.randn(4, 3, requires_grad=True)
        own = inputs.detach().cuda().requires_grad_()
        layer(own)
        if rank == 0:
            layer(own).sin().sum().backward()
            torch.nn.BatchNorm1d(3)(inputs).sin().sum().backward()
            torch.testing.assert_close(own.grad.cpu(), inputs.grad, rtol=1e-3, atol=1e-4)
        hvd.join()

    on_gpus(program).succeed(120)


def test_an_interrupted_wait_fails_the_peer_too(on_gpus):
    def program(rank):
        torch, hvd = start()
        layer, inputs = hvd.SyncBatchNorm(3).cuda(), torch.randn(4, 3).cuda()
        layer(inputs).cpu()
        hvd.barrier()
        if rank == 0:
            mock.patch("hvdlib.torch._followed.follow", side_effect=KeyboardInterrupt).start()
        error = caught(layer, inputs)
        assert isinstance(error, hvd.HorovodInternalError if rank else KeyboardInterrupt)
        assert rank == 0 or "interrupted by KeyboardInterrupt" in str(error)

    on_gpus(program).succeed(120)


@pytest.mark.skipif(find_spec("keras") is None, reason="keras is not installed")
def test_keras_adds_no_host_waits(on_gpus):
    def program(rank):
        sys.modules["tensorflow"] = None  # which Keras would import for nothing
        import keras

        import hvdlib.keras as hvd
        from hvdlib._core.reduce_options import ReduceOptions
        from hvdlib.keras._backends import torch as backend

        torch, _ = start()
        # Keras's own code around these copies numbers to the device, which waits.
        everyone, layer = hvd.global_process_set, hvd.SyncBatchNormalization()
        whole = torch.tensor(np.random.default_rng(0).normal(size=(7, 4)).astype("float32"))
        own = whole[rank::2].cuda().requires_grad_()
        mask = (torch.arange(6) < 2 + 4 * rank).view(2, 3).cuda()
        weights = [keras.Variable([0.0, 0.0]) for _ in range(3)]
        ones, loss = torch.ones(2).cuda(), torch.ones([]).cuda().requires_grad_()
        gradients = [ones * (rank + 1), ones if rank else None, None]

        def step():
            own.grad = loss.grad = None
            sum(layer._moments(own, None)).sum().backward()
            backend.weigh_by_entries(loss, mask, everyone, "entries").backward()
            return backend.reduce(gradients, weights, [], ReduceOptions())

        step()
        with no_host_waits():
            reduced = step()
        assert [r if r is None else r.tolist() for r in reduced] == [[1.5] * 2, [0.5] * 2, None]
        assert loss.grad.item() == [0.5, 1.5][rank]
        whole.requires_grad_()
        (2 * (whole.mean(0) + whole.var(0, correction=0))).sum().backward()
        torch.testing.assert_close(own.grad.cpu(), whole.grad[rank::2])
        if rank == 0:
            with keras.device("cpu"):
                weights = [keras.Variable([0.0, 0.0]) for _ in range(3)]
        with pytest.raises(hvd.MismatchError, match="CPU or GPU"):
            backend.reduce(gradients, weights, [], ReduceOptions())

    on_gpus(program, KERAS_BACKEND="torch").succeed(120)
