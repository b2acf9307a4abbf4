"""A model, each rank's data, and the same training in one process."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

STEPS = range(4)


def mlp(seed=0, widths=(5, 7, 11, 2)):
    """The widths do not divide among the ranks, and the last leaves one of three with nothing."""
    torch.manual_seed(seed)
    layers = []
    for inputs, outputs in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        layers += [nn.Linear(inputs, outputs), nn.Tanh()]
    return nn.Sequential(*layers[:-1]).double()


def sgd(parameters):
    """Unlike Adam, it shows a wrong scale. With decay, a gradient of zeros differs from none."""
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1)


def batch(*key, shape=(4, 5)):
    generator = torch.Generator().manual_seed(hash(key) % 2**31)
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def error(model, step, rank):
    return (model(batch(step, rank)) - 1).square().mean()


def train(model, ranks, loss=error, optimizer=None, steps=STEPS, clip=None):
    """Descends the mean loss of `ranks`: a rank gives its own, and the reference gives all."""
    optimizer, norms = optimizer or sgd(model.parameters()), []
    for step in steps:
        optimizer.zero_grad()
        (sum(loss(model, step, rank) for rank in ranks) / len(ranks)).backward()
        if clip:
            norms.append(whole(nn.utils.clip_grad_norm_(model.parameters(), clip)).item())
        optimizer.step()
    # Clipping every step would hide a wrong scale.
    assert not clip or min(norms) < clip < max(norms), norms
    return model


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def weights(model):
    return [whole(parameter.detach()).clone() for parameter in model.parameters()]


def assert_close(actual, expected):
    """Only the order of sums may differ."""
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-12)


def assert_same_weights(model, reference):
    assert_close(weights(model), weights(reference))
