"""The callbacks that commit an elastic state, and keep in it how far `fit` has come."""

from __future__ import annotations

from typing import Any

import numpy as np

from hvdlib.keras.callbacks._base import Callback, Logs


class CommitStateCallback(Callback):
    """Commits an elastic state at an interval of batches, and at the end of each epoch.

    The commit includes the batch and epoch counts, wherever in the list their callbacks stand.

    Args:
        state: The `KerasState` to commit.
        batches_per_commit: The interval, a positive integer.
    """

    __module__ = "hvdlib.keras.elastic"

    def __init__(self, state: Any, batches_per_commit: int = 1) -> None:
        super().__init__()
        if not isinstance(batches_per_commit, int | np.integer) or batches_per_commit < 1:
            raise ValueError(
                f"batches_per_commit must be a positive integer, not {batches_per_commit!r}"
            )
        self.state = state
        self.batches_per_commit = batches_per_commit
        self._batches = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        self._batches = 0  # As on a worker that has just joined.

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._batches += 1
        counter = _counters(self.state).get(UpdateBatchStateCallback)
        if counter is not None and _count_batch(counter, batch):
            return  # An epoch cannot be resumed with no batch left. Its end commits.
        if self._batches >= self.batches_per_commit:
            self._commit()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        for counter in _counters(self.state).values():
            counter.on_epoch_end(epoch, logs)
        self._commit()

    def _commit(self) -> None:
        self._batches = 0
        self.state.commit()


class _Counter(Callback):
    """Its hooks may run twice for one event."""

    def __init__(self, state: Any, attribute: str) -> None:
        super().__init__()
        if not hasattr(state, attribute):
            raise ValueError(f"{type(self).__name__} needs a state made with {attribute}=0")
        self.state = state


class UpdateBatchStateCallback(_Counter):
    """Counts the epoch's finished batches in `state.batch`, and shortens a resumed epoch by them.

    It skips no data: the dataset starts from its beginning. With `steps_per_epoch`, the dataset
    must repeat. Make the state with `batch=0`.
    """

    __module__ = "hvdlib.keras.elastic"

    def __init__(self, state: Any) -> None:
        super().__init__(state, "batch")
        self.done_before = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        _counters(self.state)[UpdateBatchStateCallback] = self

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.done_before = self.state.batch

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if _count_batch(self, batch) and self.done_before:
            self.model.stop_training = self.model.stop_training or _TrueOnce()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(_Counter):
    """Counts the finished epochs in `state.epoch`, whatever number `fit` starts from.

    Make the state with `epoch=0`, and call `fit(epochs=total - state.epoch)`.
    """

    __module__ = "hvdlib.keras.elastic"

    def __init__(self, state: Any) -> None:
        super().__init__(state, "epoch")
        self.done_before = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        _counters(self.state)[UpdateEpochStateCallback] = self

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.done_before = self.state.epoch

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.epoch = self.done_before + 1


def _count_batch(counter: UpdateBatchStateCallback, batch: int) -> bool:
    """Returns whether this was the epoch's last."""
    counter.state.batch = counter.done_before + batch + 1
    steps = counter.params.get("steps")
    return bool(steps and counter.state.batch >= steps)


class _TrueOnce:
    """Keras cannot be asked to end only an epoch. It reads `stop_training` after each batch, to
    leave the epoch, and again after the epoch, to leave `fit`."""

    def __init__(self) -> None:
        self._value = True

    def __bool__(self) -> bool:
        value, self._value = self._value, False
        return value


def _counters(state: Any) -> dict[type, Any]:
    counters: dict[type, Any] = vars(state).setdefault("_counters", {})
    return counters
