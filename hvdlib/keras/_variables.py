"""Variables of Keras 3, TensorFlow and torch, and the set of those that belong to one rank."""

from __future__ import annotations

import sys
from typing import Any

from hvdlib.keras._flavour import keras_of

_CLASSES = (("keras", "Variable"), ("tensorflow", "Variable"), ("torch.nn", "Parameter"))


def _is_instance(thing: object, module: str, name: str) -> bool:
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))


def is_variable(thing: object) -> bool:
    return any(_is_instance(thing, module, name) for module, name in _CLASSES)


def is_layer(thing: object) -> bool:
    return isinstance(thing, keras_of(thing).layers.Layer)


def native(variable: Any) -> Any:
    """The backend's variable inside one of Keras 3."""
    return variable.value if _is_instance(variable, "keras", "Variable") else variable


def identity(variable: Any) -> int:
    return id(native(variable))


def label(variable: Any) -> str:
    return str(getattr(variable, "path", None) or variable.name)


def as_list(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


class LocalVariables:
    """Holds variables, and layers, whose variables need not exist yet."""

    def __init__(self) -> None:
        self._members: list[Any] = []

    def add(self, member: Any) -> None:
        if not (is_variable(member) or is_layer(member)):
            raise ValueError(f"a local variable must be a variable or a layer, not {member!r}")
        self._members.append(member)

    def identities(self) -> set[int]:
        groups = (member.weights if is_layer(member) else [member] for member in self._members)
        return {identity(variable) for group in groups for variable in group}
