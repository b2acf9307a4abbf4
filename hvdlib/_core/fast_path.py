"""Puts the native fast path in front of a collective's function."""

import inspect
from collections.abc import Callable
from functools import update_wrapper
from typing import Any, TypeVar, cast

from hvdlib import _native

F = TypeVar("F", bound=Callable[..., Any])


def with_fast_path(general: F, library: _native.PlainTensors, module: str) -> F:
    """`general`'s name tells the collective and its form, as in `allreduce_async_`.

    `module` must export the result under that name, by which it is pickled.
    """
    name = general.__name__
    kind = _native.Kind[name.partition("_")[0].upper()]
    in_place, blocks = name.endswith("_") or kind is _native.Kind.RECV, "_async" not in name
    parameters = inspect.signature(general).parameters.values()
    defaults = {parameter.name: parameter.default for parameter in parameters}
    positionals = sum(parameter.kind != parameter.KEYWORD_ONLY for parameter in parameters)
    fast_path = _native.fast_path(general, kind, in_place, blocks, library, defaults, positionals)
    update_wrapper(fast_path, general).__module__ = module
    return cast(F, fast_path)
