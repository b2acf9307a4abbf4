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
        """Reduces a tensor over all ranks, and returns the result on every rank.

        The result is `postscale_factor * op(prescale_factor * tensor)`, element by element. It has
        the input's shape and dtype, and all ranks get identical bits. In `hvdlib.torch` the call is
        differentiable.

        Args:
            tensor: A NumPy or CuPy array, or a tensor in `hvdlib.torch`. `hvdlib` also converts
                numbers and lists. It may be empty, 0-d, unaligned or read-only. It is copied first
                if it is byte-swapped or not contiguous.
            average: Deprecated. True means `op=Average`, and False means `op=Sum`.
            name: A string of up to 65,536 bytes. Named operations are matched across the ranks by
                name, in any order and from any thread. Unnamed ones are matched in call order.
            compression: One of `Compression`, or any object with `compress` and `decompress`.
            op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`. Pass it by
                keyword. `Adasum` combines two tensors `a` and `b` as
                `(1 - a.b / (2 a.a)) a + (1 - a.b / (2 b.b)) b`, in a binary tree over the ranks.
            prescale_factor: Multiplies each rank's input. Both factors are applied in float64 or
                better. For integers, each scaling truncates toward zero and saturates in the
                dtype, so a prescale above 1 can lose what a postscale would bring back.
            postscale_factor: Multiplies the result.
            process_set: The ranks that take part. Each of its members must make the call.
            out: A writable tensor that receives the result and is returned. It must have exactly
                the result's dtype, shape and device. Ranks may differ in whether they pass it.
                If `out` is the input, the reduction is in place. If it overlaps the input in any
                other way, the input is copied first. The result is copied into an `out` that is
                byte-swapped or not contiguous. With `compression` it is copied too, and the dtype
                and shape of `out` are checked only then. In torch, its version counter advances.

        Raises:
            ValueError: An argument is invalid. Only this rank gets the error, and nothing is sent.
            NotImplementedError: `op` is `Adasum`, and the process set is not the global one or the
                number of ranks is not a power of two.
            RuntimeError: In torch, `out` was given outside `torch.no_grad()`, and it or the input
                requires grad.
            MismatchError: The ranks differ in the collective, dtype, shape, op or scale factors.
            PeerLostError: A member has left the job.
            StallError: The ranks are deadlocked.

        Example::

            total = hvd.allreduce(counts, op=hvd.Sum)
        """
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
        """Like `allreduce`, but writes the result into `tensor` and returns it.

        A tensor that is read-only or overlaps itself is a `ValueError`. In `hvdlib.torch` the call
        is not differentiable.
        """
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
        """Starts an `allreduce`, and returns a handle for `poll` and `synchronize`.

        Do not change or resize `tensor`, or use `out`, until the operation has finished. Until then
        it is a `ValueError` to reuse its name on the same process set, to give memory that it
        writes to another operation, or to let another operation write memory that it reads. Views
        are compared element by element, so the columns of one matrix may be in flight together.
        An input that is not contiguous is copied at the call, and is free at once.
        """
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
        """Like `allreduce_async`, but writes the result into `tensor`."""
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
        """Runs `allreduce` on several tensors as one operation, and returns a list of the results.

        Args:
            tensors: Up to 100,000 tensors of any shapes and dtypes, in the same order on all ranks.
                A dict, a set or a single tensor is a `ValueError`.
        """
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
        """Like `grouped_allreduce`, but writes into `tensors` and returns them as a tuple."""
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
        """Starts a `grouped_allreduce`, and returns one handle. Its result is a tuple."""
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
        """Like `grouped_allreduce_async`, but writes the results into `tensors`."""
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
        """Concatenates the ranks' tensors in rank order, and returns the result on every rank.

        The tensors are joined along the first dimension, in which they may differ. A 0-d tensor
        counts as one row. In `hvdlib.torch` the call is differentiable, and a result cannot be
        resized unless you pass `out`. See `allreduce` for the other arguments and the errors.

        Args:
            out: As in `allreduce`. The number of rows is known only once all ranks have made the
                call. If `out` has another number, the operation still completes. This rank alone
                then gets a `ValueError`, and `out` is unchanged.
        """
        return self.call(ALLGATHER, (tensor,), None, name, process_set, out=out)[0]

    def allgather_async(
        self,
        tensor: Any,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        *,
        out: T | None = None,
    ) -> int:
        """Starts an `allgather`, and returns a handle. See `allreduce_async`.

        If `out` has the wrong number of rows, `synchronize` raises the `ValueError`.
        """
        return self.call(ALLGATHER, (tensor,), None, name, process_set, False, _only, out)

    def grouped_allgather(
        self,
        tensors: Iterable[Any],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> tuple[T, ...]:
        """Runs `allgather` on several tensors as one operation, and returns a tuple of the results.

        See `grouped_allreduce` for `tensors`.
        """
        return tuple(self.call(ALLGATHER, tensors, None, name, process_set))

    def grouped_allgather_async(
        self,
        tensors: Iterable[Any],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts a `grouped_allgather`, and returns one handle. Its result is a tuple."""
        return self.call(ALLGATHER, tensors, None, name, process_set, False, tuple)

    def broadcast(
        self,
        tensor: Any,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Returns a copy of the root's tensor on every rank.

        In `hvdlib.torch` the call is differentiable. See `allreduce` for the other arguments and
        the errors.

        Args:
            tensor: It must have the same shape and dtype on all ranks.
            root_rank: The sender, as `rank()` numbers it. That holds within a process set too.
        """
        return self.call(BROADCAST, (tensor,), root_rank, name, process_set)[0]

    def broadcast_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Like `broadcast`, but writes the result into `tensor` and returns it."""
        return self.call(BROADCAST, (tensor,), root_rank, name, process_set, True)[0]

    def broadcast_async(
        self,
        tensor: Any,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts a `broadcast`, and returns a handle. See `allreduce_async`."""
        return self.call(BROADCAST, (tensor,), root_rank, name, process_set, False, _only)

    def broadcast_async_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Like `broadcast_async`, but writes the result into `tensor`."""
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
        """Sends each rank its own part of `tensor`, and concatenates the parts that arrive.

        In `hvdlib.torch` the call is differentiable. See `allgather` for the other arguments.

        Args:
            tensor: It is split along the first dimension, in which the ranks may differ.
            splits: The number of consecutive rows for each member, in rank order. Rows that are
                left over are not sent. Without `splits`, the rows must divide evenly.

        Returns:
            The received rows, in rank order. With `splits` it returns `(rows, received_splits)`,
            where `received_splits[i]` is the number of rows that member `i` sent.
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
        """Starts an `alltoall`, and returns a handle. See `allreduce_async`.

        Its result is `(rows, received_splits)`, with or without `splits`.
        """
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
        """Reduces a tensor over all ranks, and returns this rank's rows of the result.

        The result is split along the first dimension, in rank order. If the rows do not divide
        evenly, the first members get one more each. In `hvdlib.torch` the call is differentiable.
        The arguments are those of `allreduce`, except that `op` cannot be `Adasum`.
        """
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
        """Starts a `reducescatter`, and returns a handle. See `allreduce_async`."""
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
        """Runs `reducescatter` on several tensors as one operation, and returns a list.

        See `grouped_allreduce` for `tensors`.
        """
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
        """Starts a `grouped_reducescatter`, and returns one handle. Its result is a tuple."""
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
        """Like `allreduce`, but only `root_rank` gets the result.

        The other ranks get None, and ignore `out`. `op` cannot be `Adasum`. In `hvdlib.torch`,
        `backward()` through the result raises `NotImplementedError`.
        """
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
        """Starts a `reduce`, and returns a handle. See `allreduce_async`."""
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
        """Like `allgather`, but only `root_rank` gets the result.

        The other ranks get None, and ignore `out`. In `hvdlib.torch`, `backward()` through the
        result raises `NotImplementedError`.
        """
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
        """Starts a `gather`, and returns a handle. See `allreduce_async`."""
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
        """Splits the root's tensor along the first dimension, and returns this rank's rows.

        In `hvdlib.torch`, `backward()` through the result raises `NotImplementedError`. See
        `allgather` for the other arguments.

        Args:
            tensor: On the root, the data. The other ranks pass a tensor with the same dtype and
                row shape. Its values are not read, and it may have no rows.
            root_rank: The sender, as `rank()` numbers it.
            splits: The number of consecutive rows for each member. Only the root's is used.
                Without it, the rows are divided as in `reducescatter`.
        """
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
        """Starts a `scatter`, and returns a handle. See `allreduce_async`."""
        detail = root_rank, splits
        return self.call(SCATTER, (tensor,), detail, name, process_set, False, _only, out)

    def send(
        self, tensor: Any, dst: int, tag: int = 0, process_set: ProcessSet = global_process_set
    ) -> None:
        """Sends a tensor to one rank, which takes it with `recv`.

        A message of more than 128 KiB waits for its `recv`. A smaller one waits only if the
        receiver's buffer is full. In shared memory that buffer holds 256 KiB, or less with more
        than 8 ranks on a host. A receiver that is waiting for another message buffers up to 16 MiB
        from each sender. Over TCP, the first message between two ranks also waits for their
        connection. If ranks send in a cycle, use `send_async`.

        Messages are independent of collectives and of `join`. A GPU tensor is copied through the
        host. In torch, no gradient flows through a message.

        A blocked `send` or `recv` appears in stall reports. On a thread other than the main one and
        the one that called `init`, it never counts as a deadlock. There it counts as a stall only
        while the rank does nothing else.

        Args:
            dst: The receiver, as `rank()` numbers it. It may be the caller.
            tag: An integer from 0 to `2**63 - 1`. Only a `recv` with that tag takes the message.
            process_set: A set that includes both ranks. The receiver must pass the same one.

        Raises:
            MismatchError: The call waited for its `recv`, which has another dtype or shape.
            PeerLostError: The receiver has left the job.
        """
        self.message(SEND, tensor, dst, tag, process_set, blocks=True)

    def send_async(
        self, tensor: Any, dst: int, tag: int = 0, process_set: ProcessSet = global_process_set
    ) -> int:
        """Starts a `send`, and returns a handle. Its result is None. See `allreduce_async`."""
        return self.message(SEND, tensor, dst, tag, process_set, blocks=False)

    def recv(
        self,
        tensor: T,
        src: int | None = None,
        tag: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Fills `tensor` with a message from `send`, and returns the sender's rank.

        A message goes to the oldest receive that accepts its sender and tag. Messages with the same
        sender, process set and tag arrive in order. One that is not received holds up no other.

        What a rank sent before it left the job can still be received. The exception is a message
        that was still in the network when its sender failed, or when its sender's `shutdown` gave
        up on a receiver that did not answer for 10 s.

        Args:
            tensor: A writable tensor with the message's dtype and shape.
            src: The sender, as `rank()` numbers it, or None for any member of `process_set`.
            tag: The tag that the sender gave.

        Raises:
            MismatchError: The message has another dtype or shape. It is dropped.
            PeerLostError: `src` has left the job. Without `src`, all other members have left, or
                one was killed or could not go on, for example for lack of file descriptors.
        """
        return self.message(RECV, tensor, src, tag, process_set, blocks=True)

    def recv_async(
        self,
        tensor: T,
        src: int | None = None,
        tag: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts a `recv`, and returns a handle. Its result is the sender's rank."""
        return self.message(RECV, tensor, src, tag, process_set, blocks=False)

    def barrier(self, process_set: ProcessSet = global_process_set) -> None:
        """Waits until every member of `process_set` has called it."""
        self.call(BARRIER, (), None, None, process_set)

    def join(self, device: int = -1) -> int:
        """Lets the other ranks go on without this one, and waits until all have called `join`.

        Call it when a rank has run out of work. Meanwhile the others can go on using the global
        process set, and this rank counts as follows:

        - In an allreduce it adds the op's identity. `Average` still divides by the full size.
        - In an allgather it adds no rows, and in `allgather_object` it adds None.
        - It does not hold up a barrier, or a broadcast from another rank.
        - Any other collective, and a broadcast from this rank, is a `MismatchError`.

        Args:
            device: Has no effect. It is accepted for Horovod's sake.

        Returns:
            The rank that joined last.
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
