"""Horovod's collective functions on TensorFlow's tensors, variables and Python objects.

The `device_*` parameters have no effect: tensors travel through host memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from hvdlib._core import objects
from hvdlib._core.compression import Compressor, NoCompression
from hvdlib._core.dispatch import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    REDUCESCATTER,
    Average,
    Sum,
    as_group,
    refuse_misplaced,
)
from hvdlib._core.process_set import ProcessSet, global_process_set
from hvdlib.tensorflow import _arguments
from hvdlib.tensorflow._checks import op_order
from hvdlib.tensorflow._ops import dispatch, fast_path, op_keys, reductions, schema
from hvdlib.tensorflow._ops.eager import translating
from hvdlib.tensorflow._ops.schema import Query

_NO_SPLITS = np.empty(0, np.int32)

# These two tell hvdlib.keras what a program does here. Within a function they hear of the trace.
# Called with the variables that have been broadcast in place, except in a v1 graph.
broadcast_observers: list[Callable[[list[Any], ProcessSet], None]] = []
# Called after a join() has been added to a graph.
join_observers: list[Callable[[], None]] = []


def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoCompression,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """`postscale_factor * op(prescale_factor * tensor)` over the ranks; `op` is `Average` if it is
    not given. `IndexedSlices` are gathered, and stay sparse."""
    _check_devices(process_set, name, device_dense, device_sparse)
    how = (average, op, prescale_factor, postscale_factor)
    if average is None and compression is NoCompression:
        result = fast_path.run(ALLREDUCE, tensor, name, process_set, *how[1:])
        if result is not None:
            return result
    group = reductions.allreduce([tensor], how, compression, name, ignore_name_scope, process_set)
    return group[0]


def sum_by_default(
    tensor: Any,
    name: str | None = None,
    op: int = Sum,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """`mpi_ops._allreduce`, which programs call although it is private."""
    how = (None, op, prescale_factor, postscale_factor)
    return reductions.allreduce([tensor], how, NoCompression, name, ignore_name_scope, process_set)[
        0
    ]


def grouped_allreduce(
    tensors: Iterable[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoCompression,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    _check_devices(process_set, name, device_dense, device_sparse)
    how = (average, op, prescale_factor, postscale_factor)
    return reductions.allreduce(tensors, how, compression, name, ignore_name_scope, process_set)


def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Joins the ranks' tensors along the first dimension, in which they may differ."""
    if (result := fast_path.run(ALLGATHER, tensor, name, process_set)) is not None:
        return result
    return grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]


