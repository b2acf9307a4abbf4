"""`DistributedOptimizer` on CUDA tensors: its values, its collectives, and that no host waits."""

import copy
import gc
import os
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest

from gpu import toolchain
from gpu.rank import nccl_calls, no_host_waits
from gpu.test_torch_on_gpus import on_gpus, start

__all__ = ["on_gpus"]

pytestmark = pytest.mark.ranks(1)

# By then the checks are late, and have been for a step.
WARM_STEPS = 5
LAG_SYNCS = 8
_BUCKETS = "hvdlib.torch._optimizer.buckets"


def small_buckets():
    """The models here then have several, with both large and small gradients."""
    return mock.patch.multiple(_BUCKETS, GPU_BUCKET_BYTES=1024, GPU_LARGE_BYTES=512)


def mlp(torch):
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 2)).double()


def vectors(torch, hvd, sizes, rate=1, **options):
    weights = [torch.zeros(size).cuda().requires_grad_() for size in sizes]
    plain = torch.optim.SGD(weights, lr=rate, foreach=False)
    return weights, hvd.DistributedOptimizer(plain, **options)


def train_vectors(weights, optimizer, steps, edit=lambda: None):
    """Each gradient is all ones."""
    for _ in range(steps):
        optimizer.zero_grad()
        sum(weight.sum() for weight in weights).backward()
        edit()
        optimizer.step()


def check_loop(torch, hvd, rank, loop):
    reference, is_sum = mlp(torch), "sum" in loop
    model = copy.deepcopy(reference).cuda()
    passes = 2 if {"accumulate", "no_sync"} & loop else 1
    compressors = {"fp16": hvd.Compression.fp16, "transposing": Transposing}
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False),
        op=hvd.Sum if is_sum else hvd.Average,
        backward_passes_per_step=2 if "accumulate" in loop else 1,
        compression=next((c for k, c in compressors.items() if k in loop), hvd.Compression.none),
    )
    plain = torch.optim.SGD(reference.parameters(), 0.1, momentum=0.9)
    for step, batches in enumerate(torch.randn(WARM_STEPS + 3, passes, 2, 3, 4).double()):
        own = batches[:, rank].cuda()
        with no_host_waits() if step >= WARM_STEPS else nullcontext():
            (model if "module" in loop else optimizer).zero_grad(set_to_none="zeros" not in loop)
            for index, batch in enumerate(own):
                with optimizer.no_sync() if "no_sync" in loop and not index else nullcontext():
                    model(batch).square().mean().backward()
            if "synchronize" in loop:
                optimizer.synchronize()
            if "clip" in loop:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05, foreach=False)
            with optimizer.skip_synchronize() if "skip" in loop else nullcontext():
                optimizer.step()
        plain.zero_grad()
        (reference(batches).square().mean() * passes * (2 if is_sum else 1)).backward()
        if "clip" in loop:
            torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.05)
        plain.step()
    tolerances = {"rtol": 0, "atol": 2e-3} if "fp16" in loop else {}
    for own, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(own.cpu(), expected, **tolerances)
    assert hvd.diverged_parameters(model.state_dict()) == []


class Transposing:
    """What it sends is not contiguous."""

    @staticmethod
    def compress(tensor):
        return tensor.clone().t(), None

    @staticmethod
    def decompress(tensor, _):
        return tensor.t()


@pytest.mark.parametrize(
    "loops",
    [
        "plain, clip, synchronize clip, synchronize clip skip, fp16, transposing",
        "zeros, module, module zeros clip, sum, sum module zeros",
        "accumulate, accumulate zeros clip, no_sync, no_sync sum module zeros",
    ],
    ids=["edits and compression", "zeroing", "accumulation"],
)
def test_steady_steps_equal_one_process_and_no_host_waits(on_gpus, loops):
    def program(rank):
        torch, hvd = start()
        with small_buckets():
            for loop in loops.split(", "):
                print(loop, flush=True)
                check_loop(torch, hvd, rank, set(loop.split()))

    on_gpus(program).succeed(240)


def test_small_gradients_share_one_nccl_call(on_gpus):
    def program(_):
        torch, hvd = start()
        weights, optimizer = vectors(torch, hvd, [0, 1, 7, 1000, 50_000] * 6)
        train_vectors(weights, optimizer, WARM_STEPS)
        torch.cuda.synchronize()
        before = nccl_calls()
        train_vectors(weights, optimizer, 2)
        torch.cuda.synchronize()
        assert nccl_calls() - before == {"ncclAllReduce": 4}  # the bucket's, and the checksums'
        assert all(weight.cpu().eq(-WARM_STEPS - 2).all() for weight in weights)

    on_gpus(program).succeed(120)


