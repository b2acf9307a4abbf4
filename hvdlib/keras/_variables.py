"""Variables of Keras 3, TensorFlow and torch, and the set of those that belong to one rank."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from typing import Any

from hvdlib._core.process_set import ProcessSet
from hvdlib.keras._version import keras_of

_CLASSES = (("keras", "Variable"), ("tensorflow", "Variable"), ("torch.nn", "Parameter"))

_ById = weakref.WeakValueDictionary[int, Any]
_local: _ById = weakref.WeakValueDictionary()
_shared_within: weakref.WeakKeyDictionary[ProcessSet, _ById] = weakref.WeakKeyDictionary()


def _is_instance(thing: object, module: str, name: str) -> bool:
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))


def is_variable(thing: object) -> bool:
    return any(_is_instance(thing, module, name) for module, name in _CLASSES)


def is_layer(thing: object) -> bool:
    return isinstance(thing, keras_of(thing).layers.Layer)


def backend_variable(variable: Any) -> Any:
    """The backend's variable inside one of Keras 3."""
    return variable.value if _is_instance(variable, "keras", "Variable") else variable


def identity(variable: Any) -> int:
    return id(backend_variable(variable))


def variable_name(variable: Any) -> str:
    return str(getattr(variable, "path", None) or variable.name)


def as_list(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


def _identities(members: Iterable[Any]) -> set[int]:
    groups = (member.weights if is_layer(member) else [member] for member in members)
    return {identity(variable) for group in groups for variable in group}


def declare_local(member: Any) -> None:
    """From now on, no check expects this variable or layer to be the same on the ranks."""
    _local[id(member)] = member


def declare_shared_within(process_set: ProcessSet, variables: list[Any]) -> None:
    """The same, but for a check among the members of this set."""
    known = _shared_within.setdefault(process_set, weakref.WeakValueDictionary())
    known.update({id(variable): variable for variable in filter(is_variable, variables)})


def local_layers() -> list[Any]:
    return list(filter(is_layer, _local.values()))


def may_differ(process_set: ProcessSet) -> set[int]:
    """The identities of the variables that the set's members need not share."""
    others = (known for key, known in _shared_within.items() if key is not process_set)
    return _identities(member for known in (_local, *others) for member in known.values())


class LocalVariables:
    """Holds variables, and layers, whose variables need not exist yet."""

    def __init__(self) -> None:
        self._members: list[Any] = []
        # Names of the variables in which a broadcast has replaced some rank's values, by identity.
        self.overwritten: dict[int, str] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The copies of the members have new identities, and no broadcast has touched them."""
        self._members, self.overwritten = state["_members"], {}
        for member in self._members:
            declare_local(member)

    def add(self, member: Any) -> None:
        if not (is_variable(member) or is_layer(member)):
            raise ValueError(f"a local variable must be a variable or a layer, not {member!r}")
        if self.overwritten and (lost := _identities([member]) & self.overwritten.keys()):
            raise ValueError(
                f"register_local_var comes too late for {self.overwritten[min(lost)]}: the "
                "broadcast has already replaced each rank's own values with the root's. Register "
                "it, or its layer, before fit() or the elastic state's first sync"
            )
        self._members.append(member)
        declare_local(member)

    def __bool__(self) -> bool:
        return bool(self._members)

    def identities(self) -> set[int]:
        return _identities(self._members)
