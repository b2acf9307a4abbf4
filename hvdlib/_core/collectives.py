"""Horovod's collective functions, the rooted ones and messages, for any array library.

An adapter makes one `Collectives` and exports its bound methods. A trailing underscore writes into
the input, and an `async` form returns a handle for `poll` and `synchronize`. A group completes as
a unit. Operations with a `name` pair up by it, in any order; the others pair up in order.
Given `out`, a call writes its result there and returns it.
"""

# The results of Caller.call are typed by the signatures here.
# mypy: warn-return-any=False

from __future__ import annotations

from collections.abc import Iterable
from operator import itemgetter
from typing import Any

from hvdlib._core.arrays import T
from hvdlib._core.compression import Compressor, NoCompression
from hvdlib._core.dispatch import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    GATHER,
    JOIN,
    RECV,
    REDUCE,
    REDUCESCATTER,
    SCATTER,
    SEND,
    Average,
    Caller,
    as_group,
    note_rejection,
)
from hvdlib._core.process_set import ProcessSet, global_process_set, usable
from hvdlib._native import Kind, Role

_only = itemgetter(0)


class Collectives(Caller[T]):
    def allreduce(
        self,
        tensor: Any,
        average: bool | None = None,
        name: str | None = None,
        compression: Compressor = NoCompression,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        *,
        out: T | None = None,
    ) -> T:
        """`postscale_factor * op(prescale_factor * tensor)` over the ranks; `op` is `Average` if
        it is not given."""
        how = (average, op, prescale_factor, postscale_factor)
        return self._reduce(ALLREDUCE, (tensor,), how, name, process_set, compression, out)[0]

    def allreduce_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        how = (average, op, prescale_factor, postscale_factor)
        return self.call(ALLREDUCE, (tensor,), how, name, process_set, True)[0]

    def allreduce_async(
        self,
        tensor: Any,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        *,
        out: T | None = None,
    ) -> int:
        how = (average, op, prescale_factor, postscale_factor)
        return self.call(ALLREDUCE, (tensor,), how, name, process_set, False, _only, out)

    def allreduce_async_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        how = (average, op, prescale_factor, postscale_factor)
        return self.call(ALLREDUCE, (tensor,), how, name, process_set, True, _only)

    def grouped_allreduce(
        self,
        tensors: Iterable[Any],
        average: bool | None = None,
        name: str | None = None,
        compression: Compressor = NoCompression,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        how = (average, op, prescale_factor, postscale_factor)
        return self._reduce(ALLREDUCE, tensors, how, name, process_set, compression)

    def grouped_allreduce_(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> tuple[T, ...]:
        how = (average, op, prescale_factor, postscale_factor)
        return self.call(ALLREDUCE, tensors, how, name, process_set, True)

    def grouped_allreduce_async(
        self,
        tensors: Iterable[Any],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        how = (average, op, prescale_factor, postscale_factor)
        return self.call(ALLREDUCE, tensors, how, name, process_set, False, tuple)

    def grouped_allreduce_async_(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        how = (average, op, prescale_factor, postscale_factor)
        return self.call(ALLREDUCE, tensors, how, name, process_set, True, tuple)

    def allgather(
        self,
        tensor: Any,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        out: T | None = None,
    ) -> T:
        """Joins the ranks' tensors along the first dimension, in which they may differ."""
        return self.call(ALLGATHER, (tensor,), None, name, process_set, out=out)[0]

    def allgather_async(
        self,
        tensor: Any,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        out: T | None = None,
    ) -> int:
        return self.call(ALLGATHER, (tensor,), None, name, process_set, False, _only, out)

    def grouped_allgather(
        self,
        tensors: Iterable[Any],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> tuple[T, ...]:
        return tuple(self.call(ALLGATHER, tensors, None, name, process_set))

    def grouped_allgather_async(
        self,
        tensors: Iterable[Any],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        return self.call(ALLGATHER, tensors, None, name, process_set, False, tuple)

    def broadcast(
        self,
        tensor: Any,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """The tensor of `root_rank`, which is a rank of the job even within a process set."""
        return self.call(BROADCAST, (tensor,), root_rank, name, process_set)[0]

    def broadcast_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        return self.call(BROADCAST, (tensor,), root_rank, name, process_set, True)[0]

    def broadcast_async(
        self,
        tensor: Any,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        return self.call(BROADCAST, (tensor,), root_rank, name, process_set, False, _only)

    def broadcast_async_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        return self.call(BROADCAST, (tensor,), root_rank, name, process_set, True, _only)

    def alltoall(
        self,
        tensor: Any,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        out: T | None = None,
    ) -> Any:
        """Sends `splits[i]` consecutive rows to member i, and returns `(rows, received_splits)`.

        Without `splits`, it sends equal parts and returns the rows alone.
        """
        rows, received = self.call(ALLTOALL, (tensor,), splits, name, process_set, out=out)[0]
        return rows if splits is None else (rows, received)

    def alltoall_async(
        self,
        tensor: Any,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        out: T | None = None,
    ) -> int:
        """The result is always `(rows, received_splits)`."""
        return self.call(ALLTOALL, (tensor,), splits, name, process_set, False, _only, out)

    def reducescatter(
        self,
        tensor: Any,
        name: str | None = None,
        compression: Compressor = NoCompression,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        *,
        out: T | None = None,
    ) -> T:
        """This rank's rows of the reduction. The first members get any spare rows, one each."""
        how = (None, op, prescale_factor, postscale_factor)
        return self._reduce(REDUCESCATTER, (tensor,), how, name, process_set, compression, out)[0]

    def reducescatter_async(
        self,
        tensor: Any,
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        *,
        out: T | None = None,
    ) -> int:
        how = (None, op, prescale_factor, postscale_factor)
        return self.call(REDUCESCATTER, (tensor,), how, name, process_set, False, _only, out)

    def grouped_reducescatter(
        self,
        tensors: Iterable[Any],
        name: str | None = None,
        compression: Compressor = NoCompression,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> list[T]:
        how = (None, op, prescale_factor, postscale_factor)
        return self._reduce(REDUCESCATTER, tensors, how, name, process_set, compression)

    def grouped_reducescatter_async(
        self,
        tensors: Iterable[Any],
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        how = (None, op, prescale_factor, postscale_factor)
        return self.call(REDUCESCATTER, tensors, how, name, process_set, False, tuple)

    def reduce(
        self,
        tensor: Any,
        root_rank: int,
        name: str | None = None,
        op: int = Average,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        *,
        out: T | None = None,
    ) -> T | None:
        """As `allreduce` on `root_rank`. The other ranks get None, and ignore `out`."""
        how = (None, op, prescale_factor, postscale_factor, Role.PROGRAM, root_rank)
        return self.call(REDUCE, (tensor,), how, name, process_set, out=out)[0]

    def reduce_async(
        self,
        tensor: Any,
        root_rank: int,
        name: str | None = None,
        op: int = Average,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        *,
        out: T | None = None,
    ) -> int:
        how = (None, op, prescale_factor, postscale_factor, Role.PROGRAM, root_rank)
        return self.call(REDUCE, (tensor,), how, name, process_set, False, _only, out)

    def gather(
        self,
        tensor: Any,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        out: T | None = None,
    ) -> T | None:
        """As `allgather` on `root_rank`. The other ranks get None, and ignore `out`."""
        return self.call(GATHER, (tensor,), root_rank, name, process_set, out=out)[0]

    def gather_async(
        self,
        tensor: Any,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        out: T | None = None,
    ) -> int:
        return self.call(GATHER, (tensor,), root_rank, name, process_set, False, _only, out)

    def scatter(
        self,
        tensor: Any,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        splits: Any = None,
        out: T | None = None,
    ) -> T:
        """This rank's rows of the root's tensor: `splits[i]` for member i, or as `reducescatter`
        divides them. The other ranks pass a tensor that differs at most in its number of rows,
        which may be 0, and whose values are not read."""
        detail = root_rank, splits
        return self.call(SCATTER, (tensor,), detail, name, process_set, out=out)[0]

    def scatter_async(
        self,
        tensor: Any,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        splits: Any = None,
        out: T | None = None,
    ) -> int:
        detail = root_rank, splits
        return self.call(SCATTER, (tensor,), detail, name, process_set, False, _only, out)

    def send(
        self, tensor: Any, dst: int, tag: int = 0, process_set: ProcessSet = global_process_set
    ) -> None:
        """Sends to the job's rank `dst`. It may wait until that rank receives."""
        self.message(SEND, tensor, dst, tag, process_set, blocks=True)

    def send_async(
        self, tensor: Any, dst: int, tag: int = 0, process_set: ProcessSet = global_process_set
    ) -> int:
        return self.message(SEND, tensor, dst, tag, process_set, blocks=False)

    def recv(
        self,
        tensor: T,
        src: int | None = None,
        tag: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Fills `tensor` with the next message that has this tag, from `src` or from any rank, and
        returns the sender's rank. The message must have the tensor's dtype and shape."""
        return self.message(RECV, tensor, src, tag, process_set, blocks=True)

    def recv_async(
        self,
        tensor: T,
        src: int | None = None,
        tag: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        return self.message(RECV, tensor, src, tag, process_set, blocks=False)

    def barrier(self, process_set: ProcessSet = global_process_set) -> None:
        self.call(BARRIER, (), None, None, process_set)

    def join(self, device: int = -1) -> int:
        """Lets the other ranks go on without this one, and returns the rank that joined last.

        Until all have joined, this rank adds nothing to reductions and no rows to allgather.
        `Average` still divides by the full size. `device` has no effect.
        """
        return self.call(JOIN, (), None, None, global_process_set)[0]

    def _reduce(
        self,
        kind: Kind,
        tensors: Iterable[Any],
        how: tuple[Any, ...],
        name: str | None,
        process_set: ProcessSet,
        compression: Compressor,
        out: T | None = None,
    ) -> list[T]:
        if compression is NoCompression:
            return self.call(kind, tensors, how, name, process_set, out=out)
        try:
            group = as_group(tensors)
            # The engine only gets the compressed copies.
            for layout in filter(None, map(self._arrays.layout, group)):
                usable(process_set).session.check_memory(layout, False)
            if out is not None:
                self._arrays.check_output(out, group[0])
                usable(process_set).session.check_memory(self._arrays.layout(out), True)
            packed = [compression.compress(tensor) for tensor in group]
        except Exception:
            note_rejection(process_set, name)
            raise
        results = self.call(kind, [tensor for tensor, _ in packed], how, name, process_set)
        unpacked = [
            compression.decompress(result, context)
            for result, (_, context) in zip(results, packed, strict=True)
        ]
        if out is not None:
            self._assign(out, unpacked[0], usable(process_set).session)
            return [out]
        for result in unpacked:
            self._arrays.complete(result)
        return unpacked
