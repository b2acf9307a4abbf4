"""The base of the callbacks."""

from __future__ import annotations

from typing import Any

from hvdlib._core.process_set import ProcessSet, binding_of, usable
from hvdlib.keras._version import keras

Logs = dict[str, Any] | None

_Base: Any = keras.callbacks.Callback


class Callback(_Base):  # type: ignore[misc]
    """Also serves a model of tf-keras where the base class is that of Keras 3."""

    def _implements_train_batch_hooks(self) -> bool:
        return self._overrides_hooks("batch") or self._overrides_hooks("train_batch")

    def _implements_test_batch_hooks(self) -> bool:
        return self._overrides_hooks("test_batch")

    def _implements_predict_batch_hooks(self) -> bool:
        return self._overrides_hooks("predict_batch")

    def _overrides_hooks(self, event: str) -> bool:
        hooks = f"on_{event}_begin", f"on_{event}_end"
        return any(getattr(type(self), hook) is not getattr(_Base, hook) for hook in hooks)


def is_member(process_set: ProcessSet) -> bool:
    """Raises if the set is not registered."""
    return (binding_of(process_set) or usable(process_set)).index is not None
