"""One parameter's gradient, as a state machine."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from hvdlib import _native
from hvdlib._native import ChangeDetector
from hvdlib.torch import _internals
from hvdlib.torch._checksums import GpuChecksums, dense_strides
from hvdlib.torch._internals import sparse_values, stream_on, write_count
from hvdlib.torch._optimizer.changes import detect_changes, gradient_checksums, is_zero, laid_out
from hvdlib.torch._tensors import describe, follow_stream, refuse_unsupported, untraced

if TYPE_CHECKING:
    from hvdlib.torch._optimizer.reducer import Reducer


class State(IntEnum):
    EMPTY = auto()  # If `.grad` holds anything, the program put it there, and it is local.
    LOCAL = auto()  # A backward pass has added to it, perhaps on top of a reduced gradient.
    PENDING = auto()  # Its bucket has it. What `.grad` holds meanwhile came too late.
    REDUCED = auto()  # All ranks got the same gradient, which the program may have changed since.
    STEPPED = auto()  # The same, after an optimizer has used it.


class Event(IntEnum):
    BACKWARD = auto()
    LAUNCH = auto()
    REDUCE = auto()
    STEP = auto()
    CLEAR = auto()


EMPTY, LOCAL, PENDING, REDUCED, STEPPED = State
BACKWARD, LAUNCH, REDUCE, STEP, CLEAR = Event

# fmt: off
TRANSITIONS = {
    EMPTY:     {BACKWARD: LOCAL,     LAUNCH: PENDING, STEP: EMPTY,   CLEAR: EMPTY},
    LOCAL:     {BACKWARD: LOCAL,     LAUNCH: PENDING, STEP: LOCAL,   CLEAR: EMPTY},
    PENDING: {BACKWARD: PENDING, REDUCE: REDUCED,   STEP: EMPTY,   CLEAR: EMPTY},
    REDUCED:   {BACKWARD: LOCAL,     LAUNCH: PENDING, STEP: STEPPED, CLEAR: EMPTY},
    STEPPED:   {BACKWARD: LOCAL,     LAUNCH: PENDING, STEP: STEPPED, CLEAR: EMPTY},
}
# fmt: on


class Kind(IntEnum):
    """What `.grad` is. A sparse one is reported as SPARSE plus its number of sparse dimensions."""

    ABSENT = 0
    DENSE = 1
    SPARSE = 2


ABSENT, DENSE, SPARSE = Kind


@dataclass(slots=True)
class Result:
    """What is known of the reduced gradient that `.grad` holds."""

    detector: ChangeDetector  # of writes to it
    contributed: bool  # A local gradient of this rank has gone into it, since synchronize().
    filled: weakref.ref[Any] | None  # Its memory, if no rank's backward pass is in it.
    stepped: bool = False
    # Once a pass adds to it, a copy and whether it had been changed until then.
    copy: Tensor | None = None
    was_changed: bool | None = None
    copy_is_outdated: bool = (
        False  # `.grad` was changed after that, and no longer contains the copy.
    )
    # On a GPU: its `write_count` when it was reduced, and where the detector's checksum lies.
    writes: tuple[int, int] = (0, 0)
    unread: tuple[GpuChecksums, int] | None = None

    def reset(self, gradient: Tensor, unread: tuple[GpuChecksums, int] | None = None) -> None:
        """Takes it as it is now for unchanged."""
        self.detector.reset(gradient, None)
        self.unread = unread

    def read_checksum(self) -> None:
        """Call this before asking the detector about writes that torch does not count."""
        if self.unread is not None:
            (sums, index), self.unread = self.unread, None
            self.detector.checksum = sums.values[index]


class Gradient:
    """Optimizers that share the parameter share this. The newest of them reduces it."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.name = ""
        self.state = EMPTY
        self.result: Result | None = None
        self.owners: list[weakref.ref[Reducer]] = []
        # The running pass made the tensor, so the program relies on no alias of it.
        self.is_fresh = False
        self.was_discarded = False  # reduced, and cleared before any step, since the last reduction
        self.layout: tuple[Any, ...] = ()
        self.description = ""
        self.dtype, self.device = parameter.dtype, parameter.device
        self.strides: tuple[int, ...] = ()
        self._local_detector: ChangeDetector | None = (
            None  # from the end of a pass that reduced nothing
        )
        self._stream: torch.cuda.Stream | None = None  # on which autograd last added to `.grad`
        self._cleared_result: Result | None = None
        self.hooks: object = None  # their native part

    @property
    def owner(self) -> Reducer | None:
        return self.owners[-1]() if self.owners else None

    @property
    def is_shared(self) -> bool:
        return len(self.owners) > 1

    @property
    def is_blank(self) -> bool:
        """Whether nothing is left of earlier steps."""
        return self.state is EMPTY and not self.was_discarded and self._cleared_result is None

    def reclaim(self) -> None:
        """Brings its state back from native code, if it is there. See `steady`."""

    def watch(self, before: Callable[[Gradient], None], after: Callable[[Gradient], None]) -> None:
        """The hooks go when this does."""
        reference = weakref.ref(self)

        def run_before(_: Tensor) -> None:
            if is_dynamo_compiling():  # A compiled function has called backward().
                untraced(run_before)(_)
            elif (gradient := reference()) is not None:
                before(gradient)

        def run_after(_: Tensor) -> None:
            if is_dynamo_compiling():
                untraced(run_after)(_)
            elif (gradient := reference()) is not None:
                after(gradient)

        self.hooks, *hooks = _native.gradient_hooks(run_before, run_after)
        for handle in _internals.watch(self.parameter, *hooks):
            weakref.finalize(self, handle.remove)

    def measure(self) -> str:
        """Follows casts and changes of memory format. Returns what must be equal on all ranks."""
        parameter = self.parameter
        dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
        layout = (dtype, parameter.shape, parameter.stride(), parameter.device, self.name)
        if layout != self.layout:
            refuse_unsupported(parameter)
            self.layout, self.dtype, self.device = layout, dtype, parameter.device
            self.strides = dense_strides(parameter)
            order = [dim for dim, size in enumerate(parameter.shape) if size > 1]
            order.sort(key=lambda dim: -self.strides[dim])
            self.description = f"{self.name}, {describe(parameter, dtype)}"
            if order != sorted(order):
                self.description += f" stored in dimension order {order}"
        return self.description

    @property
    def kind(self) -> int:
        gradient = self.parameter.grad
        if gradient is None:
            return ABSENT
        return SPARSE + gradient.sparse_dim() if gradient.is_sparse else DENSE

    def observe(self) -> Tensor | None:
        """Returns `.grad`, and notices if the program has set it to None or to zeros."""
        gradient = self.parameter.grad
        if self.state is PENDING:
            return gradient
        if gradient is None:
            if self.state is not EMPTY:
                self.clear()
        elif self._local_detector is not None:
            if self._local_detector.was_overwritten(gradient) and is_zero(gradient):
                self.clear()
        elif self.state is EMPTY and self._cleared_result is not None:
            self._recognise(gradient, self._cleared_result)
        return gradient

    def _recognise(self, gradient: Tensor, result: Result) -> None:
        """A program may assign the same tensor in every step, which by now holds the result."""
        self._cleared_result = None
        if not self.is_replaced(result) and not self.differs_from(result.detector, gradient):
            self.result, self.state = result, STEPPED if result.stepped else REDUCED

    def is_replaced(self, result: Result) -> bool:
        gradient = self.parameter.grad
        return gradient is None or result.filled is None or result.filled() is not _memory(gradient)

    def differs_from(self, detector: ChangeDetector, gradient: Tensor) -> bool:
        changed = detector.has_changed(gradient)
        if changed is None:
            self.measure()
            return gradient_checksums([(gradient, self.strides)]) != [detector.checksum]
        return changed

    @property
    def was_edited_locally(self) -> bool:
        """Whether the program has changed it since the last pass, which reduced nothing."""
        detector, gradient = self._local_detector, self.parameter.grad
        return (
            detector is not None and gradient is not None and self.differs_from(detector, gradient)
        )

    @property
    def was_surely_edited_locally(self) -> bool:
        """The same, but a lost mark does not count, since reading through NumPy loses it too."""
        detector, gradient = self._local_detector, self.parameter.grad
        if detector is None or gradient is None:
            return False
        return detector.was_overwritten(gradient) or (
            detector.checksum is not None and self.was_edited_locally
        )

    def before_backward(self) -> None:
        """Autograd has computed a gradient, which it will add to `.grad` or return."""
        gradient = self.observe()
        if gradient is None:
            if self.state is not PENDING:
                self.is_fresh = bool(_internals.accumulates())
        elif (result := self.result) is not None and _internals.accumulates() is not False:
            if result.copy is not None:
                if self.was_edited_locally:
                    result.copy_is_outdated = True
                    if is_zero(gradient):
                        self.clear()
            elif _may_read(result.detector, gradient) and is_zero(gradient):
                self.clear()
            else:
                # Its weight in the next reduction depends on how many ranks will be there.
                result.read_checksum()
                result.was_changed = result.detector.has_changed(gradient)
                result.copy = gradient.detach().clone()

    def after_backward(self) -> None:
        self.state, self._local_detector = TRANSITIONS[self.state][BACKWARD], None
        if self.parameter.is_cuda:
            self._stream = stream_on(self.parameter.get_device())

    def after_local_pass(self) -> None:
        self.is_fresh = False
        if (gradient := self.parameter.grad) is not None:
            detector = self._local_detector = detect_changes(gradient)
            # On a GPU that would make the host wait after every pass.
            if detector.needs_checksum and gradient.is_cpu and gradient.stride() == self.strides:
                [detector.checksum] = gradient_checksums([(gradient, self.strides)])

    def join_stream(self) -> None:
        """Call this before using `.grad` during backward, whose parts may run on other streams."""
        if self._stream is not None:
            gradient = self.parameter.grad
            if gradient is not None and gradient.is_cuda and self._is_on_other_stream(gradient):
                follow_stream(self._stream, gradient)
            self._stream = None

    def _is_on_other_stream(self, gradient: Tensor) -> bool:
        return self._stream is not stream_on(gradient.get_device())

    def prepare(self) -> None:
        """Catches up with the program, before its bucket is launched."""
        self.measure()
        if self._stream is not None:
            self.join_stream()
        if self.state is not LOCAL or self._local_detector is not None or self.result is not None:
            self.observe()

    def weighted(self, weight: float) -> Tensor | None:
        """`.grad`, in which the reduced gradient counts `weight` times."""
        gradient, result = self.parameter.grad, self.result
        if gradient is None or result is None or weight == 1:
            return gradient
        if result.copy is not None:
            return gradient + result.copy.to(gradient) * (weight - 1)
        return gradient * weight if weight else None

    def launch(self) -> None:
        """Without `.grad`, autograd cannot write into what is being reduced."""
        self.state = TRANSITIONS[self.state][LAUNCH]
        self.parameter.grad = self.result = self._local_detector = self._cleared_result = None

    def set_reduced(self, reduced: Tensor, contributed: bool, filled: bool) -> None:
        late, self.parameter.grad = self.parameter.grad, reduced
        self.state, self.is_fresh = TRANSITIONS[self.state][REDUCE], False
        memory = weakref.ref(_memory(reduced)) if filled else None
        self.result = Result(detect_changes(reduced), contributed, memory)
        if reduced.is_cuda:
            self.result.writes = write_count(reduced)
        if late is not None:
            self.result.copy, self.result.was_changed = reduced.detach().clone(), False
            self.parameter.grad = reduced + late if reduced.requires_grad else reduced.add_(late)
            self.state = TRANSITIONS[self.state][BACKWARD]

    def step(self) -> None:
        self.state, self.was_discarded = TRANSITIONS[self.state][STEP], False
        if self.result is not None:
            self.result.stepped, self.result.contributed = True, False

    def clear(self) -> None:
        if (result := self.result) is not None:
            self.was_discarded = not result.stepped and result.filled is None
            self._cleared_result = (
                None if result.filled is None or result.copy is not None else result
            )
        self.state = TRANSITIONS[self.state][CLEAR]
        self.result, self._local_detector, self.is_fresh = None, None, False


def _may_read(detector: ChangeDetector, gradient: Tensor) -> bool:
    """Whether to look now for zeros. On a GPU, that holds up the backward pass."""
    return (
        not detector.is_unchanged(gradient)
        if gradient.is_cpu
        else detector.was_overwritten(gradient)
    )


def _memory(gradient: Tensor) -> Any:
    return (sparse_values(gradient) if gradient.is_sparse else gradient).untyped_storage()


def start_checksums(pairs: list[tuple[Gradient, Tensor]], others: list[Tensor]) -> GpuChecksums:
    """Takes reduced gradients on a GPU, as they are now, for unchanged. The host does not wait."""
    sums = GpuChecksums([*(laid_out(tensor, g.strides) for g, tensor in pairs), *others])
    for index, (gradient, tensor) in enumerate(pairs):
        assert gradient.result is not None
        gradient.result.reset(tensor, (sums, index))
    return sums


def checksums_of(pairs: list[tuple[Gradient, Tensor]]) -> list[int]:
    return gradient_checksums([(tensor, g.strides) for g, tensor in pairs]) if pairs else []
