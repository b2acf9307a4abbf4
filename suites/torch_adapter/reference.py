"""Runs one training program twice: on the ranks, and in one process on the joined batch."""

import torch
from torch import nn

import hvdlib.torch as hvd

STEPS = range(4)


def mlp(seed=0, widths=(5, 7, 6, 3)):
    torch.manual_seed(seed)
    layers = []
    for inputs, outputs in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        layers += [nn.Linear(inputs, outputs), nn.Tanh()]
    return nn.Sequential(*layers[:-1]).double()


def one_weight(size, **options):
    weight = torch.zeros(size, requires_grad=True)
    return weight, hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), **options)


def sgd(parameters, **options):
    """With momentum and weight decay, a gradient of zeros differs from none."""
    return torch.optim.SGD(
        parameters, **{"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1} | options
    )


def batch(*key, shape=(4, 5), dtype=torch.float64):
    generator = torch.Generator().manual_seed(hash(key) % 2**31)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def error(model, *key, **options):
    return (model(batch(*key, **options)) - 1).square().mean()


def loss_of(model):
    return lambda *key: error(model, *key)


def plain_training(run, **options):
    model = mlp()
    run.train(run.wrap(sgd(model.parameters()), **options), model, loss_of(model))


def unrelated_loss():
    return torch.zeros((), dtype=torch.float64, requires_grad=True) * 1


class Run:
    def __init__(self):
        self.history = []

    def record(self, *things):
        """Takes tensors, None, and modules for their parameters."""
        for thing in things:
            for tensor in thing.parameters() if isinstance(thing, nn.Module) else [thing]:
                self.history.append(None if tensor is None else tensor.detach().to_dense().clone())

    def train(self, optimizer, model, loss_of, steps=STEPS):
        for step in steps:
            optimizer.zero_grad()
            self.loss(loss_of, step).backward()
            optimizer.step()
            self.record(model)


class OnRanks(Run):
    def wrap(self, optimizer, *args, **options):
        return hvd.DistributedOptimizer(optimizer, *args, **options)

    def loss(self, loss_of, *args):
        return loss_of(hvd.rank(), *args)

    def synchronize(self, optimizer):
        optimizer.synchronize()


class InOneProcess(Run):
    def __init__(self, ranks):
        super().__init__()
        self._ranks = ranks
        self._divisor = len(ranks)

    def wrap(self, optimizer, *args, op=hvd.Average, **options):
        self._divisor = 1 if op == hvd.Sum else len(self._ranks)
        return optimizer

    def loss(self, loss_of, *args):
        return sum(loss_of(rank, *args) for rank in self._ranks) / self._divisor

    def synchronize(self, optimizer):
        pass


def bits(tensor):
    return (
        None
        if tensor is None
        else tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()
    )


def assert_same_training(world, program, ranks=None, tolerance=1e-10):
    """What `program` records is identical on the `ranks`, and close to the reference."""
    ranks = list(range(world.size)) if ranks is None else ranks
    distributed, reference = OnRanks(), InOneProcess(ranks if world.rank in ranks else [world.rank])
    program(distributed)
    program(reference)
    histories = world.gather([bits(tensor) for tensor in distributed.history])
    assert len(distributed.history) == len(reference.history) > 0
    torch.testing.assert_close(
        distributed.history, reference.history, rtol=tolerance, atol=tolerance
    )
    assert all(histories[rank] == histories[ranks[0]] for rank in ranks)
