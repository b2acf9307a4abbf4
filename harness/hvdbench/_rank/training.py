"""Training steps with SGD and a tensor-parallel forward pass, on one thread a rank."""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from hvdbench._rank.cases import Case
from hvdbench._rank.library import Library, Unsupported, repeated

_RATE = 1e-3
_WIDTH = 1024
# Of a tensor's largest value. Libraries differ from the reference only in the order of a sum.
_TOLERANCE = 1e-4


def _build(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    """The same model on every rank, and the shape of a batch."""
    torch.manual_seed(0)
    if name == "mlp":
        layers = [layer for _ in range(8) for layer in (nn.Linear(_WIDTH, _WIDTH), nn.ReLU())]
        return nn.Sequential(*layers), (64, _WIDTH)
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return nn.TransformerEncoder(layer, 6), (4, 32, 256)


def _differences(own: torch.Tensor, expected: torch.Tensor) -> int:
    close = (own - expected).abs() <= _TOLERANCE * expected.abs().max()
    return int((~close).sum())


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
        self._forward, self._optimizer = self._distribute(library, alone)
        self.loop = repeated(self._step)

    def check(self) -> int:
        """Compares a step's gradients with those that this rank computes alone for every batch."""
        twin, _ = _build(self._name)
        self._equalise(twin.to(self._device))
        for member in self._members:
            torch.manual_seed(member)  # For dropout.
            twin(self._batch(member)).square().mean().backward()
        torch.manual_seed(self._rank)
        self._step()
        wrong = 0
        for own, reference in zip(self._model.parameters(), twin.parameters(), strict=True):
            assert reference.grad is not None
            wrong += self._wrong_in(own.grad, reference.grad / len(self._members))
        return wrong

    def _distribute(self, library: Library, alone: bool) -> tuple[Any, Any]:
        optimizer = torch.optim.SGD(self._model.parameters(), lr=_RATE)
        if not alone:
            return library.distribute(self._model, optimizer)
        library.imitate(self._model, optimizer)
        return self._model, optimizer

    def _equalise(self, twin: nn.Module) -> None:
        twin.load_state_dict(self._model.state_dict())

    def _wrong_in(self, gradient: Any, expected: torch.Tensor) -> int:
        return _differences(gradient, expected)

    def _batch(self, rank: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(rank + 1)
        return torch.randn(self._shape, generator=generator).to(self._device)

    def _step(self) -> None:
        self._optimizer.zero_grad()
        self._forward(self._inputs).square().mean().backward()
        self._optimizer.step()


class ShardedTraining(Training):
    """The MLP under FSDP2, on the default process group. Each layer is gathered by itself."""

    def __init__(self, library: Library) -> None:
        super().__init__(library, "mlp", "cpu", alone=False)

    def _distribute(self, library: Library, alone: bool) -> tuple[Any, Any]:
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (library.size,))
        for layer in self._model.children():
            if isinstance(layer, nn.Linear):
                fully_shard(layer, mesh=mesh)
        fully_shard(self._model, mesh=mesh)
        return self._model, torch.optim.SGD(self._model.parameters(), lr=_RATE)

    @torch.no_grad()
    def _equalise(self, twin: nn.Module) -> None:
        """Back to the first weights: gathering the trained ones would trust what is measured."""
        shards: Any = self._model.parameters()
        for shard, whole in zip(shards, twin.parameters(), strict=True):
            shard.to_local().copy_(self._own_part(whole))

    def _wrong_in(self, gradient: Any, expected: torch.Tensor) -> int:
        return _differences(gradient.to_local(), self._own_part(expected))

    def _own_part(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.chunk(len(self._members))[self._rank]


class TensorParallel(Case):
    """The MLP on one input, which all ranks have, on the default process group.

    Layers are split by columns and by rows in turn, so each two of them end in an allreduce.
    """

    def __init__(self, library: Library) -> None:
        from torch.distributed.tensor import parallel

        if _WIDTH % library.size:
            raise Unsupported(f"{library.size} ranks cannot split a width of {_WIDTH} evenly")
        model, _ = _build("mlp")
        model.requires_grad_(False)
        inputs = torch.randn(1, _WIDTH)
        self._expected = model(inputs)
        names = [name for name, layer in model.named_children() if isinstance(layer, nn.Linear)]
        plan: dict[str, Any] = {name: parallel.ColwiseParallel() for name in names[::2]}
        plan |= {name: parallel.RowwiseParallel() for name in names[1::2]}
        # The last ReLU waits for the last allreduce, so a call leaves nothing in flight.
        parallel.parallelize_module(model, init_device_mesh("cpu", (library.size,)), plan)
        self.loop = torch.no_grad()(repeated(lambda: model(inputs)))

    def check(self) -> int:
        return self.check_timed(self.loop(1, None))

    def check_timed(self, result: Any) -> int:
        return _differences(result, self._expected)
