"""Serves positional callers of `horovod.keras`, whose signatures differ from those of
`horovod.tensorflow.keras`, wherever the values show which was meant."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def or_positionally(start: int, names: list[str], when: Callable[..., bool]) -> Callable[[F], F]:
    """The positional arguments from `start` on stand for `names`, if `when` says so of them."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            tail = args[start:]
            if 0 < len(tail) <= len(names) and when(*tail):
                return function(*args[:start], **dict(zip(names, tail, strict=False)), **kwargs)
            return function(*args, **kwargs)

        return cast(F, call)

    return decorate
