"""The one path from any call to an op: run now, added to a graph, or replaced for saving."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from hvdlib._core.process_set import ProcessSet, binding_of, global_process_set, is_stale, unusable
from hvdlib._savedmodel.single_process import REPLACEMENTS
from hvdlib.tensorflow import _patches
from hvdlib.tensorflow._ops import call_sites, eager, op_keys, schema
from hvdlib.tensorflow._ops.schema import Query

_NOT_IN_NODE_NAMES = re.compile(r"[^A-Za-z0-9_.-]")
_differentiating = ContextVar("differentiating", default=False)
_Observer = Callable[[tf.Operation, op_keys.Key], list[tf.Tensor]]
_observer: _Observer | None = None


def is_saving() -> bool:
    return _patches.is_saving() and not _differentiating.get()


@contextmanager
def differentiating() -> Iterator[None]:
    """A real node's gradient is real even while saving, as TensorFlow keeps it for training."""
    token = _differentiating.set(True)
    try:
        yield
    finally:
        _differentiating.reset(token)


def ranks_of(process_set: ProcessSet) -> list[int]:
    """The `ranks` attribute. A graph finds its set by them when it runs."""
    if process_set is global_process_set:
        return []
    if not isinstance(process_set, ProcessSet):
        raise unusable(process_set)
    # A graph may be traced before its set is registered, and saved after it has gone.
    needed_now = tf.executing_eagerly() and binding_of(process_set) is None
    if not process_set.ranks or needed_now or (is_stale(process_set) and not _patches.is_saving()):
        raise eager.translated(unusable(process_set), eager.in_job())
    return process_set.ranks


def collective(
    op_type: str,
    inputs: Sequence[tf.Tensor],
    name: str | None,
    ignore_name_scope: bool,
    **attributes: Any,
) -> list[tf.Tensor]:
    if tf.executing_eagerly():
        attributes["key"] = name or ""
        outputs = eager.run(op_type, inputs, attributes)
    elif is_saving():
        return REPLACEMENTS[op_type](inputs, attributes)
    else:
        operation, key = _add_collective(op_type, inputs, name, ignore_name_scope, attributes)
        _record(op_type, operation.inputs, attributes, list(operation.outputs))
        return list(operation.outputs) if _observer is None else _observer(operation, key)
    _record(op_type, inputs, attributes, outputs)
    return outputs


def observe_collectives(observer: _Observer) -> None:
    """It gets each new node, and its key less the occurrence number. It gives the outputs."""
    global _observer
    _observer = observer


def _record(
    op_type: str, inputs: Sequence[tf.Tensor], attributes: dict[str, Any], outputs: list[tf.Tensor]
) -> None:
    if _patches.is_recording():
        flat = tuple(itertools.chain.from_iterable(attributes.items()))
        _patches.record_gradient(op_type, list(inputs), flat, outputs)


def join() -> tf.Tensor:
    if tf.executing_eagerly():
        return eager.run(schema.JOIN, (), {})[0]
    if is_saving():
        return REPLACEMENTS[schema.JOIN]((), {})[0]
    operation = _add_node(schema.JOIN, {"site": _encoded(call_sites.of_next_node())})
    op_keys.wait_for_same_keys(operation, [op_keys.EVERY_KEY])
    return operation.outputs[0]


def query(
    what: Query, ranks: Sequence[int] = (), process_set_id: int = 0, name: str | None = None
) -> tf.Tensor:
    attributes = {"what": what, "process_set_id": process_set_id, "ranks": list(ranks)}
    if tf.executing_eagerly():
        return eager.run(schema.QUERY, (), attributes)[0]
    if is_saving():
        return REPLACEMENTS[schema.QUERY]((), attributes)[0]
    return _add_node(schema.QUERY, {**attributes, "what": str(what), "name": name}).outputs[0]


def _add_collective(
    op_type: str,
    inputs: Sequence[tf.Tensor],
    name: str | None,
    ignore_name_scope: bool,
    attributes: dict[str, Any],
) -> tuple[tf.Operation, op_keys.Key]:
    ranks = tuple(attributes["ranks"])
    scoped = op_keys.scoped(name or op_type.removeprefix("Hvdlib").lower(), ignore_name_scope)
    key = op_keys.new_key(scoped, ignore_name_scope, ranks)
    site = attributes.pop("site", None) or call_sites.of_next_node()
    attributes["key"] = _encoded(key)
    arguments = {
        **attributes,
        "per_iteration": op_keys.in_v1_graph(),
        "site": _encoded(site),
        "name": f"{op_type}_{_NOT_IN_NODE_NAMES.sub('_', name)}" if name else None,
    }
    if op_type == schema.ALLTOALL:
        arguments["tensor"], arguments["splits"] = inputs
    else:
        arguments["tensors"] = list(inputs)
    operation = _add_node(op_type, arguments)
    op_keys.wait_for_same_keys(operation, [(key, ranks)])
    return operation, (scoped, ranks)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _add_node(op_type: str, arguments: dict[str, Any]) -> tf.Operation:
    op_keys.refuse_xla(tf.compat.v1.get_default_graph())
    with tf.device("/device:CPU:0"):
        operation = _patches.create_op(op_type, arguments)
    op_keys.run_in_any_order(operation)
    return operation
