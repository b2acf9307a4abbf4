"""Reduces a model's gradients, for the tapes and the optimizers."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from hvdlib._core.compression import Compressor, NoCompression
from hvdlib._core.dispatch import Average
from hvdlib._core.process_set import ProcessSet, global_process_set, unusable
from hvdlib._core.warnings import warn_caller
from hvdlib.tensorflow import _arguments, _patches, _provenance
from hvdlib.tensorflow._checks import op_order
from hvdlib.tensorflow._ops import dispatch, op_keys, reductions
from hvdlib.tensorflow._provenance import Origin, identity


@dataclass(frozen=True)
class Reduction:
    """How to reduce. The fields are the arguments of Horovod's tapes and optimizers."""

    op: int = Average
    compression: Compressor = NoCompression
    sparse_as_dense: bool = False
    gradient_predivide_factor: float = 1.0
    groups: int | Sequence[Sequence[Any]] | None = None
    process_set: ProcessSet = global_process_set
    scale_local_gradients: bool = True

    def __post_init__(self) -> None:
        op = _arguments.reduce_op(self.op)
        factor = self.gradient_predivide_factor
        if not isinstance(factor, numbers.Real) or not 0 < float(factor) < math.inf:
            raise ValueError(f"gradient_predivide_factor must be a positive number, not {factor!r}")
        if factor != 1 and op != Average:
            raise ValueError("gradient_predivide_factor needs op=Average")
        if not isinstance(self.process_set, ProcessSet):
            raise unusable(self.process_set)
        if not all(hasattr(self.compression, name) for name in ("compress", "decompress")):
            raise ValueError(
                "compression must have compress() and decompress(), as Compression.fp16 does, "
                f"not be {self.compression!r}"
            )
        _check_groups(self.groups)


def groups_from(num_groups: int, groups: Any) -> Any:
    """Merges the deprecated spelling into `groups`."""
    if num_groups != 0:
        warn_caller("num_groups is deprecated; use groups", DeprecationWarning)
    return num_groups if groups is None and num_groups != 0 else groups


def reduce_gradients(
    gradients: Sequence[Any],
    variables: Sequence[Any],
    how: Reduction,
    local_variables: Iterable[Any] = (),
    name: str = "gradients",
    is_keyed: bool = False,
) -> list[Any]:
    """A result for each gradient, which is None, a dense tensor or `IndexedSlices`.

    The size is read when the graph runs. Outside the process set, and as its only member, a rank
    keeps its values. Gradients of `local_variables` are only divided by the size. With
    `is_keyed` the variables are in the order of a dict's sorted keys, which needs no check.
    """
    results = list(gradients)
    if _patches.is_saving():
        return results
    local = set(map(identity, local_variables))
    shared = [i for i, variable in enumerate(variables) if identity(variable) not in local]
    for number, group in enumerate(_grouped(shared, variables, how.groups)):
        label = f"{name}.{number}" if number else name
        reduced = _reduce_group([results[i] for i in group], how, label)
        for i, gradient in zip(group, reduced, strict=True):
            results[i] = gradient
    if shared and not is_keyed:
        listed, reduced = [variables[i] for i in shared], [results[i] for i in shared]
        checked = op_order.verify_variables(
            listed, name, dispatch.ranks_of(how.process_set), reduced
        )
        for i, gradient in zip(shared, checked, strict=True):
            results[i] = gradient
    kept = [i for i, v in enumerate(variables) if identity(v) in local and results[i] is not None]
    if kept and how.scale_local_gradients:
        size = dispatch.query("peers", dispatch.ranks_of(how.process_set))
        for i in kept:
            results[i] = reductions.divided(results[i], size)
    return results


def reduce_once(
    gradients: Sequence[Any],
    variables: Sequence[Any],
    how: Reduction,
    local_variables: Iterable[Any] = (),
    name: str = "gradients",
) -> list[Any]:
    """`reduce_gradients` for an optimizer: it leaves alone what a distributed tape has reduced.

    Where that cannot be told for certain, as after eager clipping, the gradient is averaged. That
    keeps a reduced one as it is, also under `Sum`, and keeps the ranks equal in any case.
    """
    origins = _provenance.take_origins(gradients, variables)
    return reduce_by_origin(gradients, variables, origins, how, local_variables, name)


