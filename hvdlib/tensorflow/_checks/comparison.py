"""Finds out whether two ranks have the same things in different orders.

A *trait*, such as the name, has a value for each of the things. Ranks may have different values for
good reasons, so only one case is an error: two ranks have the same values of a trait, but in
different orders.

It takes two small allreduces. The first takes the least and the greatest of two digests of each
trait, one that ignores the order and one that does not. The second is empty, and its shape differs
between ranks if the first has found such a trait, so that the engine reports each rank's side.
They run at every step, since a rank cannot know when a peer has traced anew.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from hvdlib._core.dispatch import Max
from hvdlib._core.runtime import active_runtime
from hvdlib._settings import CheckMode, read_settings
from hvdlib.tensorflow._ops import call_sites, dispatch, eager, op_keys, schema

PREFIX = "order of "
_TABLE_SIZE = 64
# A trait that only one rank has may take the entry of a common one, and hide it. So each goes into
# several tables, by different bits of its digest. Together they stay under 4 KiB, the fastest size.
_TABLES = 3
_DIGESTS = 1 << 30
_MOST_SHOWN = 12

Traits = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Order:
    # Hash tables. Each entry has a trait's two digests, and their negatives.
    tables: np.ndarray[Any, np.dtype[np.int32]]
    digest: int
    description: str


def summarise(traits: Traits, shown: Sequence[str], subject: str, advice: str) -> Order:
    """If there are more traits than a table has room for, the first ones count."""
    varying = [(name, values) for name, values in traits.items() if len(set(values)) > 1]
    digests = [(_digest(name, sorted(values)), _digest(values)) for name, values in varying]
    tables = np.full((4, _TABLES, _TABLE_SIZE), -_DIGESTS, np.int32)
    for content, order in sorted(digests[:_TABLE_SIZE]):
        for number in range(_TABLES):
            entry = content // _TABLE_SIZE**number % _TABLE_SIZE
            while tables[0, number, entry] >= 0:
                entry = (entry + 1) % _TABLE_SIZE
            tables[:, number, entry] = content, -content, order, -order
    listed = ", ".join([*shown[:_MOST_SHOWN], *["..."] * (len(shown) > _MOST_SHOWN)])
    return Order(tables, _digest(digests), f"{subject} in the order {listed} ({advice})")


def is_on() -> bool:
    runtime = active_runtime()
    settings = read_settings(os.environ) if runtime is None else runtime.settings
    return settings.check is not CheckMode.LENIENT


def verify(order: Order, name: str, ranks: Sequence[int], results: list[Any]) -> list[Any]:
    """Checks once `results` are there, and gives them back so that they wait for the check."""
    if tf.executing_eagerly():
        _verify_now(order, name, ranks)
        return results
    tensors = [r.values if isinstance(r, tf.IndexedSlices) else r for r in results if r is not None]
    with tf.control_dependencies(
        [add_nodes(order, name, ranks, tensors, call_sites.of_next_node())]
    ):
        return [_copy(result) for result in results]


def add_nodes(
    order: Order, name: str, ranks: Sequence[int], after: Sequence[Any], site: str
) -> tf.Tensor:
    """`after` has the collectives concerned. An earlier error would leave some of them waiting."""

    def greatest(tensor: tf.Tensor, key: str, site: str) -> tf.Tensor:
        unscoped = op_keys.may_ignore_name_scope()
        attributes = {**_attributes(ranks), "site": site}
        return dispatch.collective(schema.ALLREDUCE, [tensor], key, unscoped, **attributes)[0]

    first, second = _keys(name)
    with tf.device("/device:CPU:0"):
        tables = tf.constant(order.tables)
        with tf.control_dependencies(after):
            extremes = greatest(tables, first, site)
        content, least_content, ordered, least_ordered = tf.unstack(extremes)
        found = tf.equal(content, -least_content) & tf.not_equal(ordered, -least_ordered)
        outcome = tf.fill([0, tf.where(tf.reduce_any(found), order.digest, 0)], 0)
        # HVDLIB_CHECK=strict compares what follows the last slash.
        path = site if "/" in site else f"./{site}"
        return greatest(outcome, second, f"{order.description}, at {path}")


def greatest_now(array: Any, key: str, ranks: Sequence[int]) -> Any:
    return eager.run_on_arrays(schema.ALLREDUCE, [array], {**_attributes(ranks), "key": key})[0]


def _verify_now(order: Order, name: str, ranks: Sequence[int]) -> None:
    first, second = _keys(name)
    content, least_content, ordered, least_ordered = greatest_now(order.tables, first, ranks)
    found = ((content == -least_content) & (ordered != -least_ordered)).any()
    try:
        greatest_now(np.empty((0, order.digest if found else 0), np.int32), second, ranks)
    except tf.errors.FailedPreconditionError as error:
        message = f"{error.message}\nthis rank has {order.description}"
        raise tf.errors.FailedPreconditionError(None, None, message) from None


def _keys(name: str) -> tuple[str, str]:
    return f"{PREFIX}{name}, digests", f"{PREFIX}{name}"


def _attributes(ranks: Sequence[int]) -> dict[str, Any]:
    scales = {"prescale": "1.0", "postscale": "1.0"}
    return {"ranks": list(ranks), "reduce_op": Max, "skip_alone": True, **scales}


def _copy(result: Any) -> Any:
    if isinstance(result, tf.IndexedSlices):
        return tf.IndexedSlices(tf.identity(result.values), result.indices, result.dense_shape)
    return None if result is None else tf.identity(result)


def _digest(*values: object) -> int:
    digest = hashlib.blake2b(ascii(values).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") % _DIGESTS
