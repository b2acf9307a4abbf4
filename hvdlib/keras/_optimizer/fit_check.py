"""The replica check's part in `fit`: counting batches, and comparing everything at the end.

It hooks the list of callbacks, and is no callback itself, since a program need not pass any and
Keras waits for the logs of each batch once a callback has a hook for batches.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hvdlib._core.objects import exchange
from hvdlib._core.process_set import ProcessSet
from hvdlib.keras import _patches
from hvdlib.keras._backends.selection import backend_of
from hvdlib.keras._optimizer.replica_check import Monitor, OptimizerMonitor, optimizer_monitors
from hvdlib.keras._optimizer.step import distribution_of, distributions
from hvdlib.keras._optimizer_state import optimizers_of, with_inner
from hvdlib.keras._variables import identity
from hvdlib.keras._version import keras_of

_CAUSES = (
    "the weights were not broadcast after join()",
    "the optimizer is not distributed, as one from keras.models.load_model is not (use "
    "hvd.load_model or hvd.DistributedOptimizer); the weights were changed or loaded on only some "
    "ranks; a weight that belongs to one rank was not given to register_local_var",
)


def watch_fits(library: Any) -> None:
    _patches.patch_train_begin(library, _begin_fit)


def _begin_fit(plain: Callable[..., None], callbacks: Any, *args: Any, **kwargs: Any) -> None:
    if getattr(callbacks, "model", None) is not None:
        Fit(callbacks).attach()
    plain(callbacks, *args, **kwargs)


class Fit:
    """Callbacks that have the method `checked_by` are told of it."""

    def __init__(self, callbacks: Any) -> None:
        self._callbacks, self._model = callbacks, callbacks.model
        self._steps_before = {monitor: monitor.total_steps for monitor in optimizer_monitors()}
        self._distributions = distributions(optimizers_of(self._model))
        self._in_session = backend_of(keras_of(self._model)).in_v1_graph()
        self._own: list[Monitor] = []
        self._in_step: list[ProcessSet] = []
        self._batch = -1

    def attach(self) -> None:
        callbacks = self._callbacks
        _patches.patch_callback_list(callbacks)  # It may have served an earlier fit.
        for callback in callbacks.callbacks:
            if hasattr(callback, "checked_by"):
                callback.checked_by(self)
        monitors = [*(each.monitor for each in self._distributions), *self._own]
        if not monitors:
            return
        if self._in_session and any(not each.has_stepped for each in self._distributions):
            raise ValueError(
                "this model's graph was built before its optimizer was wrapped, and would not "
                "reduce gradients; compile the model again"
            )
        # Only the broadcast callback shows that the ranks' calls of fit begin together.
        sets = dict.fromkeys(monitor.process_set for monitor in self._own if monitor.enabled)
        self._in_step = list(filter(self._takes_equal_steps, sets))
        if self._in_session:
            _patches.patch_callback_list(callbacks, self._end, any_batch=self._session_batch)
        else:
            _patches.patch_callback_list(
                callbacks, self._end, self._batch_end if self._own else None
            )

    def watch(self, process_set: ProcessSet) -> Callable[[], None]:
        """Checks the weights that no distributed optimizer does. The result is to be called after
        the broadcast."""
        own = Monitor(process_set, self._other_weights, self._plain_optimizers, _CAUSES)
        self._own.append(own)
        monitors = [d.monitor for d in self._distributions if d.monitor.process_set is process_set]

        def start() -> None:
            for monitor in (*monitors, own):
                monitor.start()

        return start

    def _takes_equal_steps(self, process_set: ProcessSet) -> bool:
        """A rank that ends early, to call join(), cannot wait for the others at the end of fit."""
        parameters = getattr(self._callbacks, "params", None) or {}
        length = [parameters.get(name) for name in ("steps", "samples", "epochs")]
        return len(exchange(repr(length), "length of fit", process_set)) == 1 and any(length[:2])

    def _has_ended_early(self) -> bool:
        """As when its data has run out, so that it too may be about to call join()."""
        steps = (getattr(self._callbacks, "params", None) or {}).get("steps")
        at_once = int(getattr(self._model, "steps_per_execution", None) or 1)
        is_short = not self._in_session and steps is not None and self._batch + at_once < steps
        return is_short or bool(getattr(self._model, "stop_training", False))

    def _stepped(self) -> list[OptimizerMonitor]:
        before = self._steps_before
        return [each for each in optimizer_monitors() if each.total_steps != before.get(each, 0)]

    def _other_weights(self) -> dict[int, Any]:
        covered = {key for monitor in self._stepped() for event in monitor.events for key in event}
        weights = self._model.trainable_weights
        return {identity(weight): weight for weight in weights if identity(weight) not in covered}

    def _plain_optimizers(self) -> list[Any]:
        found = optimizers_of(self._model)
        return [each for each in found if not any(map(distribution_of, with_inner(each)))]

    def _batch_end(self, hook: Callable[..., None], batch: int, logs: Any = None) -> None:
        # The callbacks come first, since one may be what keeps the weights equal.
        hook(batch, logs)
        self._count(batch)

    def _count(self, batch: int) -> None:
        steps, self._batch = batch - (self._batch if batch > self._batch else -1), batch
        for monitor in self._own:
            monitor.count(steps)

    def _session_batch(self, hook: Callable[..., None], mode: str, stage: str, *rest: Any) -> None:
        hook(mode, stage, *rest)
        if (mode, stage) == ("train", "end"):
            for distribution in self._distributions:
                distribution.monitor.count_session_step()
            for monitor in self._own:
                monitor.count(1)

    def _end(self, hook: Callable[..., None], logs: Any = None) -> None:
        # Before the callbacks, which may restore the best weights on some ranks only.
        for monitor in (*self._stepped(), *self._own):
            if monitor.process_set in self._in_step and not self._has_ended_early():
                monitor.compare_everything()
        hook(logs)