def reduce_by_origin(
    gradients: Sequence[Any],
    variables: Sequence[Any],
    origins: Sequence[Origin],
    how: Reduction,
    local_variables: Iterable[Any] = (),
    name: str = "gradients",
) -> list[Any]:
    """The second half of `reduce_once`, for an optimizer that accumulates after `take_origins`."""
    results, local_variables = list(gradients), list(local_variables)
    if all(gradient is None for gradient in gradients) or set(origins) == {Origin.LOCAL}:
        return reduce_gradients(gradients, variables, how, local_variables, name)
    again = Reduction(sparse_as_dense=how.sparse_as_dense, process_set=how.process_set)
    for origin, way, label in (
        (Origin.LOCAL, how, name),
        (Origin.PROBABLY_REDUCED, replace(again, scale_local_gradients=False), f"{name}.again"),
    ):
        chosen = [i for i, o in enumerate(origins) if o is origin and results[i] is not None]
        reduced = reduce_gradients(
            [results[i] for i in chosen],
            [variables[i] for i in chosen],
            way,
            local_variables,
            label,
        )
        for i, gradient in zip(chosen, reduced, strict=True):
            results[i] = gradient
    return results


def _check_groups(groups: Any) -> None:
    if groups is None or (isinstance(groups, numbers.Integral) and int(groups) > 0):
        return
    if not isinstance(groups, Sequence) or not all(isinstance(g, list | tuple) for g in groups):
        raise ValueError(
            f"groups must be a positive integer or a list of lists of variables, not {groups!r}"
        )
    listed = [identity(variable) for group in groups for variable in group]
    if len(set(listed)) != len(listed):
        raise ValueError("a variable appears more than once in groups")


def _grouped(chosen: list[int], variables: Sequence[Any], groups: Any) -> list[list[int]]:
    if isinstance(groups, Sequence):
        number_of = {identity(v): number for number, group in enumerate(groups) for v in group}
        parts: list[list[int]] = [[] for _ in range(len(groups) + 1)]
        for i in chosen:
            parts[number_of.get(identity(variables[i]), -1)].append(i)
    else:
        count, total = groups or 1, len(chosen)
        parts = [chosen[total * n // count : total * (n + 1) // count] for n in range(count)]
    return [part for part in parts if part]


def _reduce_group(gradients: list[Any], how: Reduction, name: str) -> list[Any]:
    # An empty tensor holds the place of None, so that ranks which differ in them get an error.
    inputs = [tf.zeros([0]) if gradient is None else gradient for gradient in gradients]
    if how.sparse_as_dense:
        inputs = [tf.convert_to_tensor(gradient) for gradient in inputs]
    factor = how.gradient_predivide_factor
    outputs = reductions.allreduce(
        inputs,
        (None, how.op, 1 / factor, factor),
        how.compression,
        name,
        op_keys.may_ignore_name_scope(),
        how.process_set,
        for_gradients=True,
    )
    if how.compression is not NoCompression:
        alone = tf.equal(dispatch.query("peers", dispatch.ranks_of(how.process_set)), 1)
        outputs = [_choose(alone, *pair) for pair in zip(inputs, outputs, strict=True)]
    return [None if g is None else output for g, output in zip(gradients, outputs, strict=True)]


def _choose(alone: tf.Tensor, given: Any, reduced: Any) -> Any:
    """A rank with nobody to send to loses no digits to compression."""
    if tf.executing_eagerly():
        return given if alone else reduced
    if not isinstance(given, tf.IndexedSlices):
        return tf.where(alone, given, reduced)
    values = tf.cond(alone, lambda: given.values, lambda: reduced.values)
    return tf.IndexedSlices(values, reduced.indices, reduced.dense_shape)
