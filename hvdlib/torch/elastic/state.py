"""`TorchState`, and the handlers that save, restore and sync each kind of value."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch

from hvdlib._core.objects import broadcast_object
from hvdlib._core.queries import rank
from hvdlib.elastic import ObjectState
from hvdlib.torch._broadcast.optimizer_state import (
    broadcast_optimizer_state,
    live_entries,
    load_in_place,
)
from hvdlib.torch._broadcast.parameters import broadcast_module
from hvdlib.torch._internals import is_extra_state
from hvdlib.torch._optimizer.controller import controller_of
from hvdlib.torch.elastic.sampler import ElasticSampler, mark_resume_point

__all__ = [
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]


class StateHandler:
    """Saves, restores and syncs one value of a `TorchState`, in place.

    This class handles any value with `state_dict` and `load_state_dict`. For another kind of
    value, derive from it and pass the subclass to `set_handler_registry`.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        """Keeps a copy of the value's state in this rank's memory."""
        self._saved = copy.deepcopy(self.value.state_dict())

    def restore(self) -> None:
        """Loads the saved copy into the value."""
        # An optimizer would keep the very tensors that it loads, and go on to change them.
        load_in_place(self.value, copy.deepcopy(self._saved))

    def sync(self) -> None:
        """Loads the state of rank 0 into the value on every rank."""
        received = broadcast_object(self.value.state_dict() if rank() == 0 else None)
        if rank() != 0:
            load_in_place(self.value, received)

    def set_value(self, value: Any) -> None:
        """Replaces the value, and saves the new one at once."""
        self.value = value
        self.save()


class ModelStateHandler(StateHandler):
    """The handler of a `torch.nn.Module`. Restoring it also drops its gradients."""

    def restore(self) -> None:
        # A module may keep the extra state that it loads, and go on to change it.
        saved = copy.copy(self._saved)
        saved.update({k: copy.deepcopy(v) for k, v in saved.items() if is_extra_state(k)})
        self.value.load_state_dict(saved)
        self.value.zero_grad()

    def sync(self) -> None:
        broadcast_module(self.value, 0)


class OptimizerStateHandler(StateHandler):
    """The handler of an optimizer. Restoring or syncing drops an unfinished step's gradients."""

    _live: list[dict[Any, Any]] | None = None  # Older pickles lack it.

    def save(self) -> None:
        saved = self.value.state_dict()
        self._saved, self._live = copy.deepcopy((saved, live_entries(self.value, saved)))

    def restore(self) -> None:
        load_in_place(self.value, *copy.deepcopy((self._saved, self._live)))
        self._abandon_step()

    def sync(self) -> None:
        broadcast_optimizer_state(self.value, 0)
        self._abandon_step()

    def _abandon_step(self) -> None:
        self.value.zero_grad()
        if (controller := controller_of(self.value)) is not None:
            controller.abandon_step()


class SamplerStateHandler(StateHandler):
    """The handler of an `ElasticSampler`. Syncing divides the rest of the epoch anew."""

    def sync(self) -> None:
        super().sync()
        sampler = self.value
        if isinstance(sampler, ElasticSampler):  # A program may register its own kind.
            mark_resume_point(sampler)
        sampler.reset()


Registry = list[tuple[type, type[StateHandler]]]

_registry: Registry = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> Registry:
    """Returns the list of `(type, handler class)` pairs. A value gets the first that fits it."""
    return _registry


def set_handler_registry(registry: Iterable[tuple[type, type[StateHandler]]]) -> None:
    """Replaces the list of `(type, handler class)` pairs, for values that are added later."""
    _registry[:] = list(registry)


def _handler_for(value: Any) -> StateHandler | None:
    handler = next((handler for kind, handler in _registry if isinstance(value, kind)), None)
    # A copy of a scheduler would steer a copy of the optimizer.
    if handler is None and hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        handler = StateHandler
    return None if handler is None else handler(value)


class TorchState(ObjectState):
    """An elastic state that holds a model, an optimizer and any further values.

    Modules, optimizers, samplers, schedulers, a `GradScaler` and anything else with a `state_dict`
    are restored and synced in place, so they stay the same objects. Assigning a new one to the
    state saves it at once. Other values are treated as in `ObjectState`.

    Gradients are not part of the state, so commit after `optimizer.step()`.

    Args:
        model: Becomes `state.model`.
        optimizer: Becomes `state.optimizer`.
        **kwargs: Each keyword becomes an attribute.
    """

    __module__ = "hvdlib.torch.elastic"

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        self._handlers: dict[str, StateHandler] = {}
        values = {"model": model, "optimizer": optimizer, **kwargs}
        self._refuse_taken(values)
        super().__init__()
        self._saved_objects = dict.fromkeys(values)
        for name, value in values.items():
            setattr(self, name, value)
        super().save()

    def __setattr__(self, name: str, value: Any) -> None:
        handlers, plain = (vars(self).get(table, {}) for table in ("_handlers", "_saved_objects"))
        if name in handlers:
            handlers[name].set_value(value)
        elif name in plain and (handler := _handler_for(value)) is not None:
            handler.save()
            handlers[name] = handler
            del plain[name]
        super().__setattr__(name, value)

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def on_reset(self) -> None:
        # A callback that rebuilds a loader may set the epoch, and runs before the sync.
        for handler in self._handlers.values():
            if isinstance(handler.value, ElasticSampler):
                mark_resume_point(handler.value)
        super().on_reset()

    def sync(self) -> None:
        for _, handler in sorted(self._handlers.items()):
            handler.sync()
        super().sync()
