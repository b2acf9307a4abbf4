"""torch's CUDA tensors, and training on them, against one process on the CPU."""

import copy
from importlib.util import find_spec

import pytest

import hvdlib
from gpu import toolchain
from gpu.rank import held_by_handle, is_simulated, late_compression

pytestmark = pytest.mark.ranks(1)


@pytest.fixture(params=["simulated", pytest.param("hardware", marks=pytest.mark.gpu)])
def on_gpus(request, launch):
    if find_spec("torch") is None:
        pytest.skip("torch is not installed")
    if request.param == "simulated":
        device = toolchain.simulated_torch_device()
        start = request.getfixturevalue("simulated")
        return lambda program: start(program, 2, "plain", SIMULATED_TORCH_DEVICE=device)
    if not hvdlib.cuda_built():
        pytest.skip("no CUDA driver is installed")
    return lambda program: launch(program, 2, "plain")


def start():
    if is_simulated():
        import simulated_torch  # noqa: F401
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

        if is_simulated():
            late = torch.zeros(4).cuda()
            torch.cuda.current_stream().synchronize()
            stream, alone = torch.cuda.Stream(), [hvd.add_process_set([r]) for r in range(2)]
            with torch.cuda.stream(stream), held_by_handle(stream.cuda_stream):
                handle = hvd.allreduce_async(late.copy_(own))
                for _ in range(20):
                    hvd.allreduce(torch.ones(1), process_set=alone[rank])
                assert not hvd.poll(handle)
            check(hvd.synchronize(handle), [5, 6, 7, 8])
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

        # Autograd's thread ends this pass, and the main thread must still answer its summons.
        optimizer.zero_grad()
        model.eval()
        if rank == 0:
            model(batches[0]).backward()
        hvd.barrier()
        optimizer.step()
        assert hvd.diverged_parameters(model.state_dict()) == []

    on_gpus(program).succeed(120)
