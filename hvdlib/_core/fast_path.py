"""Puts the native fast path in front of a collective's function."""

import inspect
from collections.abc import Callable
from functools import update_wrapper
from typing import Any, TypeVar, cast

from hvdlib import _native

F = TypeVar("F", bound=Callable[..., Any])


def with_fast_path(
    general: F,
    kind: _native.Kind,
    library: _native.PlainTensors,
    module: str,
    in_place: bool = False,
) -> F:
    """`module` must export the result under `general`'s name, by which it is pickled."""
    parameters = inspect.signature(general).parameters.values()
    defaults = {parameter.name: parameter.default for parameter in parameters}
    positionals = sum(parameter.kind != parameter.KEYWORD_ONLY for parameter in parameters)
    fast_path = _native.fast_path(general, kind, in_place, library, defaults, positionals)
    update_wrapper(fast_path, general).__module__ = module
    return cast(F, fast_path)
