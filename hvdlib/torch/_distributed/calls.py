"""How a group's calls reach the engine: with the program's tensors where it can use them as they
lie, and otherwise with copies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed import DistBackendError, ReduceOp

from hvdlib import _native
from hvdlib._core import gpu_results
from hvdlib._core.dispatch import (
    BARRIER,
    BROADCAST,
    RECV,
    REDUCE,
    SEND,
    Average,
    Max,
    Min,
    Product,
    Sum,
)
from hvdlib._core.handles import once
from hvdlib._native import Kind
from hvdlib.torch._distributed import c10d
from hvdlib.torch._distributed.copies import Copies, CopyBack
from hvdlib.torch._distributed.errors import ArgumentError
from hvdlib.torch._distributed.gpu_work import GpuWork
from hvdlib.torch._distributed.jobs import SharedJob
from hvdlib.torch._distributed.work import Work
from hvdlib.torch._tensors import DTYPES, PLAIN_TENSORS, TorchTensors, native_form

_TENSORS = TorchTensors()
_IN_PLACE = (Kind.ALLREDUCE, RECV)
_REDUCING = (Kind.ALLREDUCE, REDUCE, Kind.REDUCESCATTER)
# Stand in for the dtypes that the engine lacks, such as float8, where it only moves them.
_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}

AND, OR, XOR = range(Product + 1, Product + 4)
_OPS_BY_NAME = {"SUM": Sum, "AVG": Average, "MIN": Min, "MAX": Max, "PRODUCT": Product}
_OPS_BY_NAME |= {"BAND": AND, "BOR": OR, "BXOR": XOR}
# The engine's ops by torch's numbers. The quickest way to a ReduceOp's number is its hash.
OPS = {int(getattr(ReduceOp, name)): op for name, op in _OPS_BY_NAME.items()}


def _refuse_tracing() -> None:
    if c10d.is_in_make_fx():
        raise ArgumentError(
            "make_fx cannot record this call on hvdlib; use "
            "torch.distributed._functional_collectives, torch.compile or torch.export"
        )


class Calls:
    def __init__(self, shared: SharedJob, key: int, ranks: list[int], timeout: float) -> None:
        self.shared = shared
        self.key = key
        self.ranks = ranks
        self.index = ranks.index(shared.job.rank)
        self._session = shared.job.session
        self._native_set = self._session.bind_set(key, key, ranks, self.index)
        self.native = _native.Group(self._native_set, PLAIN_TENSORS, OPS, timeout)
        self._call = self.native.call
        self._gathering: list[Work] = []  # the calls of `gather_any_rows` that may be in flight

    def run(
        self,
        kind: Kind,
        inputs: list[Tensor],
        outputs: list[Tensor],
        options: Any,
        op: int = 0,
        peer: int = 0,
        counts: list[int] | None = None,
        copies: Copies | None = None,
        results: list[Tensor] | None = None,
    ) -> Any:
        """As `describe_group_call` takes them. Returns a Work, or None if `options` ask to block.

        `copies` are made at the end. The work's `results` are by default the outputs or inputs.
        """
        if c10d.count_dispatch_modes() and kind is not BARRIER:
            _refuse_tracing()
        timeout, blocks = self.timeout_of(options), not options.asyncOp
        arguments = op, peer, 0, counts, timeout, blocks
        copy_back = None
        try:
            native = (
                NotImplemented
                if copies
                else self._call(kind, inputs, outputs, *arguments, None, None)
            )
            if native is NotImplemented:
                native, copy_back = self._call_with_copies(
                    kind, inputs, outputs, arguments, copies or []
                )
        except ValueError as error:
            raise ArgumentError(f"{kind.name.lower()}: {error}") from None
        if blocks:
            return None
        results = outputs or inputs if results is None else results
        given = inputs or outputs
        if native is not None and given and given[0].is_cuda:
            completer, device = self.shared.completer, given[0].device
            return GpuWork(native, results, completer, timeout, device, copy_back)
        return Work(native, results, self.shared.completer, timeout)

    def message(self, kind: Kind, tensors: list[Tensor], peer: int, tag: int) -> Work:
        if c10d.count_dispatch_modes():
            _refuse_tracing()
        timeout = self.native.timeout
        arguments = 0, peer, tag, None, timeout, False
        try:
            native = self._call(kind, tensors, [], *arguments, None, None)
            if native is NotImplemented:
                native, _ = self._call_with_copies(kind, tensors, [], arguments, [])
        except ValueError as error:
            raise ArgumentError(f"{kind.name.lower()}: {error}") from None
        return Work(native, tensors, self.shared.completer, timeout, self.ranks)

    def gather_any_rows(
        self,
        tensors: list[Tensor],
        options: Any,
        finish: Callable[..., None],
        results: list[Tensor],
    ) -> Work | None:
        """An allgather whose results the engine allocates. `finish` gets them."""

        def adopt(gathered: list[tuple[object, list[int]]]) -> None:
            finish(*(_TENSORS.adopt(native) for native, _ in gathered))

        inputs = [_TENSORS.prepare(tensor, False, False, self._session)[1] for tensor in tensors]
        if tensors[0].is_cuda:
            gpu_results.serve(self._session)
        handle = self._session.submit(
            self._native_set,
            Kind.ALLGATHER,
            None,
            inputs,
            [],
            None,
            None,
            False,
            once(adopt),
            (),
            True,
        )
        timeout = self.timeout_of(options)
        work = Work(_native.Group.adopt(handle, timeout), results, self.shared.completer, timeout)
        if options.asyncOp:
            self._gathering = [*(each for each in self._gathering if not each.is_completed()), work]
            return work
        work.wait()
        return None

    def await_gathers_into(self, tensors: list[Tensor]) -> None:
        """Sparse tensors have no memory by which the engine could order their calls."""
        for work in self._gathering:
            if any(map(work.has_result, tensors)):
                with suppress(DistBackendError):  # which is for that call's waiter
                    work.wait()

    def timeout_of(self, options: Any) -> float:
        own: float = options.timeout.total_seconds()
        return own if own > 0 else self.native.timeout

    def readable(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """For Python to read, once no earlier call is still to write them."""
        tensors = [c10d.awaited(tensor).detach() for tensor in tensors]
        for layout in filter(None, map(_TENSORS.layout, tensors)):
            self._session.check_memory(layout, False)
        return tensors

    def refuse(self, message: str) -> NoReturn:
        """Makes sure that this rank's next call is not taken for the one that it has skipped."""
        self._session.reject(self.key)
        raise ArgumentError(message)

    def _call_with_copies(
        self,
        kind: Kind,
        inputs: list[Tensor],
        outputs: list[Tensor],
        arguments: tuple[Any, ...],
        later: Copies,
    ) -> tuple[Any, CopyBack | None]:
        if any(isinstance(tensor, Tensor) and c10d.is_fake(tensor) for tensor in inputs + outputs):
            return None, None
        is_root = arguments[1] == self.index
        in_place = kind in _IN_PLACE or kind is (REDUCE if is_root else BROADCAST)
        copies: Copies = []
        try:
            dense_inputs = [self._dense(kind, tensor, in_place, copies) for tensor in inputs]
            dense_outputs = [self._dense(kind, tensor, True, copies) for tensor in outputs]
            if len(devices := {tensor.device for tensor in dense_inputs + dense_outputs}) > 1:
                raise ValueError(
                    f"the tensors are on different devices: {sorted(map(str, devices))}"
                )
        except Exception:
            if kind is not SEND and kind is not RECV:
                self._session.reject(self.key)
            raise
        started = self._start(kind, dense_inputs, dense_outputs, arguments, copies + later)
        if started[0] is not NotImplemented:
            return started
        # The outputs overlap something, or are a list on a GPU.
        sizes = [tensor.numel() for tensor in dense_outputs]
        if len(outputs) > len(inputs) and inputs:
            fresh = [dense_outputs[0].new_empty(sum(sizes))]
            results: Sequence[Tensor] = torch.split(fresh[0], sizes)
        else:
            results = fresh = [torch.empty_like(tensor) for tensor in dense_outputs]
        first = list(zip(dense_outputs, results, strict=True))
        return self._start(kind, dense_inputs, fresh, arguments, first + copies + later)

    def _dense(self, kind: Kind, tensor: Tensor, writes: bool, copies: Copies) -> Tensor:
        tensor = c10d.awaited(tensor)
        if isinstance(tensor, Tensor) and tensor.dtype not in DTYPES and kind not in _REDUCING:
            tensor = tensor.detach().view(_BY_SIZE.get(tensor.element_size(), tensor.dtype))
        dense, _, layout = _TENSORS.prepare(tensor, writes, False, self._session)
        if dense.is_cuda and (kind is SEND or kind is RECV):
            layout = _TENSORS.layout(tensor)
            self._session.check_memory(layout, writes)
            dense, _ = _TENSORS.on_host(dense)
        if writes and layout is not None:
            copies.append((tensor, dense))
        return dense

    def _start(
        self,
        kind: Kind,
        inputs: list[Tensor],
        outputs: list[Tensor],
        arguments: tuple[Any, ...],
        copies: Copies,
    ) -> tuple[Any, CopyBack | None]:
        copy_back = CopyBack(copies) if copies else None
        originals = list(filter(None, (_TENSORS.layout(tensor) for tensor, _ in copies)))
        natives = (
            [native_form(tensor) for tensor in inputs],
            [native_form(tensor) for tensor in outputs],
        )
        native = self._call(kind, *natives, *arguments, originals, copy_back)  # type: ignore[call-arg]
        if native is None and copy_back is not None:
            copy_back()
        return native, copy_back
