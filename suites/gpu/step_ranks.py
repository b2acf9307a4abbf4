"""The ranks of step_cost.py: the model, the contenders, and the measurement."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import timing
import torch
from cupy import cuda
from cupy.cuda import nccl

import hvdlib.torch as hvd
from gpu.rank import counter
from hvdlib.torch._optimizer import late_check

WIDTH, BLOCKS, WORDS, PLACES = 768, 12, 50257, 1024
FORWARD_MS, BACKWARD_MS, OPTIMIZER_MS = 11, 22, 1.5
BUCKET_BYTES, FIRST_BUCKET_BYTES = 25 << 20, 1 << 20  # DDP's


class Compute(torch.autograd.Function):
    """A layer that does this share of the model's arithmetic."""

    @staticmethod
    def forward(context, share, activation, *parameters):
        context.share, context.parameters = share, parameters
        timing.compute(FORWARD_MS * share)
        return torch.empty_like(activation)

    @staticmethod
    def backward(context, gradient):
        timing.compute(BACKWARD_MS * context.share)
        return None, gradient, *map(torch.empty_like, context.parameters)


class Model(torch.nn.Module):
    """148 parameters, with 124 million elements. The head shares the words' embedding."""

    def __init__(self):
        super().__init__()

        def linear(inputs, outputs):
            return [(inputs * WIDTH, outputs * WIDTH), (outputs * WIDTH,)]

        norm = [(WIDTH,), (WIDTH,)]
        block = [norm, linear(1, 3), linear(1, 1), norm, linear(1, 4), linear(4, 1)]
        shapes = [[(WORDS, WIDTH), (PLACES, WIDTH)], *block * BLOCKS, norm]
        layers = [
            [torch.nn.Parameter(torch.empty(shape, device="cuda")) for shape in layer]
            for layer in shapes
        ]
        self.weights = torch.nn.ParameterList(weight for layer in layers for weight in layer)
        # Arithmetic goes by the size of the matrices. The embedding's is done at the head, but its
        # gradient is complete only at the end.
        sizes = [0, *(layer[0].numel() for layer in layers[1:-1]), WORDS * WIDTH]
        self.layers = [
            (size / sum(sizes), layer) for size, layer in zip(sizes, layers, strict=True)
        ]

    def forward(self, activation):
        for share, parameters in self.layers:
            activation = Compute.apply(share, activation, *parameters)
        return activation.sum()


class FusedOptimizer(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    def step(self, closure=None):
        timing.compute(OPTIMIZER_MS)


class Bucket:
    """Is averaged on a side stream as soon as its gradients have been copied into it."""

    def __init__(self, parameters, communicator, stream):
        self.parameters, self.communicator, self.stream = parameters, communicator, stream
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = torch.empty(sum(sizes), device="cuda")
        self.views = list(map(torch.Tensor.view_as, self.flat.split(sizes), parameters))
        self.arrived = 0
        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(self.arrive)

    def arrive(self, _):
        self.arrived = (self.arrived + 1) % len(self.parameters)
        if self.arrived:
            return
        torch._foreach_copy_(self.views, [parameter.grad for parameter in self.parameters])
        for parameter, view in zip(self.parameters, self.views, strict=True):
            parameter.grad = view
        self.stream.wait_stream(torch.cuda.current_stream())
        cuda.Device(self.flat.device.index).use()  # This is autograd's thread.
        data, count = self.flat.data_ptr(), self.flat.numel()
        self.communicator.allReduce(
            data, data, count, nccl.NCCL_FLOAT32, nccl.NCCL_AVG, self.stream.cuda_stream
        )


def baseline(model, communicator):
    stream, waiting, limit = torch.cuda.Stream(), [], FIRST_BUCKET_BYTES
    for parameter in reversed(model.weights):
        waiting.append(parameter)
        if sum(each.nbytes for each in waiting) >= limit or parameter is model.weights[0]:
            Bucket(waiting, communicator, stream)
            waiting, limit = [], BUCKET_BYTES
    return lambda: torch.cuda.current_stream().wait_stream(stream)


def contender(name, communicator, read_loss):
    """Returns its step."""
    kind, _, clips = name.partition("+")
    model, after_backward = Model(), None
    parameters, batch = list(model.parameters()), torch.empty(8, device="cuda")
    optimizer = FusedOptimizer(parameters)
    if kind == "baseline":
        after_backward = baseline(model, communicator)
    elif kind == "optimizer":
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(prefix=name))
    else:
        store = torch.distributed.FileStore("store", 2)
        torch.distributed.init_process_group("hvdlib", store=store, rank=hvd.rank(), world_size=2)
        # Its check of the ranks' shapes needs values.
        model = torch.nn.parallel.DistributedDataParallel(
            model, init_sync=False, gradient_as_bucket_view=True
        )

    def step():
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        if after_backward:
            after_backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        if read_loss:
            loss.item()

    return step


def settle():
    torch.cuda.current_stream().synchronize()
    hvd.barrier()


def totals():
    return {
        "kernels": timing.kernel_milliseconds(),
        "waits": counter("host waits"),
        "blocked": counter("host wait nanoseconds") / 1e6,
        "host": time.perf_counter() * 1e3,
    }


def totals_that_lag():
    """hvdlib's threads may add to these after the step has returned."""
    return {
        "cpu": time.process_time() * 1e3,
        "launches": counter("groups"),
        "calls": counter("nccl calls"),
    }


def measure(step, steps):
    """The first step starts on an idle device, and is not timed."""
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    settle()
    earlier = totals_that_lag()
    step()
    start.record()
    before = totals()
    for _ in range(steps):
        step()
    end.record()
    figures = {key: (value - before[key]) / steps for key, value in totals().items()}
    end.synchronize()
    figures |= {key: (now - earlier[key]) / (steps + 1) for key, now in totals_that_lag().items()}
    figures["step"] = start.elapsed_time(end) / steps
    return figures | {"idle": figures["step"] - figures["kernels"]}


def overlook_checksums():
    """They read as zeros, which the optimizer takes for a difference. It still waits for them."""
    read = late_check._Verdict.first_difference

    def read_and_agree(verdict):
        read(verdict)

    late_check._Verdict.first_difference = read_and_agree


def main(options):
    overlook_checksums()
    hvd.init()
    hvd.pin_device()
    cuda.Device(torch.cuda.current_device()).use()
    unique = hvd.broadcast_object(nccl.get_unique_id(), 0)
    communicator = nccl.NcclCommunicator(2, unique, hvd.rank())
    steps = {name: contender(name, communicator, options.read_loss) for name in options.contenders}
    for step in steps.values():
        for _ in range(options.warm_up):
            step()
        settle()
    repeats = {name: [] for name in steps}
    for _ in range(options.repeats):
        for name, step in steps.items():
            repeats[name].append(measure(step, options.steps))
    if hvd.rank() == 0:
        Path("figures.json").write_text(json.dumps(repeats))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    hvd.shutdown()


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])))
