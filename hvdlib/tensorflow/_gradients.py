"""Reduces a model's gradients, for the tapes and the optimizers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from hvdlib._core.compression import NoCompression
from hvdlib._core.reduce_options import GradientOrigin, ReduceOptions
from hvdlib.tensorflow import _patches
from hvdlib.tensorflow._checks import op_order
from hvdlib.tensorflow._gradient_origins import identity
from hvdlib.tensorflow._ops import dispatch, op_keys, reductions
from hvdlib.tensorflow._ops.schema import Query


def reduce_gradients(
    gradients: Sequence[Any],
    variables: Sequence[Any],
    options: ReduceOptions,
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
    for number, group in enumerate(_grouped(shared, variables, options.groups)):
        group_name = f"{name}.{number}" if number else name
        reduced = _reduce_group([results[i] for i in group], options, group_name)
        for i, gradient in zip(group, reduced, strict=True):
            results[i] = gradient
    if shared and not is_keyed:
        listed, reduced = [variables[i] for i in shared], [results[i] for i in shared]
        checked = op_order.verify_variables(
            listed, name, dispatch.ranks_of(options.process_set), reduced
        )
        for i, gradient in zip(shared, checked, strict=True):
            results[i] = gradient
    kept = [i for i, v in enumerate(variables) if identity(v) in local and results[i] is not None]
    if kept and options.scale_local_gradients:
        size = dispatch.query(Query.PEERS, dispatch.ranks_of(options.process_set))
        for i in kept:
            results[i] = reductions.divided(results[i], size)
    return results


def reduce_by_origin(
    gradients: Sequence[Any],
    variables: Sequence[Any],
    origins: Sequence[GradientOrigin],
    options: ReduceOptions,
    name: str,
) -> list[Any]:
    """`reduce_gradients` for an optimizer: it skips what a distributed tape has reduced.

    Where that cannot be told for certain, as after eager clipping, the gradient is averaged. That
    keeps a reduced one as it is, also under `Sum`, and keeps the ranks equal in any case.
    """
    results = list(gradients)
    if all(gradient is None for gradient in gradients) or set(origins) == {
        GradientOrigin.UNREDUCED
    }:
        return reduce_gradients(gradients, variables, options, name=name)
    again = ReduceOptions(sparse_as_dense=options.sparse_as_dense, process_set=options.process_set)
    for origin, chosen_options, group_name in (
        (GradientOrigin.UNREDUCED, options, name),
        (GradientOrigin.PROBABLY_REDUCED, again, f"{name}.again"),
    ):
        chosen = [i for i, o in enumerate(origins) if o is origin and results[i] is not None]
        reduced = reduce_gradients(
            [results[i] for i in chosen],
            [variables[i] for i in chosen],
            chosen_options,
            name=group_name,
        )
        for i, gradient in zip(chosen, reduced, strict=True):
            results[i] = gradient
    return results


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


def _reduce_group(gradients: list[Any], options: ReduceOptions, name: str) -> list[Any]:
    # An empty tensor stands for None, so that ranks which differ in them get an error.
    inputs = [tf.zeros([0]) if gradient is None else gradient for gradient in gradients]
    if options.sparse_as_dense:
        inputs = [tf.convert_to_tensor(gradient) for gradient in inputs]
    factor = options.gradient_predivide_factor
    outputs = reductions.allreduce(
        inputs,
        (None, options.op, 1 / factor, factor),
        options.compression,
        name,
        op_keys.may_ignore_name_scope(),
        options.process_set,
        for_gradients=True,
    )
    if options.compression is not NoCompression:
        peers = dispatch.query(Query.PEERS, dispatch.ranks_of(options.process_set))
        is_only_rank = tf.equal(peers, 1)
        outputs = [_choose(is_only_rank, *pair) for pair in zip(inputs, outputs, strict=True)]
    return [None if g is None else output for g, output in zip(gradients, outputs, strict=True)]


def _choose(is_only_rank: tf.Tensor, given: Any, reduced: Any) -> Any:
    """A rank with nobody to send to loses no digits to compression."""
    if tf.executing_eagerly():
        return given if is_only_rank else reduced
    if not isinstance(given, tf.IndexedSlices):
        return tf.where(is_only_rank, given, reduced)
    values = tf.cond(is_only_rank, lambda: given.values, lambda: reduced.values)
    return tf.IndexedSlices(values, reduced.indices, reduced.dense_shape)


def source_id(source: Any) -> int | None:
    """For `ReduceOptions`. A tape's source may be any tensor."""
    return identity(source) if tf.is_tensor(_patches.unwrapped(source)) else None
