"""torch's CUDA tensors, and training on them, against one process on the CPU."""

import copy
import sys
import time
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest

from gpu import toolchain
from gpu.rank import held_by_handle, hold_until_synchronized, is_simulated, late_compression, route

pytestmark = pytest.mark.ranks(1)


@pytest.fixture
def on_gpus(on_gpus, request):
    if find_spec("torch") is None:
        pytest.skip("torch is not installed")
    device = {}
    if request.node.get_closest_marker("gpu") is None:
        device["SIMULATED_TORCH_DEVICE"] = toolchain.simulated_torch_device()
    return lambda program, **settings: on_gpus(program, 2, **device, **settings)


def start():
    import torch

    import hvdlib.torch as hvd

    hvd.init()
    assert hvd.pin_device(allow_sharing=True) is not None
    return torch, hvd


def test_collectives_and_their_gradients(on_gpus):
    def program(rank):
        torch, hvd = start()

        def check(result, expected):
            assert result.device == own.device
            assert result.cpu().tolist() == expected

        own = (torch.arange(4.0) + 10 * rank).cuda()
        check(hvd.allreduce(own.bfloat16(), op=hvd.Sum), [10, 12, 14, 16])
        check(hvd.allreduce(own, compression=hvd.Compression.fp16), [5, 6, 7, 8])
        check(hvd.allgather(own[rank:2]), [0, 1, 11])
        check(hvd.allgather(own[rank:2], out=torch.empty_like(own[1:])), [0, 1, 11])
        check(hvd.broadcast(own, 1), [10, 11, 12, 13])
        check(hvd.reducescatter(own[:3]), [[5, 6], [7]][rank])
        splits = torch.tensor([1, 3], dtype=torch.int32).cuda()
        check(hvd.alltoall(own, splits)[0], [[0, 10], [1, 2, 3, 11, 12, 13]][rank])
        changed = own.clone()
        hvd.synchronize(hvd.allreduce_async_(changed[::2], op=hvd.Max))
        check(changed, [10, 1 + 10 * rank, 12, 3 + 10 * rank])
        for function, expected in [
            (hvd.allreduce, 1.5),
            (hvd.allgather, 1.5),
            (lambda tensor: hvd.broadcast(tensor, 0), [1.5, 0][rank]),
        ]:
            leaf = own.clone().requires_grad_()
            (function(leaf).sum() * (rank + 1)).backward()
            check(leaf.grad, [expected] * 4)
        with pytest.raises(hvd.MismatchError, match="CPU or GPU"):
            hvd.allreduce(own if rank else own.cpu())

        late = torch.zeros(4).cuda()
        hvd.allreduce(late)  # CUDA waits for every stream when it loads a kernel
        stream, alone = torch.cuda.Stream(), [hvd.add_process_set([r]) for r in range(2)]
        with torch.cuda.stream(stream), held_by_handle(stream.cuda_stream):
            handle = hvd.allreduce_async(late.copy_(own))
            for _ in range(20):
                hvd.allreduce(torch.ones(1), process_set=alone[rank])
            assert not hvd.poll(handle)
        check(hvd.synchronize(handle), [5, 6, 7, 8])
        if is_simulated():
            with torch.cuda.stream(stream):
                compression = late_compression(stream.cuda_stream, torch.clone)
                decompressed = hvd.allreduce(own, compression=compression)
            check(decompressed, [5, 6, 7, 8])

    on_gpus(program).succeed(120)