def test_the_buckets_of_gpt2_small():
    torch = pytest.importorskip("torch")
    from hvdlib.torch._optimizer.buckets import divide

    block = [
        768,
        768,
        768 * 2304,
        2304,
        768 * 768,
        768,
        768,
        768,
        768 * 3072,
        3072,
        3072 * 768,
        768,
    ]
    gradients = [
        mock.Mock(parameter=torch.empty(size, device="meta"), dtype=torch.float32)
        for size in [50257 * 768, 1024 * 768, *block * 12, 768, 768]
    ]
    for gradient in gradients:
        gradient.device = torch.device("cuda")
    assert len(divide(reversed(range(len(gradients))), gradients, False)) == 10


def test_kept_gradients_and_views_of_a_flat_buffer(on_gpus):
    def program(rank):
        torch, hvd = start()
        weights, optimizer = vectors(torch, hvd, [2, 3])
        kept, local = [], []
        weights[1].register_hook(local.append)
        for step in range(3):
            optimizer.zero_grad()
            sum((weight * (step + 2 * rank)).sum() for weight in weights).backward()
            kept.append(weights[0].grad)
            optimizer.step()
        assert [gradient.tolist() for gradient in kept] == [[1, 1], [2, 2], [3, 3]]
        assert [gradient.tolist()[0] - 2 * rank for gradient in local] == [0, 1, 2]

        flat = torch.zeros(5).cuda()
        optimizer.zero_grad()
        weights[0].grad, weights[1].grad = flat[:2], flat[2:]
        for step in range(WARM_STEPS + 1):
            optimizer.zero_grad(set_to_none=False)
            sum((weight * (step + 2 * rank)).sum() for weight in weights).backward()
            optimizer.step()
            assert flat.tolist() == [step + 1] * 5

    on_gpus(program).succeed(120)


def test_layers_on_streams_that_change_from_step_to_step(on_gpus):
    def program(rank):
        torch, hvd = start()
        streams = [torch.cuda.Stream() for _ in range(3)]
        reference = mlp(torch)
        model = copy.deepcopy(reference).cuda()
        optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD(model.parameters(), 0.1, foreach=False)
        )
        plain = torch.optim.SGD(reference.parameters(), 0.1)
        with small_buckets():
            for step, batches in enumerate(torch.randn(WARM_STEPS + 3, 2, 3, 4).double()):
                hidden, main = batches[rank].cuda(), torch.cuda.current_stream()
                optimizer.zero_grad()
                earlier = main
                for index, layer in enumerate(model):
                    stream = streams[(step + index) % 3]
                    stream.wait_stream(earlier)
                    hidden.record_stream(stream)
                    with torch.cuda.stream(stream):
                        hidden, earlier = layer(hidden), stream
                main.wait_stream(earlier)
                hidden.record_stream(main)
                hidden.square().mean().backward()
                optimizer.step()
                plain.zero_grad()
                reference(batches).square().mean().backward()
                plain.step()
        for own, expected in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(own.cpu(), expected)

    on_gpus(program).succeed(120)


def test_counted_writes_that_differ_are_averaged_at_any_step(on_gpus):
    def program(rank):
        torch, hvd = start()

        def one_more_write(weight):
            for _ in range(1 + rank):
                weight.grad.mul_(3)

        def replace(weight):
            weight.grad = weight.grad.mul_(3) * 3 if rank else weight.grad.mul_(3)

        def new_on_all(weight):
            weight.grad.mul_(3).mul_(1 + 2 * rank)

        for edit in (one_more_write, replace, new_on_all):
            [weight], optimizer = vectors(torch, hvd, [2])
            train_vectors([weight], optimizer, WARM_STEPS, lambda w=weight: w.grad.mul_(1))
            train_vectors([weight], optimizer, 1, lambda w=weight, edit=edit: edit(w))
            assert weight.tolist() == [-WARM_STEPS - 6] * 2
            # Ranks that have differed once are always checked at once.
            train_vectors([weight], optimizer, 1, lambda w=weight: w.grad.mul_(1 + 2 * rank))
            assert weight.tolist() == [-WARM_STEPS - 8] * 2

    on_gpus(program).succeed(120)


