"""The model and data that the programs and their references share."""

import torch
from torch import nn

RATE, MOMENTUM, DECAY = 0.05, 0.5, 0.5


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double()


def rows(seed, count):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(count, 4, generator=generator, dtype=torch.float64)
    return features, features[:, :3].argmax(1)


def batches(rank, count):
    return [rows(100 * rank + number, 5) for number in range(count)]


def loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def sgd(model, rate=RATE):
    return torch.optim.SGD(model.parameters(), rate, MOMENTUM)


def assert_same_weights(results, reference):
    first, second = (result["weights"] for result in results)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, reference.state_dict(), rtol=1e-10, atol=1e-12)