def test_training_equals_one_process_on_the_joined_batch(on_gpus):
    def program(rank):
        torch, hvd = start()
        nn = torch.nn

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.on_cpu = nn.Linear(3, 4)
                self.body = nn.Sequential(nn.Linear(4, 200), nn.BatchNorm1d(200), nn.Tanh())
                self.wide, self.unused = nn.Linear(200, 200), nn.Linear(2, 2)

            def forward(self, batch):
                hidden = self.on_cpu(batch).to(self.wide.weight.device)
                return self.wide(self.body(hidden)).square().mean()

        def train(model, optimizer, batches):
            for step, batch in enumerate(batches):
                optimizer.zero_grad(set_to_none=step < 3)
                model(batch).backward()
                optimizer.step()

        torch.manual_seed(0)
        reference, batches = Model().double(), torch.randn(6, 8, 3, dtype=torch.float64)
        if rank == 1:
            torch.manual_seed(1)
        model = copy.deepcopy(reference) if rank == 0 else Model().double()
        model = hvd.SyncBatchNorm.convert_sync_batchnorm(model).cuda()
        model.on_cpu.cpu()
        options = {"lr": 0.1, "momentum": 0.9, "foreach": False}
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), **options))
        hvd.broadcast_parameters(model.state_dict(), 0)
        train(model, optimizer, batches[:1, rank::2])
        if rank == 1:
            optimizer.state.clear()
        hvd.broadcast_optimizer_state(optimizer, 0)
        train(model, optimizer, batches[1:, rank::2])
        train(reference, torch.optim.SGD(reference.parameters(), **options), batches)

        assert hvd.diverged_parameters(model.state_dict()) == []
        assert model.wide.weight.grad.is_cuda
        assert model.unused.weight.grad is None
        for name, expected in reference.state_dict().items():
            torch.testing.assert_close(model.state_dict()[name].cpu(), expected)

        # Autograd's thread ends this pass, and the main thread must still answer its sync request.
        optimizer.zero_grad()
        model.eval()
        if rank == 0:
            model(batches[0]).backward()
        hvd.barrier()
        optimizer.step()
        assert hvd.diverged_parameters(model.state_dict()) == []

    on_gpus(program).succeed(120)


def test_changed_gradients_and_diverged_weights_are_found_in_any_element(on_gpus):
    def program(rank):
        torch, hvd = start()
        sizes = {torch.float32: 5000, torch.bfloat16: 3, torch.float64: 1}
        weights = [torch.zeros(n, dtype=d).cuda().requires_grad_() for d, n in sizes.items()]
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=1, foreach=False))
        for step, changed in enumerate(weights):
            optimizer.zero_grad(set_to_none=step == 1)
            for _ in range(2):
                sum((weight * rank).sum() for weight in weights).backward()
            changed.grad.data[-2:] *= 1 - 2 * rank  # two signs, which a plain sum could miss
            optimizer.step()
        for weight in weights:
            assert weight.cpu().tolist() == ([-3] * len(weight) + [-2, -2])[-len(weight) :]

        def take_100_steps():
            for _ in range(100):
                optimizer.step()

        optimizer.zero_grad()
        weights[0].data[4097] += 2.0**-22 * rank  # rounding
        take_100_steps()
        assert hvd.diverged_parameters(weights) == []
        weights[0].data[4097] += 0.5 * rank
        with pytest.raises(hvd.DivergenceError, match=r"'parameter 0'.* by up to 0\.5,"):
            take_100_steps()

    on_gpus(program).succeed(120)


def test_batch_norms_on_parallel_branches_train_as_in_one_process(on_gpus):
    def program(rank):
        torch, hvd = start()
        nn = torch.nn

        class Branches(nn.Module):
            """Its norms have equal sizes, so ranks that swapped two would get no error."""

            def __init__(self):
                super().__init__()
                self.short, self.long = (
                    nn.Sequential(*[self.block() for _ in range(depth)]) for depth in (1, 2)
                )

            def block(self):
                return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())

            def forward(self, batch, slow):
                short = self.short(batch)
                if slow:  # as a kernel may be on one rank
                    short.register_hook(lambda _: time.sleep(0.05))
                return (short + self.long(batch)).square().mean()

        def train(model, optimizer, batches, slow):
            for batch in batches:
                optimizer.zero_grad()
                model(batch, slow).backward()
                optimizer.step()

        torch.manual_seed(0)
        reference, batches = Branches().double(), torch.randn(8, 8, 4, dtype=torch.float64)
        model = hvd.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference)).cuda()
        options = {"lr": 0.1, "foreach": False}
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), **options))
        train(model, optimizer, batches[:, rank::2].cuda(), slow=rank == 1)
        train(reference, torch.optim.SGD(reference.parameters(), **options), batches, slow=False)
        for name, expected in reference.state_dict().items():
            torch.testing.assert_close(model.state_dict()[name].cpu(), expected)

    on_gpus(program).succeed(120)


