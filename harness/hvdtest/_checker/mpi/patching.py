"""Replacing methods of mpi4py's classes.

They are immutable extension types, so the new methods go straight into their dictionaries. Unlike
a subclass in the place of `COMM_WORLD`, this reaches every communicator and request, however it
was made, and leaves their types as they are.
"""

from __future__ import annotations

import ctypes
import functools
import gc
from collections.abc import Callable, Iterable
from typing import Any

Method = Callable[..., Any]


def unpatched(kind: type) -> Any:
    """The methods of `kind` as they are now."""
    methods = {name: getattr(kind, name) for name in dir(kind) if not name.startswith("_")}
    return type(kind.__name__, (), {name: staticmethod(m) for name, m in methods.items()})


def patch(
    kinds: Iterable[type], names: Iterable[str], wrap: Callable[[str, Method], Method]
) -> None:
    """Where one of `kinds` defines one of `names`, put `wrap(name, method)` in its place."""
    names = list(names)
    for kind in kinds:
        (members,) = gc.get_referents(vars(kind))
        for name in (name for name in names if name in members):
            member = members[name]
            is_of_class = getattr(getattr(kind, name), "__self__", None) is kind
            method = getattr(member, "__func__", member) if is_of_class else member
            wrapper: Any = functools.wraps(method)(wrap(name, method))
            members[name] = classmethod(wrapper) if is_of_class else wrapper
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))
