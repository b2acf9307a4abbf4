"""Training steps with SGD, on one thread a rank."""

from typing import Any

import torch
from torch import nn

from hvdbench._rank.cases import Case
from hvdbench._rank.library import Library, repeated

_RATE = 1e-3
# Of a tensor's largest gradient. Libraries differ from the reference only in the order of a sum.
_TOLERANCE = 1e-4


def _build(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    """The same model on every rank, and the shape of a batch."""
    torch.manual_seed(0)
    if name == "mlp":
        layers = [layer for _ in range(8) for layer in (nn.Linear(1024, 1024), nn.ReLU())]
        return nn.Sequential(*layers), (64, 1024)
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return nn.TransformerEncoder(layer, 6), (4, 32, 256)


class Training(Case):
    """Each step computes its gradients afresh, so it needs no rewriting."""

    def __init__(self, library: Library, name: str, device: str, alone: bool) -> None:
        torch.set_num_threads(1)
        # After this glibc keeps freed gradients' pages, as hvdlib's optimizer makes it do. Else
        # other rows would fault them in at every step, or not, by the luck of the heap's layout.
        torch.empty(31 << 20, dtype=torch.uint8)
        self._name, self._rank, self._device = name, library.rank, device
        self._members = [library.rank] if alone else list(range(library.size))
        self._model, self._shape = _build(name)
        self._model.to(device)
        self._inputs = self._batch(library.rank)
        self._forward: Any = self._model
        self._optimizer: Any = torch.optim.SGD(self._model.parameters(), lr=_RATE)
        if alone:
            library.imitate(self._model, self._optimizer)
        else:
            self._forward, self._optimizer = library.distribute(self._model, self._optimizer)
        self.loop = repeated(self._step)

    def check(self) -> int:
        """Compares a step's gradients with those that this rank computes alone for every batch."""
        twin, _ = _build(self._name)
        twin.to(self._device).load_state_dict(self._model.state_dict())
        for member in self._members:
            torch.manual_seed(member)  # For dropout.
            twin(self._batch(member)).square().mean().backward()
        torch.manual_seed(self._rank)
        self._step()
        wrong = 0
        for own, reference in zip(self._model.parameters(), twin.parameters(), strict=True):
            assert own.grad is not None
            assert reference.grad is not None
            expected = reference.grad / len(self._members)
            close = (own.grad - expected).abs() <= _TOLERANCE * expected.abs().max()
            wrong += int((~close).sum())
        return wrong

    def _batch(self, rank: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(rank + 1)
        return torch.randn(self._shape, generator=generator).to(self._device)

    def _step(self) -> None:
        self._optimizer.zero_grad()
        self._forward(self._inputs).square().mean().backward()
        self._optimizer.step()