@pytest.mark.gpu
@pytest.mark.skipif(is_simulated(), reason="the simulated device has no autocast or graphs")
def test_mixed_precision_and_a_captured_graph(hardware):
    def program(rank):
        torch, hvd = start()
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), hvd.SyncBatchNorm(8))
        model = model.cuda().to(memory_format=torch.channels_last)
        optimizer = hvd.DistributedOptimizer(torch.optim.AdamW(model.parameters(), fused=True))
        scaler, weights = torch.amp.GradScaler(init_scale=256), []
        torch.manual_seed(rank)
        for step in range(3):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = model(torch.randn(4, 3, 8, 8, device="cuda")).float().sin().mean()
            overflows = (step, rank) == (1, 1)
            scaler.scale(loss * (1e30 if overflows else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            weights.append(model[0].weight.tolist())
        # Both ranks skip the step in which one overflowed.
        assert weights[0] == weights[1] != weights[2]
        assert scaler.get_scale() == 128

        tensor, graph = torch.full([3], rank + 1.0, device="cuda"), torch.cuda.CUDAGraph()
        handle = hvd.allreduce_async(tensor.clone(), op=hvd.Sum)
        with torch.cuda.graph(graph):
            tensor += 1
            with pytest.raises(ValueError, match="CUDA graph"):
                hvd.allreduce(tensor)
        graph.replay()
        assert hvd.synchronize(handle).tolist() == [3] * 3
        assert hvd.allreduce(tensor, op=hvd.Sum).tolist() == [5] * 3
        return weights

    pytest.importorskip("torch")
    first, second = hardware(program, 2).succeed(120)
    assert first == second


def test_sparse_tensors_and_gradients(on_gpus):
    def program(rank):
        torch, hvd = start()
        everyone = torch.tensor([[[0.0, 2], [4, 0]], [[0, 6], [0, 0]]])
        own = everyone[rank].cuda().to_sparse()
        result = hvd.sparse_allreduce_async(own, None, hvd.Average)()
        assert result.is_cuda
        assert result.cpu().to_dense().tolist() == everyone.mean(0).tolist()

        if is_simulated():
            stream, assemble = torch.cuda.Stream(), torch.sparse_coo_tensor

            def assemble_late(indices, values, *arguments, **options):
                hold_until_synchronized(stream.cuda_stream)
                return assemble(indices, values.clone(), *arguments, **options)

            wait = hvd.sparse_allreduce_async(own, None, hvd.Sum)
            with torch.cuda.stream(stream), mock.patch("torch.sparse_coo_tensor", assemble_late):
                result = wait()
            assert result.cpu().to_dense().tolist() == everyone.sum(0).tolist()

        # Rank 1 has no gradient for the table at first.
        rows = [[[1, 1, 3], []], [[0], [3, 4]]]
        for sparse_as_dense in (False, True):
            torch.manual_seed(0)
            reference = torch.nn.Embedding(5, 2, sparse=True)
            table = copy.deepcopy(reference).cuda()
            plain = torch.optim.SGD(reference.parameters(), lr=0.5)
            optimizer = hvd.DistributedOptimizer(
                torch.optim.SGD(table.parameters(), lr=0.5, foreach=False),
                op=hvd.Sum,
                sparse_as_dense=sparse_as_dense,
            )
            for step in rows:
                optimizer.zero_grad()
                if step[rank]:
                    table(torch.tensor(step[rank]).cuda()).sin().sum().backward()
                optimizer.step()
                plain.zero_grad()
                reference(torch.tensor(step[0] + step[1])).sin().sum().backward()
                plain.step()
                assert table.weight.grad.is_sparse
                assert table.weight.grad.is_cuda
                torch.testing.assert_close(table.weight.cpu(), reference.weight)

    on_gpus(program).succeed(120)


@pytest.mark.skipif(find_spec("keras") is None, reason="keras is not installed")
def test_keras_fits_as_one_process_does_on_the_joined_batch(on_gpus):
    def program(rank):
        sys.modules["tensorflow"] = None  # which Keras would import for nothing
        import keras

        import hvdlib.keras as hvd

        hvd.init()
        assert hvd.pin_device(allow_sharing=True) is not None

        def fit(norm, wrap, seed, x, y, callbacks=()):
            dense = keras.layers.Dense(2, kernel_initializer="zeros")
            model = keras.Sequential([keras.Input([3]), norm(), dense])
            dense.kernel.assign(np.random.default_rng(seed).normal(size=(3, 2)))
            model.compile(wrap(keras.optimizers.SGD(0.1, momentum=0.9)), "mse")
            options = {"batch_size": len(x) // 3, "shuffle": False, "verbose": 0}
            return model, model.fit(x, y, callbacks=list(callbacks), **options).history["loss"]

        x, y = (np.random.default_rng(n).normal(size=(24, n)).astype("float32") for n in (3, 2))
        with keras.device("cpu"):
            reference, expected = fit(keras.layers.BatchNormalization, lambda o: o, 0, x, y)
            weights = reference.get_weights()
        callbacks = [
            hvd.callbacks.BroadcastGlobalVariablesCallback(0),
            hvd.callbacks.MetricAverageCallback(),
        ]
        share = x[rank::2], y[rank::2]
        model, loss = fit(
            hvd.SyncBatchNormalization, hvd.DistributedOptimizer, rank, *share, callbacks
        )
        assert all(variable.value.is_cuda for variable in model.weights)
        np.testing.assert_allclose(loss, expected, rtol=1e-4)
        for own, other in zip(model.get_weights(), weights, strict=True):
            np.testing.assert_allclose(own, other, rtol=1e-4, atol=1e-5)

        total = hvd.allreduce(keras.ops.convert_to_tensor([2.0]) if rank else [1.0], op=hvd.Sum)
        assert (total.is_cuda, total.tolist()) == (rank == 1, [3])
        gradients = [keras.ops.ones_like(v) for v in model.trainable_weights]
        assert route(model.optimizer.apply, gradients) == {"ncclAllReduce"}

    on_gpus(program, KERAS_BACKEND="torch").succeed(120)


def test_torch_distributed(on_gpus, tmp_path):
    def program(rank):
        torch, _ = start()
        dist = torch.distributed
        store = dist.FileStore(str(tmp_path / "store"), 2)
        dist.init_process_group("hvdlib", store=store, rank=rank, world_size=2)

        def own():
            return (torch.arange(4) + 10 * rank).cuda()

        def check(results, expected):
            assert all(result.is_cuda for result in results)
            assert [result.cpu().tolist() for result in results] == expected

        total = own()
        assert route(dist.all_reduce, total) >= {"ncclAllReduce"}
        dist.all_reduce((every_other := own())[::2], async_op=True).get_future().wait()
        dist.all_reduce(bits := own(), dist.ReduceOp.BXOR)
        check(
            [total, every_other[:2], bits],
            [[10, 12, 14, 16], [10, 1 + 10 * rank], [10, 10, 14, 14]],
        )
        dist.all_gather(parts := [own()[:2], own()[:2]], own()[:2])
        check(parts, [[0, 1], [10, 11]])
        dist.all_gather_single(whole := own(), whole[2 * rank : 2 * rank + 2])
        dist.reduce_scatter_single(share := own()[:2], own())
        dist.reduce(on_root := own(), 1)
        check([whole, share], [[0, 1, 12, 13], [[10, 12], [14, 16]][rank]])
        check([on_root], [[[0, 1, 2, 3], [10, 12, 14, 16]][rank]])
        [dist.send, dist.recv][rank](message := own(), 1 - rank)
        check([message], [[0, 1, 2, 3]])
        with pytest.raises(RuntimeError, match="different devices"):
            dist.all_gather_single(torch.arange(8), own())
        dist.destroy_process_group()

    on_gpus(program).succeed()