def grouped_allgather(
    tensors: Iterable[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    with _arguments.Checking(process_set, name) as ranks:
        inputs = [_arguments.dense(tensor) for tensor in as_group(tensors)]
    if not inputs:
        return []
    return dispatch.collective(
        schema.ALLGATHER, inputs, name, ignore_name_scope, ranks=ranks, skip_alone=False
    )[:-1]


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """The tensor of `root_rank`, which is a rank of the job even within a process set."""
    if (result := fast_path.run(BROADCAST, tensor, name, process_set, root_rank)) is not None:
        return result
    return grouped_broadcast([tensor], root_rank, name, ignore_name_scope, process_set)[0]


def grouped_broadcast(
    tensors: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    with _arguments.Checking(process_set, name) as ranks:
        root = _arguments.integer(root_rank, "root_rank")
        inputs = [_arguments.dense(tensor) for tensor in as_group(tensors)]
    if not inputs:
        return []
    return dispatch.collective(
        schema.BROADCAST, inputs, name, ignore_name_scope, ranks=ranks, root_rank=root
    )


def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    """Gives each variable the value that it has on `root_rank`, and returns those values."""
    group = as_group(variables)
    for variable in group:
        if not hasattr(variable, "assign"):
            raise ValueError(f"only variables can be broadcast in place, not {type(variable)}")
    values = grouped_broadcast(group, root_rank, name, False, process_set)
    if group:
        key = op_keys.scoped(name or "broadcast", tf.executing_eagerly())
        values = op_order.verify_variables(group, key, dispatch.ranks_of(process_set), values)
    assigned = [variable.assign(value) for variable, value in zip(group, values, strict=True)]
    if tf.compat.v1.executing_eagerly_outside_functions():
        for observer in broadcast_observers:
            observer(list(group), process_set)
        return values
    with tf.control_dependencies([getattr(result, "op", result) for result in assigned]):
        return [tf.identity(value) for value in values]


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> tf.Operation | None:
    """`broadcast_`, which in a graph returns one op. `inplace` has no effect."""
    values = broadcast_(variables, root_rank, None, process_set)
    return None if tf.executing_eagerly() else tf.group(*values)


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[i]` consecutive rows to member i, and returns `(rows, received_splits)`.

    Without `splits`, it sends equal parts and returns only the rows.
    """
    even = splits is None
    if even and (result := fast_path.run(ALLTOALL, tensor, name, process_set)) is not None:
        return result
    with _arguments.Checking(process_set, name) as ranks:
        inputs = [_arguments.dense(tensor), _arguments.splits(_NO_SPLITS if even else splits)]
    rows, received = dispatch.collective(
        schema.ALLTOALL, inputs, name, ignore_name_scope, ranks=ranks, even=even
    )
    return rows if even else (rows, received)


def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Compressor = NoCompression,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> tf.Tensor:
    """This rank's rows of the reduction. The first members get any spare rows, one each."""
    _check_devices(process_set, name, device_dense)
    how = (op, prescale_factor, postscale_factor)
    if compression is NoCompression:
        result = fast_path.run(REDUCESCATTER, tensor, name, process_set, *how)
        if result is not None:
            return result
    return reductions.reducescatter(
        [tensor], how, compression, name, ignore_name_scope, process_set
    )[0]


def grouped_reducescatter(
    tensors: Iterable[Any],
    device_dense: str = "",
    compression: Compressor = NoCompression,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[tf.Tensor]:
    _check_devices(process_set, None, device_dense)
    how = (op, prescale_factor, postscale_factor)
    return reductions.reducescatter(tensors, how, compression, None, False, process_set)


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The object of `root_rank`. What the other ranks pass is ignored.

    Like the other functions on objects it runs at once, even in a v1 graph, so `session` is unused.
    """
    _refuse_tracing("broadcast_object")
    with translating():
        return objects.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    return lambda obj: broadcast_object(obj, root_rank, session, name, process_set)


def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Every member's object, in rank order."""
    _refuse_tracing("allgather_object")
    with translating():
        return objects.allgather_object(obj, name, process_set)


def _refuse_tracing(function: str) -> None:
    if tf.inside_function() and not tf.executing_eagerly():
        raise RuntimeError(
            f"{function}() runs in Python, so within a tf.function it would run only when that is "
            "traced; call it outside, or under tf.init_scope() if that is what you mean"
        )


def join() -> tf.Tensor:
    """Lets the other ranks go on without this one, and gives the rank that joined last.

    Until all have joined, this rank adds nothing to reductions and no rows to allgather.
    """
    op_order.check_traced()  # while the ranks that have traced fewer nodes are excused
    last = dispatch.join()
    if not tf.executing_eagerly():
        for observer in join_observers:
            observer()
    return last


def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """Like the other `*_op` functions, it is read when the graph runs, not when it is traced."""
    return dispatch.query(
        Query.SIZE, (), _arguments.integer(process_set_id, "process_set_id"), name
    )


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """1 for a member and 0 for any other rank; -1 before `init`, and -3 for an unknown set."""
    return dispatch.query(
        Query.INCLUDED, (), _arguments.integer(process_set_id, "process_set_id"), name
    )


def rank_op(name: str | None = None) -> tf.Tensor:
    return dispatch.query(Query.RANK, name=name)


def local_rank_op(name: str | None = None) -> tf.Tensor:
    return dispatch.query(Query.LOCAL_RANK, name=name)


def local_size_op(name: str | None = None) -> tf.Tensor:
    return dispatch.query(Query.LOCAL_SIZE, name=name)


def _check_devices(process_set: ProcessSet, name: str | None, dense: str, sparse: str = "") -> None:
    if dense != "" or sparse != "":
        with _arguments.Checking(process_set, name):
            refuse_misplaced(device_dense=dense, device_sparse=sparse)