def test_an_uncounted_write_that_differs_raises_later_on_all_ranks(on_gpus):
    def program(rank):
        torch, hvd = start()
        weights, optimizer = vectors(torch, hvd, [3, 300_001, 2])

        def flip():
            weights[1].grad.data[1::2] *= 1 - 2 * rank

        train_vectors(weights, optimizer, WARM_STEPS)
        train_vectors(weights, optimizer, 1, flip)
        train_vectors(weights, optimizer, LAG_SYNCS - 1)
        with pytest.raises(
            hvd.DivergenceError, match=r"(?s)differently in step 6.*no_sync"
        ) as error:
            train_vectors(weights, optimizer, 1)
        assert (error.value.parameter, error.value.steps) == ("parameter 1", (5, 5 + LAG_SYNCS))

        hvd.broadcast_parameters(weights, 0)
        train_vectors(weights, optimizer, WARM_STEPS)
        train_vectors(weights, optimizer, 1, flip)
        assert hvd.diverged_parameters(weights) == []

    on_gpus(program).succeed(120)


def test_the_last_steps_are_checked_too(on_gpus):
    def program(rank):
        torch, hvd = start()

        def diverge():
            weights, optimizer = vectors(torch, hvd, [2])
            train_vectors(weights, optimizer, WARM_STEPS)
            train_vectors(weights, optimizer, 1, lambda: weights[0].grad.data.add_(rank))
            return optimizer

        def drop():
            optimizers.clear()
            gc.collect()

        optimizers = []
        for end in (lambda: optimizers[0].detach(), hvd.join, drop, hvd.shutdown):
            optimizers[:] = [diverge()]
            with pytest.warns(RuntimeWarning, match="differently in step 6"):
                end()

    on_gpus(program).succeed(120)


def test_a_difference_is_reported_when_the_program_just_ends(on_gpus):
    def program(rank):
        torch, hvd = start()
        weights, hvd.kept = vectors(torch, hvd, [2])
        train_vectors(weights, hvd.kept, WARM_STEPS)
        train_vectors(weights, hvd.kept, 1, lambda: weights[0].grad.data.add_(rank))

    job = on_gpus(program)
    job.succeed(120)
    assert job.output.count("differently in step 6") == 2


def test_ranks_go_on_while_one_is_idle_or_has_joined(on_gpus):
    def program(rank):
        torch, hvd = start()
        weights, optimizer = vectors(torch, hvd, [2])
        train_vectors(weights, optimizer, WARM_STEPS)
        optimizer.zero_grad()
        if rank == 0:
            weights[0].sum().backward()
        optimizer.step()
        with no_host_waits():
            train_vectors(weights, optimizer, 1)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            train_vectors(weights, optimizer, 2 * LAG_SYNCS * rank)
            hvd.join()
        train_vectors(weights, optimizer, WARM_STEPS)
        assert weights[0].tolist() == [-2 * WARM_STEPS - 1.5 - LAG_SYNCS] * 2

    on_gpus(program).succeed(120)


def test_a_sum_still_notices_an_uncounted_write_after_a_step(on_gpus):
    def program(_):
        torch, hvd = start()
        weights, optimizer = vectors(torch, hvd, [2], op=hvd.Sum)
        train_vectors(weights, optimizer, WARM_STEPS)
        weights[0].grad.data.fill_(5)
        with pytest.raises(hvd.MismatchError, match="ambiguous"):
            optimizer.step()

    on_gpus(program).succeed(120)


def test_a_rate_and_a_scale_on_the_gpu_are_compared_without_a_wait(on_gpus):
    def program(rank):
        torch, hvd = start()

        class Fused(torch.optim.Optimizer):
            """Like torch's fused optimizers, which the simulation lacks, it reads no value."""

            _step_supports_amp_scaling = True

            @torch.no_grad()
            def step(self, closure=None):
                rate = self.param_groups[0]["lr"] * (1 - self.found_inf)
                weight.sub_(weight.grad / self.grad_scale * rate)

        def train(steps):
            for _ in range(steps):
                optimizer.zero_grad()
                scaler.scale(weight.sum()).backward()
                scaler.step(optimizer)
                scaler.update()

        weight, rate = torch.zeros(2).cuda().requires_grad_(), torch.tensor(0.5).cuda()
        optimizer = hvd.DistributedOptimizer(Fused([weight], {"lr": rate}))
        scaler = torch.amp.GradScaler(init_scale=4)
        train(WARM_STEPS)
        with no_host_waits():
            train(2)
        assert weight.tolist() == [-(WARM_STEPS + 2) / 2] * 2
        rate.mul_(1 + rank)
        with pytest.raises(hvd.DivergenceError, match="the learning rate"):
            train(LAG_SYNCS)

    on_gpus(program).succeed(120)


