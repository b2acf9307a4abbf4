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

from hvdlib.torch import _internals, _streams
from hvdlib.torch._checksums import dense_strides
from hvdlib.torch._optimizer.changes import Seal, gradient_checksums, is_zero
from hvdlib.torch._tensors import describe, refuse_unsupported, untraced

if TYPE_CHECKING:
    from hvdlib.torch._optimizer.reducer import Reducer


class State(IntEnum):
    EMPTY = auto()  # If `.grad` holds anything, the program put it there, and it is local.
    LOCAL = auto()  # A backward pass has added to it, perhaps on top of a reduced gradient.
    IN_FLIGHT = auto()  # Its bucket has it. What `.grad` holds meanwhile came too late.
    REDUCED = auto()  # All ranks got the same gradient, which the program may have changed since.
    STEPPED = auto()  # The same, after an optimizer has used it.


class Event(IntEnum):
    BACKWARD = auto()
    LAUNCH = auto()
    REDUCE = auto()
    STEP = auto()
    CLEAR = auto()


EMPTY, LOCAL, IN_FLIGHT, REDUCED, STEPPED = State
BACKWARD, LAUNCH, REDUCE, STEP, CLEAR = Event

# fmt: off
TRANSITIONS = {
    EMPTY:     {BACKWARD: LOCAL,     LAUNCH: IN_FLIGHT, STEP: EMPTY,   CLEAR: EMPTY},
    LOCAL:     {BACKWARD: LOCAL,     LAUNCH: IN_FLIGHT, STEP: LOCAL,   CLEAR: EMPTY},
    IN_FLIGHT: {BACKWARD: IN_FLIGHT, REDUCE: REDUCED,   STEP: EMPTY,   CLEAR: EMPTY},
    REDUCED:   {BACKWARD: LOCAL,     LAUNCH: IN_FLIGHT, STEP: STEPPED, CLEAR: EMPTY},
    STEPPED:   {BACKWARD: LOCAL,     LAUNCH: IN_FLIGHT, STEP: STEPPED, CLEAR: EMPTY},
}
# fmt: on

# The kinds of gradient. A sparse one is SPARSE plus its number of sparse dimensions.
ABSENT, DENSE, SPARSE = range(3)


@dataclass(slots=True)
class Result:
    """What is known of the reduced gradient that `.grad` holds."""

    seal: Seal
    contributed: bool  # This rank has added to some rank's pass in it, since synchronize().
    filled: weakref.ref[Any] | None  # Its memory, if no rank's backward pass is in it.
    stepped: bool = False
    # Once a pass adds to it, a copy and the seal's verdict from just before.
    copy: Tensor | None = None
    was_broken: bool | None = None
    is_buried: bool = False  # `.grad` was changed after that, and no longer contains the copy.


