"""The live wrappers, and what they hear of calls that are made to other objects."""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any

from torch.compiler import is_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from hvdlib._core.process_set import binding_of
from hvdlib.torch import _internals
from hvdlib.torch._optimizer.reducer import Reducer

if TYPE_CHECKING:
    from hvdlib.torch._optimizer.wrapper import Wrapper

wrappers: weakref.WeakKeyDictionary[Reducer, weakref.ref[Wrapper]] = weakref.WeakKeyDictionary()


def register(reducer: Reducer, wrapper: Wrapper) -> None:
    _watch_torch()
    wrappers[reducer] = weakref.ref(wrapper)


@functools.cache
def _watch_torch() -> None:
    _internals.on_unscale.append(_before_unscaling)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _wrapper_of(optimizer: Any) -> Wrapper | None:
    """Itself, or the newest that shares its groups. None after shutdown()."""
    groups = getattr(optimizer, "param_groups", None)
    alive = [wrapper for reference in wrappers.values() if (wrapper := reference()) is not None]
    sharing = [wrapper for wrapper in alive if wrapper.param_groups is groups]
    found = next((w for w in sharing if w is optimizer), sharing[-1] if sharing else None)
    return found if found is not None and binding_of(found.process_set) is not None else None


def _before_unscaling(scaler: Any, optimizer: Any) -> None:
    if (wrapper := _wrapper_of(optimizer)) is not None:
        wrapper._hvd_verifier.note_scaler(scaler)
        wrapper._hvd_before_unscaling()


def _bypassed_wrapper(optimizer: Any) -> Wrapper | None:
    is_other = not is_compiling() and "_hvd_reducer" not in vars(optimizer)
    return _wrapper_of(optimizer) if is_other else None


def _before_step(optimizer: Any, *_: object) -> None:
    if (wrapper := _bypassed_wrapper(optimizer)) is not None:
        wrapper._hvd_is_bypassed = not wrapper._hvd_is_stepping


def _after_step(optimizer: Any, *_: object) -> None:
    if (wrapper := _bypassed_wrapper(optimizer)) is not None and wrapper._hvd_is_bypassed:
        wrapper._hvd_after_bypass()