def test_the_replica_check_waits_once_a_cycle(on_gpus):
    def program(_):
        torch, hvd = start()
        with mock.patch("hvdlib._core.replica_check.PART_BYTES", 4):  # as for a large model
            weights, optimizer = vectors(torch, hvd, [200])
            train_vectors(weights, optimizer, WARM_STEPS)
            for _ in range(WARM_STEPS, 96):
                with no_host_waits():
                    train_vectors(weights, optimizer, 1)
                torch.cuda.synchronize()

    on_gpus(program).succeed(120)


def test_the_checksum_of_a_large_tensor_sees_ordinary_edits(on_gpus):
    def program(_):
        torch, _ = start()
        from hvdlib.torch._checksums import checksums

        for dtype in (torch.float32, torch.bfloat16):
            whole = torch.randn(732, 768).to(dtype)
            edits = [
                lambda t: t,
                lambda t: t.neg_(),
                lambda t: t[:, 3].neg_(),
                lambda t: t[:, 1::2].neg_(),
                lambda t: t[-1, -4:].neg_(),
                lambda t: t[0, 0].add_(1),
                lambda t: t[-1, -1].add_(1),
                lambda t: t.copy_(t.flip(0)),
                lambda t: t.copy_(t.roll(12, 0)),
                lambda t: t.mul_(2),
            ]
            copies = [whole.clone() for _ in edits]
            for edit, tensor in zip(edits, copies, strict=True):
                edit(tensor)
            assert len(set(checksums([tensor.cuda() for tensor in copies]))) == len(edits)
            # It starts and ends within a word.
            ragged = whole.cuda().view(-1)[1:]
            changed = ragged.clone()
            changed[-1] += 1
            first, same, other = checksums([ragged, ragged.clone(), changed])
            assert first == same != other

    on_gpus(program, uses_nccl=False).succeed(120)


def test_generated_loops_end_as_in_one_process_or_in_a_documented_error(simulated):
    """Every check that can be late is, so noise may give that error."""

    def program(rank):
        torch, hvd = start()
        from hypothesis import HealthCheck, given, seed, settings

        from torch_adapter import loops

        class OnGpu(loops.OnRanks):
            def __init__(self, loop):
                super().__init__(loop)
                self.model[: loops.TABLE].cuda()
                for branch in self.model[: loops.TABLE]:
                    branch.register_forward_pre_hook(lambda _, inputs: inputs[0].cuda())
                    branch.register_forward_hook(lambda _, inputs, output: output.cpu())

            def write(self, parameter, way, values):
                super().write(parameter, "data" if way == "numpy" else way, values.cuda())

            def own_noise(self, index, parameter):
                return super().own_noise(index, parameter).cuda()

        def train(loop):
            trainer = OnGpu(loop)
            try:
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    trainer.run()
                    hvd.barrier()
                    for optimizer in trainer.optimizers:
                        optimizer.detach()
            except hvd.MismatchError as error:
                caught.append(error)
            return trainer, [str(getattr(each, "message", each)) for each in caught]

        @seed(int(os.environ.get("TEST_SEED", "0")))
        @settings(
            max_examples=count,
            database=None,
            deadline=None,
            phases=["generate"],
            suppress_health_check=list(HealthCheck),
        )
        @given(loops.loops(2).filter(lambda loop: not (loop.may_raise or loop.scaled)))
        def check(loop):
            trainer, problems = train(loop)
            if any(
                "differently in step" in p for own in hvd.allgather_object(problems) for p in own
            ):
                assert any(action[0] == "noise" for actions, _ in loop.epochs for action in actions)
                return
            reference = loops.InOneProcess(loop)
            reference.run()
            outcomes = trainer.outcome(), reference.outcome()
            torch.testing.assert_close(*outcomes, rtol=1e-9, atol=1e-9, check_device=False)

        with small_buckets(), mock.patch("hvdlib.torch._optimizer.late_check.EXACT_SYNCS", 0):
            check()

    pytest.importorskip("torch")
    count = int(os.environ.get("TEST_LOOPS", "15"))
    device = toolchain.simulated_torch_device()
    simulated(program, 2, SIMULATED_TORCH_DEVICE=device).succeed(120 + 3 * count)
