"""How gradients are combined, and the checks of `DistributedOptimizer`'s arguments."""

from __future__ import annotations

import math
import numbers
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hvdlib._core.compression import Compressor, NoCompression
from hvdlib._core.dispatch import ALLREDUCE, Adasum, Average, Max, Min, Product, Sum, synchronize
from hvdlib._core.process_set import ProcessSet, global_process_set, unusable
from hvdlib._core.supervision import abort
from hvdlib._errors import HorovodInternalError
from hvdlib._native import Role
from hvdlib.torch._collectives import collectives


@dataclass(frozen=True)
class Options:
    process_set: ProcessSet
    op: int = Average
    compression: Compressor = NoCompression
    predivide: float = 1.0
    sparse_as_dense: bool = False
    names: dict[Tensor, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.process_set, ProcessSet):
            raise unusable(self.process_set)
        if self.op not in (Average, Sum, Adasum, Min, Max, Product):
            raise ValueError(
                f"op must be Average, Sum, Adasum, Min, Max or Product, not {self.op!r}"
            )
        if self.op == Adasum and self.process_set is not global_process_set:
            raise NotImplementedError("Adasum needs the global process set")
        if not all(hasattr(self.compression, name) for name in ("compress", "decompress")):
            raise ValueError(f"compression needs compress and decompress: {self.compression!r}")
        if self.predivide != 1 and self.op != Average:
            raise ValueError("gradient_predivide_factor needs op=Average")
        if not 0 < self.predivide < math.inf:
            raise ValueError(f"gradient_predivide_factor must be positive: {self.predivide}")


class PendingAllreduce:
    """An allreduce in place, compressed on the way."""

    def __init__(self, options: Options, tensors: Sequence[Tensor], name: str) -> None:
        self._tensors, self._compression = tensors, options.compression
        self._packed = [options.compression.compress(tensor) for tensor in tensors]
        packed = [tensor for tensor, _ in self._packed]
        how = (None, options.op, 1 / options.predivide, options.predivide, Role.TRANSFER)
        self._handle = collectives._call(
            ALLREDUCE, packed, how, name, options.process_set, in_place=True, later=tuple
        )

    def wait(self) -> None:
        try:
            synchronize(self._handle)
        except HorovodInternalError:
            raise
        except BaseException as error:
            # As with a blocking call, the ranks cannot resume an interrupted step alike.
            abort(f"was interrupted by {type(error).__name__} while it reduced gradients")
            raise
        for tensor, (packed, context) in zip(self._tensors, self._packed, strict=True):
            result = self._compression.decompress(packed, context)
            if result is not tensor:
                tensor.copy_(result)
        self._tensors, self._packed = [], []  # or the gradients would seem to have aliases


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def named_in_order(optimizer: Optimizer, names: dict[Tensor, str]) -> list[tuple[str, Tensor]]:
    """The parameters in an order that all ranks share: by name, then the unnamed by position."""
    parameters = dict.fromkeys(parameters_of(optimizer))
    named = [(names[p], p) for p in parameters if p in names]
    # In a message about the first that differs, a layer's weight says more than its bias.
    named.sort(key=lambda pair: pair[0].removesuffix("weight"))
    return named + [(f"parameter {i}", p) for i, p in enumerate(parameters) if p not in names]


def checked_names(optimizer: Optimizer, named_parameters: Any) -> dict[Tensor, str]:
    if named_parameters is None:
        return {}
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError("named_parameters must hold (name, parameter) tuples")
    if repeated := [name for name, count in Counter(n for n, _ in pairs).items() if count > 1]:
        raise ValueError(f"named_parameters repeats the names {repeated}")
    # A tied weight has several names, and the same one must count in any order.
    names = {p: str(name) for name, p in sorted(pairs, key=lambda pair: str(pair[0]), reverse=True)}
    listed = enumerate(parameters_of(optimizer))
    if unnamed := [f"parameter {index}" for index, parameter in listed if parameter not in names]:
        raise ValueError(f"named_parameters has no name for the optimizer's {', '.join(unnamed)}")
    return names


def checked_passes(passes: Any) -> int:
    if not isinstance(passes, numbers.Integral) or int(passes) < 1:
        raise ValueError(f"backward_passes_per_step must be a positive integer, not {passes!r}")
    return int(passes)


def check_groups(groups: Any) -> None:
    if groups is None or (isinstance(groups, int) and groups >= 0):
        return
    if not isinstance(groups, list) or not all(isinstance(g, list | tuple) for g in groups):
        raise ValueError(f"groups must be a count or a list of parameter lists, not {groups!r}")
    members = [member for group in groups for member in group]
    if not all(isinstance(member, Tensor) for member in members):
        raise ValueError("groups must hold lists of parameters")
    if len(set(members)) != len(members):
        raise ValueError("a parameter may be in only one of the groups")
