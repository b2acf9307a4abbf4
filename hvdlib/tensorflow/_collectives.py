"""Horovod's collective functions on TensorFlow's tensors. All of them have gradients.

The `device_*` parameters have no effect: tensors travel through host memory.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from hvdlib._core.compression import Compressor, NoCompression
from hvdlib._core.dispatch import Average, Sum, as_group, refuse_misplaced
from hvdlib._core.process_set import ProcessSet, global_process_set
from hvdlib.tensorflow import _arguments
from hvdlib.tensorflow._checks import op_order
from hvdlib.tensorflow._ops import dispatch, reductions, schema

_NO_SPLITS = np.empty(0, np.int32)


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


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[i]` consecutive rows to member i, and returns `(rows, received_splits)`.

    Without `splits`, it sends equal parts and returns the rows alone.
    """
    even = splits is None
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


def join() -> tf.Tensor:
    """Lets the other ranks go on without this one, and gives the rank that joined last.

    Until all have joined, this rank adds nothing to reductions and no rows to allgather.
    """
    op_order.check_traced()  # while the ranks that have traced fewer nodes are excused
    return dispatch.join()


def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """Like the other `*_op` functions, it is read when the graph runs, not when it is traced."""
    return dispatch.query("size", (), _arguments.integer(process_set_id, "process_set_id"), name)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """1 for a member and 0 for any other rank; -1 before `init`, and -3 for an unknown set."""
    return dispatch.query(
        "included", (), _arguments.integer(process_set_id, "process_set_id"), name
    )


def rank_op(name: str | None = None) -> tf.Tensor:
    return dispatch.query("rank", name=name)


def local_rank_op(name: str | None = None) -> tf.Tensor:
    return dispatch.query("local_rank", name=name)


def local_size_op(name: str | None = None) -> tf.Tensor:
    return dispatch.query("local_size", name=name)


def _check_devices(process_set: ProcessSet, name: str | None, dense: str, sparse: str = "") -> None:
    if dense != "" or sparse != "":
        with _arguments.Checking(process_set, name):
            refuse_misplaced(device_dense=dense, device_sparse=sparse)
