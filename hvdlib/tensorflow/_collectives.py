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
    """Reduces a tensor over the ranks, and returns the result on every rank.

    The result is `postscale_factor * op(prescale_factor * tensor)`. Its gradient is the same
    allreduce of the incoming gradient, also for `Min`, `Max` and `Product`. Like the gradient of
    every collective, it communicates, so every member of the process set must compute it.

    For `tf.IndexedSlices`, the values and indices are gathered, and the result is
    `tf.IndexedSlices` too. They take only `Sum` or `Average`, and no scale factors. An average of
    integer slices holds each index once, and equals the dense average.

    An eager call is fastest on one dense CPU tensor of real numbers, with no tape recording.
    Variables, slices, groups, `splits` and `compression` take a slower path through Python.

    Args:
        tensor: A tensor, variable or `tf.IndexedSlices`. A dense one must have the same shape and
            dtype on every rank. The shape may be unknown until the graph runs.
        average: Deprecated. True means `op=Average`, and False means `op=Sum`.
        device_dense: Has no effect, because tensors travel through host memory.
        device_sparse: Has no effect.
        compression: A member of `Compression`, or a compressor of your own.
        op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`.
        prescale_factor: Multiplies each rank's tensor before the reduction.
        postscale_factor: Multiplies the result.
        name: Matches this call with the call of the same name on the other ranks.
        process_set: The ranks that take part.
        ignore_name_scope: Leaves the name scope out when the nodes of a graph are matched.

    Raises:
        tf.errors.FailedPreconditionError: The ranks disagree, or `init` has not been called.
        tf.errors.InvalidArgumentError: This rank is not in `process_set`, or `name` is in use.
        tf.errors.UnknownError: A rank was lost, or the job stalled.
        NotImplementedError: The call is traced under `jit_compile=True`.
    """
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
    """Reduces several tensors as one operation, and returns a list of the results.

    The list may mix dense tensors and `tf.IndexedSlices`. See `allreduce` for the arguments.
    """
    _check_devices(process_set, name, device_dense, device_sparse)
    how = (average, op, prescale_factor, postscale_factor)
    return reductions.allreduce(tensors, how, compression, name, ignore_name_scope, process_set)


def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Concatenates the ranks' tensors along the first dimension, in rank order.

    Only the first dimension may differ between ranks. The gradient is this rank's rows of the
    average of the incoming gradients. See `allreduce` for the other arguments.
    """
    if (result := fast_path.run(ALLGATHER, tensor, name, process_set)) is not None:
        return result
    return grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]


def grouped_allgather(
    tensors: Iterable[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    """Runs `allgather` on several tensors as one operation, and returns a list of the results."""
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
    """Returns the tensor of `root_rank` on every rank.

    `root_rank` is a rank of the whole job, even within a process set. The gradient is the average
    of the incoming gradients on the root, and zeros elsewhere. See `allreduce` for the other
    arguments.
    """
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
    """Assigns each variable the value that it has on `root_rank`, and returns those values.

    Every rank must list the variables in the same order.

    Raises:
        ValueError: An item of `variables` is not a variable.
    """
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
    """Assigns each variable the value that it has on `root_rank`.

    Call it before training, so that all ranks start from the same weights. Every rank must list
    the variables in the same order. `inplace` has no effect.

    Returns:
        None in eager mode. In a graph, one op that makes all the assignments.
    """
    values = broadcast_(variables, root_rank, None, process_set)
    return None if tf.executing_eagerly() else tf.group(*values)


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends a block of rows to each rank, and returns the rows received, ordered by sender.

    The gradient sends the incoming gradient back, with zeros for rows that were not sent. See
    `allreduce` for the other arguments.

    Args:
        tensor: The rows to send. It needs at least one dimension.
        splits: Integers, one for each member of the process set. Member `i` gets the next
            `splits[i]` rows. By default all members get equally many.

    Returns:
        The received rows. With `splits`, the pair `(rows, received_splits)`.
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
    """Reduces a tensor over the ranks, and returns this rank's share of the rows.

    If the rows do not divide evenly, the first ranks get one more each. `op` may not be `Adasum`.
    The gradient is the gathered incoming gradient times both scale factors, and for `Sum` also
    times the size of the process set. See `allreduce` for the arguments.
    """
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
    """Runs `reducescatter` on several tensors as one operation, and returns a list of results."""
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
    """Returns the Python object of `root_rank` on every rank.

    The object is pickled, and what the other ranks pass is ignored. The call runs at once, even
    while a v1 graph is built, so `session` is not used.

    Raises:
        RuntimeError: It was called in a `tf.function`, where it would run only during tracing.
            Call it under `tf.init_scope()` if that is what you want.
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
    """Returns a function that calls `broadcast_object` on its argument, with these options."""
    return lambda obj: broadcast_object(obj, root_rank, session, name, process_set)


def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Returns a list of every rank's Python object, in rank order.

    Like `broadcast_object`, it runs at once, ignores `session`, and is refused in a `tf.function`.
    """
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
    """Says that this rank has run out of work, and waits until all ranks have said so.

    Meanwhile the other ranks go on. This rank adds nothing to their reductions, and no rows to
    their allgathers. `Average` still divides by the full size.

    Returns:
        The rank that joined last, as a scalar tensor.
    """
    op_order.check_traced()  # while the ranks that have traced fewer nodes are excused
    last = dispatch.join()
    if not tf.executing_eagerly():
        for observer in join_observers:
            observer()
    return last


def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """Returns the size of a process set as a scalar tensor, by default that of the whole job.

    Like the other `*_op` functions, it is read when the graph runs, not when it is traced.
    """
    return dispatch.query(
        Query.SIZE, (), _arguments.integer(process_set_id, "process_set_id"), name
    )


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """Returns a scalar tensor that says whether this rank is in a process set.

    It is 1 for a member, 0 for any other rank, -1 before `init`, and -3 for an unknown set.
    """
    return dispatch.query(
        Query.INCLUDED, (), _arguments.integer(process_set_id, "process_set_id"), name
    )


def rank_op(name: str | None = None) -> tf.Tensor:
    """Returns `rank()` as a scalar tensor that is read when the graph runs."""
    return dispatch.query(Query.RANK, name=name)


def local_rank_op(name: str | None = None) -> tf.Tensor:
    """Returns `local_rank()` as a scalar tensor that is read when the graph runs."""
    return dispatch.query(Query.LOCAL_RANK, name=name)


def local_size_op(name: str | None = None) -> tf.Tensor:
    """Returns `local_size()` as a scalar tensor that is read when the graph runs."""
    return dispatch.query(Query.LOCAL_SIZE, name=name)


def _check_devices(process_set: ProcessSet, name: str | None, dense: str, sparse: str = "") -> None:
    if dense != "" or sparse != "":
        with _arguments.Checking(process_set, name):
            refuse_misplaced(device_dense=dense, device_sparse=sparse)
