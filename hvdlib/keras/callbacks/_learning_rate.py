"""The callbacks that set the learning rate."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

from hvdlib._core.queries import rank, size
from hvdlib.keras import _patches
from hvdlib.keras._backends.selection import backend_of
from hvdlib.keras._optimizer_state import is_legacy, unwrapped, velocities
from hvdlib.keras._variables import is_variable
from hvdlib.keras._version import is_tf_keras, keras_of
from hvdlib.keras.callbacks._base import Callback, Logs


class LearningRateScheduleCallback(Callback):
    """Sets the learning rate to `initial_lr * multiplier(epoch)` during a range of epochs.

    The optimizer's rate must be a number, not a schedule. After each epoch the callback puts the
    rate in `logs["lr"]`.

    Args:
        initial_lr: The rate that `multiplier` scales.
        multiplier: A function of the epoch. A number `m` stands for `m ** (epoch - start_epoch)`.
        start_epoch: The first epoch of the range.
        end_epoch: The first epoch after the range. By default the range has no end.
        staircase: If true, the rate is set once in each epoch. Otherwise it is set for each
            batch, from a fractional epoch.
        momentum_correction: Rescales the velocity of SGD and RMSprop whenever the rate changes.
        steps_per_epoch: Needed without `staircase`, if Keras does not know an epoch's length.
    """

    __module__ = "hvdlib.keras.callbacks"

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: float = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr must be a number, not None")
        if not callable(multiplier) and not isinstance(multiplier, numbers.Real):
            raise ValueError(f"multiplier must be a number or a function, not {multiplier!r}")
        if steps_per_epoch is not None and steps_per_epoch < 1:
            raise ValueError(f"steps_per_epoch must be positive, not {steps_per_epoch!r}")
        self.initial_lr = float(initial_lr)
        self.multiplier = multiplier
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.current_epoch = 0
        self._steps: Any = None
        self._scale_velocities: Callable[[float], None] | None = None

    def on_train_begin(self, logs: Logs = None) -> None:
        self._rate_variable()
        self._scale_velocities = None
        self._steps = self.steps_per_epoch or self.params.get("steps")
        if not self._steps and self.params.get("samples") and self.params.get("batch_size"):
            self._steps = math.ceil(self.params["samples"] / self.params["batch_size"])
        if not self._steps and not self.staircase:
            raise ValueError(
                f"the length of an epoch is unknown; give {type(self).__name__} steps_per_epoch"
            )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.current_epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(epoch + batch / self._steps)
        elif batch == 0:
            self._set_rate(epoch)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _rate_variable(self) -> Any:
        optimizer = unwrapped(self.model.optimizer)
        # In tf-keras, the rate that a schedule last gave is a variable too.
        is_masked = is_tf_keras(optimizer) and not is_legacy(optimizer)
        rate = _patches.given_learning_rate(optimizer) if is_masked else optimizer.learning_rate
        if not is_variable(rate):
            raise ValueError(
                f"{type(self).__name__} sets the learning rate, so the optimizer's must be a "
                "number rather than a schedule or a function"
            )
        return rate

    def _rate(self) -> float:
        return float(backend_of(keras_of(self.model)).get_number(self._rate_variable()))

    def _set_rate(self, epoch: float) -> None:
        multiplier = self.multiplier
        factor = (
            multiplier(epoch) if callable(multiplier) else multiplier ** (epoch - self.start_epoch)
        )
        backend, old = backend_of(keras_of(self.model)), self._rate()
        backend.set_number(self._rate_variable(), self.initial_lr * float(factor))
        if not self.momentum_correction or old in (0, new := self._rate()):
            return
        if self._scale_velocities is None:
            slots = velocities(unwrapped(self.model.optimizer), self.model)
            if not slots:
                return
            self._scale_velocities = backend.scaler(slots)
        self._scale_velocities(new / old)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate batch by batch, from `initial_lr / size()` to `initial_lr`.

    Args:
        initial_lr: The rate at the end of the warm-up.
        warmup_epochs: How long the warm-up takes.
        momentum_correction: As in `LearningRateScheduleCallback`.
        steps_per_epoch: Needed if Keras does not know an epoch's length.
        verbose: If not 0, rank 0 prints a line when the warm-up ends.
    """

    __module__ = "hvdlib.keras.callbacks"

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        if not isinstance(warmup_epochs, float | numbers.Real) or warmup_epochs < 0:
            raise ValueError(f"warmup_epochs must be a number, and not negative: {warmup_epochs!r}")
        super().__init__(
            initial_lr, self._ramp, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.warmup_epochs = warmup_epochs
        self.verbose = verbose

    def _ramp(self, epoch: float) -> float:
        # Counted to the end of the batch, so that the last one has the full rate.
        progress = min((epoch + 1 / self._steps) / self.warmup_epochs, 1)
        return float(1 + progress * (size() - 1)) / size()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == math.ceil(self.warmup_epochs) and rank() == 0:
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self._rate():g}.")
