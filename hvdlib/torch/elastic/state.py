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
    """Looks after one value in place. As it stands, it serves any that has a `state_dict`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        self._saved = copy.deepcopy(self.value.state_dict())

    def restore(self) -> None:
        # An optimizer would keep the very tensors that it loads, and go on to change them.
        load_in_place(self.value, copy.deepcopy(self._saved))

    def sync(self) -> None:
        received = broadcast_object(self.value.state_dict() if rank() == 0 else None)
        if rank() != 0:
            load_in_place(self.value, received)

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class ModelStateHandler(StateHandler):
    def restore(self) -> None:
        # A module may keep the extra state that it loads, and go on to change it.
        saved = copy.copy(self._saved)
        saved.update({k: copy.deepcopy(v) for k, v in saved.items() if is_extra_state(k)})
        self.value.load_state_dict(saved)
        self.value.zero_grad()

    def sync(self) -> None:
        broadcast_module(self.value, 0)


class OptimizerStateHandler(StateHandler):
    """Gradients are no part of the state: those of an unfinished step are dropped."""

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
    """Pairs of a type and its handler. The first that fits a value is used."""
    return _registry


def set_handler_registry(registry: Iterable[tuple[type, type[StateHandler]]]) -> None:
    _registry[:] = list(registry)


def _handler_for(value: Any) -> StateHandler | None:
    handler = next((handler for kind, handler in _registry if isinstance(value, kind)), None)
    # A copy of a scheduler would steer a copy of the optimizer.
    if handler is None and hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        handler = StateHandler
    return None if handler is None else handler(value)


class TorchState(ObjectState):
    """Modules, optimizers, samplers and whatever else has a `state_dict` stay the same objects
    when they are restored or synced. Assigning a new one saves it at once."""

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
