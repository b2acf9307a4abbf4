"""Trains a small network on scikit-learn's handwritten digits.

mpirun -np 4 python examples/digits.py
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import hvdlib.torch as hvd

EPOCHS = 20
BATCH = 64  # over all ranks
HELD_OUT = 360
REQUIRED_ACCURACY = 0.95


def load() -> tuple[Tensor, Tensor]:
    """The same shuffled images and labels on every rank."""
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.tensor(images, dtype=torch.float32)[order] / 16, torch.tensor(labels)[order]


def train(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    adam = torch.optim.Adam(model.parameters(), lr=0.005)
    optimizer = hvd.DistributedOptimizer(adam, model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)

    shuffler = torch.Generator().manual_seed(1)
    for epoch in range(1, EPOCHS + 1):
        epoch_loss = torch.zeros(())
        for batch in torch.split(torch.randperm(len(labels), generator=shuffler), BATCH):
            mine = batch[hvd.rank() :: hvd.size()]
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[mine]), labels[mine], reduction="sum")
            # The ranks' shares may differ in size. Averaged over ranks, this is the batch's mean.
            torch.autograd.backward(loss * hvd.size() / len(batch))
            optimizer.step()
            epoch_loss += loss.detach()
        mean_loss = hvd.allreduce(epoch_loss, op=hvd.Sum) / len(labels)
        if hvd.rank() == 0 and epoch % 5 == 0:
            print(f"epoch {epoch:2}: loss {mean_loss:.4f}", flush=True)


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    mine = slice(hvd.rank(), None, hvd.size())
    correct = (model(images[mine]).argmax(1) == labels[mine]).sum()
    return int(hvd.allreduce(correct, op=hvd.Sum)) / len(labels)


def main() -> int:
    hvd.init()
    torch.set_num_threads(1)
    torch.manual_seed(hvd.rank())
    images, labels = load()
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    train(model, images[HELD_OUT:], labels[HELD_OUT:])
    score = accuracy(model, images[:HELD_OUT], labels[:HELD_OUT])
    if hvd.rank() == 0:
        print(f"held-out accuracy on {hvd.size()} ranks: {score:.1%}")
    return 0 if score >= REQUIRED_ACCURACY else 1


if __name__ == "__main__":
    sys.exit(main())
