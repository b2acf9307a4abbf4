"""The callbacks that read the logs at the end of an epoch."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from hvdlib._core.arrays import Array
from hvdlib._core.objects import allgather_object
from hvdlib._core.process_set import ProcessSet, global_process_set
from hvdlib._core.reduce_options import check_process_set
from hvdlib.keras._signatures import or_positionally
from hvdlib.keras._version import keras
from hvdlib.keras.callbacks._base import Callback, Logs, is_member

Count = float | Callable[[], float] | None

_ModelCheckpoint: Any = keras.callbacks.ModelCheckpoint


class MetricAverageCallback(Callback):
    """Replaces each number in `logs` by its mean over the ranks, at the end of each epoch.

    List it before the callbacks that read the logs. Entries that are not numbers stay as they are.

    Args:
        device: Has no effect.
        sample_count: The weight of this rank's training metrics. It is a number, or a function
            that is called after each epoch. By default all ranks count equally.
        val_sample_count: The same for the metrics whose names start with `val_`.
        process_set: The ranks that take part. On the others the callback does nothing.
    """

    __module__ = "hvdlib.keras.callbacks"

    def __init__(
        self,
        device: str = "",
        *,
        sample_count: Count = None,
        val_sample_count: Count = None,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        super().__init__()
        check_process_set(process_set)
        for count in (sample_count, val_sample_count):
            if not callable(count):
                _weight(count)
        self.sample_count = sample_count
        self.val_sample_count = val_sample_count
        self.process_set = process_set

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if not is_member(self.process_set):
            return
        logs = {} if logs is None else logs
        weights = _weight(self.sample_count), _weight(self.val_sample_count)
        own = {
            key: (array, weights[key.startswith("val_")])
            for key, value in logs.items()
            if (array := _numeric(value)) is not None
        }
        # Gathered by key, because a callback that runs on one rank only may have added some.
        everyone = allgather_object(own, "MetricAverageCallback", self.process_set)
        for key in own:
            mean = _mean(key, [given[key] for given in everyone if given and key in given])
            logs[key] = mean if mean.ndim else float(mean)


def _weight(count: Count) -> float:
    value: Any = count() if callable(count) else count
    if count is None:
        return 1.0
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"a sample count must be a number, and not negative: {value!r}")
    return float(value)


def _numeric(value: Any) -> Array | None:
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    return array.astype(np.float64) if array.dtype.kind in "biuf" else None


def _mean(key: str, entries: list[tuple[Array, float]]) -> Array:
    if len(shapes := {value.shape for value, _ in entries}) > 1:
        raise ValueError(f"the ranks give logs[{key!r}] different shapes: {sorted(shapes)}")
    # A rank without samples may well report NaN.
    counted = [entry for entry in entries if entry[1]] or [(value, 1.0) for value, _ in entries]
    values, weights = zip(*counted, strict=True)
    return np.asarray(np.average(values, axis=0, weights=weights))


class BestModelCheckpoint(_ModelCheckpoint):  # type: ignore[misc]
    """A `ModelCheckpoint` that keeps only the best model.

    Set its `filepath` attribute before `fit`. It does not communicate, so pass it on one rank
    only. The arguments are those of `keras.callbacks.ModelCheckpoint`.
    """

    __module__ = "hvdlib.keras.callbacks"

    @or_positionally(3, ["mode", "save_freq"], lambda third, *_: isinstance(third, str))
    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        # Keras checks the suffix of the path at once.
        placeholder = "best.weights.h5" if save_weights_only else "best.keras"
        super().__init__(placeholder, monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath: Any = None

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.filepath is None:
            raise ValueError("set the filepath of BestModelCheckpoint before calling fit()")
        self.filepath = os.fspath(self.filepath)
        super().on_train_begin(logs)
