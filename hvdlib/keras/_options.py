"""The checked arguments of `DistributedOptimizer`."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any

from hvdlib._core.compression import Compressor
from hvdlib._core.dispatch import Average, Sum
from hvdlib._core.process_set import ProcessSet
from hvdlib.keras._variables import identity, is_variable


@dataclass(frozen=True)
class Options:
    compression: Compressor
    sparse_as_dense: bool
    gradient_predivide_factor: float
    op: int
    backward_passes_per_step: int
    average_aggregated_gradients: bool
    groups: Any
    process_set: ProcessSet
    scale_local_gradients: bool

    def __post_init__(self) -> None:
        if self.op not in (Average, Sum):
            raise ValueError(f"a Keras optimizer takes op=Average or op=Sum, not {self.op!r}")
        factor, passes = self.gradient_predivide_factor, self.backward_passes_per_step
        if not isinstance(factor, numbers.Real) or not 0 < factor < math.inf:
            raise ValueError(f"gradient_predivide_factor must be positive, not {factor!r}")
        if factor != 1 and self.op != Average:
            raise ValueError("gradient_predivide_factor needs op=Average")
        if not isinstance(passes, numbers.Integral) or passes < 1:
            raise ValueError(f"backward_passes_per_step must be a positive integer, not {passes!r}")
        if not all(hasattr(self.compression, name) for name in ("compress", "decompress")):
            raise ValueError(
                f"compression needs compress and decompress methods, unlike {self.compression!r}"
            )
        _check_groups(self.groups)
        check_process_set(self.process_set)


def check_process_set(process_set: object) -> None:
    if not isinstance(process_set, ProcessSet):
        raise ValueError(f"process_set must be a ProcessSet, not {process_set!r}")


def _check_groups(groups: Any) -> None:
    if groups is None or (isinstance(groups, int) and groups >= 0):
        return
    if not isinstance(groups, list) or not all(
        isinstance(group, list | tuple) and all(map(is_variable, group)) for group in groups
    ):
        raise ValueError(f"groups must be a count or a list of variable lists, not {groups!r}")
    members = [identity(variable) for group in groups for variable in group]
    if len(set(members)) != len(members):
        raise ValueError("a variable may be in only one of the groups")