class Gradient:
    """Optimizers that share the parameter share this. The newest of them reduces it."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.name = ""
        self.state = EMPTY
        self.result: Result | None = None
        self.owners: list[weakref.ref[Reducer]] = []
        self.is_fresh = (
            False  # The running pass made the tensor, so the program relies on no alias.
        )
        self.was_discarded = False  # reduced, and cleared before any step, since the last round
        self.form: tuple[Any, ...] = ()
        self.description = ""
        self.dtype, self.device = parameter.dtype, parameter.device
        self.strides: tuple[int, ...] = ()
        self._local_seal: Seal | None = None  # from the end of a pass that reduced nothing
        self._stream: torch.cuda.Stream | None = None  # on which autograd last added to `.grad`
        self._cleared_result: Result | None = None

    @property
    def owner(self) -> Reducer | None:
        return self.owners[-1]() if self.owners else None

    @property
    def is_shared(self) -> bool:
        return len(self.owners) > 1

    def watch(self, before: Callable[[Gradient], None], after: Callable[[Gradient], None]) -> None:
        """The hooks go when this does."""
        reference = weakref.ref(self)

        def hook(action: Callable[[Gradient], None]) -> Callable[[Tensor], None]:
            def run(_: Tensor) -> None:
                if is_dynamo_compiling():  # A compiled function has called backward().
                    untraced(run)(_)
                elif (gradient := reference()) is not None:
                    action(gradient)

            return run

        for handle in _internals.watch(self.parameter, hook(before), hook(after)):
            weakref.finalize(self, handle.remove)

    def measure(self) -> str:
        """Follows casts and changes of memory format. Returns what must be equal on all ranks."""
        parameter = self.parameter
        dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
        form = (dtype, parameter.shape, parameter.stride(), parameter.device, self.name)
        if form != self.form:
            refuse_unsupported(parameter)
            self.form, self.dtype, self.device = form, dtype, parameter.device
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
        """Returns `.grad`, and notices if the program has cleared it unannounced."""
        gradient = self.parameter.grad
        if self.state is IN_FLIGHT:
            return gradient
        if gradient is None:
            if self.state is not EMPTY:
                self.clear()
        elif self._local_seal is not None:
            if self._local_seal.was_overwritten(gradient) and is_zero(gradient):
                self.clear()
        elif self.state is EMPTY and self._cleared_result is not None:
            self._recognise(gradient, self._cleared_result)
        return gradient

    def _recognise(self, gradient: Tensor, result: Result) -> None:
        """A program may assign the same tensor in every step, which by now holds the result."""
        self._cleared_result = None
        if not self.is_replaced(result) and not self.has_changed(result.seal, gradient):
            self.result, self.state = result, STEPPED if result.stepped else REDUCED

    def is_replaced(self, result: Result) -> bool:
        gradient = self.parameter.grad
        return gradient is None or result.filled is None or result.filled() is not _memory(gradient)

    def has_changed(self, seal: Seal, gradient: Tensor) -> bool:
        broken = seal.is_broken(gradient)
        if broken is None:
            self.measure()
            return gradient_checksums([(gradient, self.strides)]) != [seal.checksum]
        return broken

    @property
    def was_edited_locally(self) -> bool:
        """Whether the program has changed it since the last pass, which reduced nothing."""
        seal, gradient = self._local_seal, self.parameter.grad
        return seal is not None and gradient is not None and self.has_changed(seal, gradient)

    @property
    def was_surely_edited_locally(self) -> bool:
        """The same, but a lost mark does not count, since reading through NumPy loses it too."""
        seal, gradient = self._local_seal, self.parameter.grad
        if seal is None or gradient is None:
            return False
        return seal.was_overwritten(gradient) or (
            seal.checksum is not None and self.was_edited_locally
        )

    def before_backward(self) -> None:
        """Autograd has computed a gradient, which it will add to `.grad` or return."""
        gradient = self.observe()
        if gradient is None:
            if self.state is not IN_FLIGHT:
                self.is_fresh = _internals.accumulates()
        elif (result := self.result) is not None and _internals.accumulates():
            if result.copy is not None:
                if self.was_edited_locally:
                    result.is_buried = True
                    if is_zero(gradient):
                        self.clear()
            elif _may_read(result.seal, gradient) and is_zero(gradient):
                self.clear()
            else:
                # Its weight in the next round depends on how many ranks will be there.
                result.was_broken = result.seal.is_broken(gradient)
                result.copy = gradient.detach().clone()

    def after_backward(self) -> None:
        self.state, self._local_seal = TRANSITIONS[self.state][BACKWARD], None
        if self.parameter.is_cuda:
            self._stream = _streams.current(self.parameter)

    def after_local_pass(self) -> None:
        self.is_fresh = False
        if (gradient := self.parameter.grad) is not None:
            seal = self._local_seal = Seal(gradient)
            # On a GPU that would make the host wait after every pass.
            if seal.needs_checksum and gradient.is_cpu and gradient.stride() == self.strides:
                [seal.checksum] = gradient_checksums([(gradient, self.strides)])

    def join_stream(self) -> None:
        """Call this before using `.grad` during backward, whose parts may run on other streams."""
        if self._stream is not None:
            if self.parameter.grad is not None:
                _streams.follow(self._stream, self.parameter.grad)
            self._stream = None

    def prepare(self) -> None:
        """Catches up with the program, before its bucket is launched."""
        self.measure()
        if self._stream is not None:
            self.join_stream()
        if self.state is not LOCAL or self._local_seal is not None or self.result is not None:
            self.observe()

    def contribution(self, weight: float) -> Tensor | None:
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
        self.parameter.grad = self.result = self._local_seal = self._cleared_result = None

    def settle(self, reduced: Tensor, contributed: bool, filled: bool) -> None:
        late, self.parameter.grad = self.parameter.grad, reduced
        self.state, self.is_fresh = TRANSITIONS[self.state][REDUCE], False
        memory = weakref.ref(_memory(reduced)) if filled else None
        self.result = Result(Seal(reduced), contributed, memory)
        if late is not None:
            self.result.copy, self.result.was_broken = reduced.detach().clone(), False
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
        self.result, self._local_seal, self.is_fresh = None, None, False


def _may_read(seal: Seal, gradient: Tensor) -> bool:
    """Whether to look now for zeros. On a GPU, that holds up the backward pass."""
    return not seal.is_intact(gradient) if gradient.is_cpu else seal.was_overwritten(gradient)


def _memory(gradient: Tensor) -> Any:
    return (gradient._values() if gradient.is_sparse else gradient).untyped_storage()


def checksums_of(pairs: list[tuple[Gradient, Tensor]]) -> list[int]:
    return gradient_checksums([(tensor, g.strides) for g, tensor in pairs]) if pairs else []
