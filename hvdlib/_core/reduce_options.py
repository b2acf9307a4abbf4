"""The options of a distributed optimizer or tape, checked in one way for every framework."""

from __future__ import annotations

import enum
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hvdlib import _native
from hvdlib._core.compression import Compressor, NoCompression
from hvdlib._core.dispatch import Adasum, Average
from hvdlib._core.process_set import ProcessSet, global_process_set, unusable
from hvdlib._core.warnings import warn_caller

# Equal for two objects that are the same variable, and None for what is no variable.
VariableId = Callable[[Any], int | None]


class GradientOrigin(enum.Enum):
    """Whether a gradient that an optimizer is given has yet to be reduced."""

    UNREDUCED = enum.auto()
    REDUCED = enum.auto()
    PROBABLY_REDUCED = enum.auto()


@dataclass(frozen=True)
class ReduceOptions:
    """The fields have the names of Horovod's arguments. Stored pickles have them too."""

    op: int = Average
    compression: Compressor = NoCompression
    sparse_as_dense: bool = False
    gradient_predivide_factor: float = 1.0
    groups: int | list[Sequence[Any]] | None = None
    process_set: ProcessSet = global_process_set
    scale_local_gradients: bool = True
    backward_passes_per_step: int = 1
    average_aggregated_gradients: bool = False

    @classmethod
    def checked(
        cls,
        variable_id: VariableId,
        *,
        op: Any,
        compression: Any,
        gradient_predivide_factor: Any,
        num_groups: Any,
        groups: Any,
        process_set: Any,
        backward_passes_per_step: Any = 1,
        **flags: bool,
    ) -> ReduceOptions:
        """From the program's arguments. `num_groups` is the deprecated spelling of `groups`."""
        op, factor = _native.checked_op(op), gradient_predivide_factor
        check_process_set(process_set)
        if op == Adasum and process_set is not global_process_set:
            raise NotImplementedError("Adasum needs the global process set")
        if not isinstance(factor, numbers.Real) or not 0 < float(factor) < math.inf:
            raise ValueError(f"gradient_predivide_factor must be a positive number, not {factor!r}")
        if factor != 1 and op != Average:
            raise ValueError("gradient_predivide_factor needs op=Average")
        if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
            raise ValueError(
                "compression must have compress and decompress methods, as Compression.fp16 does, "
                f"not be {compression!r}"
            )
        if num_groups:
            warn_caller("num_groups is deprecated; use groups", DeprecationWarning)
        return cls(
            op=op,
            compression=compression,
            gradient_predivide_factor=float(factor),
            groups=_checked_groups(num_groups if groups is None else groups, variable_id),
            process_set=process_set,
            backward_passes_per_step=checked_passes(backward_passes_per_step),
            **flags,
        )


def check_process_set(process_set: object) -> None:
    if not isinstance(process_set, ProcessSet):
        raise unusable(process_set)


def checked_passes(passes: Any) -> int:
    if not isinstance(passes, numbers.Integral) or int(passes) < 1:
        raise ValueError(f"backward_passes_per_step must be a positive integer, not {passes!r}")
    return int(passes)


def _checked_groups(groups: Any, variable_id: VariableId) -> int | list[Sequence[Any]] | None:
    """A count of 0 is the same as none, as it is for `num_groups`."""
    if groups is None:
        return None
    if isinstance(groups, numbers.Integral) and int(groups) >= 0:
        return int(groups) or None
    if isinstance(groups, list | tuple) and all(isinstance(g, list | tuple) for g in groups):
        members = [variable_id(member) for group in groups for member in group]
        if None not in members:
            if len(set(members)) != len(members):
                raise ValueError("a variable appears more than once in groups")
            return list(groups)
    raise ValueError(f"groups must be a count or a list of lists of variables, not {groups!r}")
