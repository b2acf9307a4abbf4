"""What mpi4py's buffer arguments hold: `array`, `[array, count, datatype]` and the like.

These raise for an argument that mpi4py will refuse, and give `None` for what they cannot tell.
"""

from __future__ import annotations

import copy
import struct
from collections.abc import Sequence
from operator import index
from typing import Any

from mpi4py import MPI

from hvdtest._shared.calls import Data
from hvdtest._shared.datatypes import width

_KINDS = dict.fromkeys("hilq", "int") | dict.fromkeys("HILQ", "uint")
_KINDS |= dict.fromkeys("efdg", "float") | dict.fromkeys(
    ("F", "D", "G", "Zf", "Zd", "Zg"), "complex"
)
_ARRAY_PROTOCOLS = ("__array_interface__", "__dlpack__", "__cuda_array_interface__")
_MOST_FIELDS = 64
_COPYABLE = ("numpy.ndarray", "builtins.bytearray", "array.array")


def _type_name(code: str, size: int) -> str | None:
    """Bytes and characters stand for any type. `long` is `int64_t` if they are as wide."""
    kind = _KINDS.get(code.lstrip("@=<>"))
    return kind and f"{kind}{8 * size}"


class Buffers:
    def __init__(self) -> None:
        self._formats: dict[tuple[str, int], str | None] = {}
        self._predefined: dict[int, str | None] = {}
        self._names: list[str | None] = []  # A derived datatype keeps an index as an attribute.
        self._keyval: int | None = None

    def data(self, spec: Any, blocks: int = 1) -> Data | None:
        """Of one of the `blocks` that the buffer has."""
        if not isinstance(spec, list | tuple):
            view = _view(spec)
            return None if view is None else (self._of_format(view), view.nbytes // blocks)
        buffer, count, offset, datatype = _split(spec, list | tuple)
        if (element := self._element(view := _view(buffer), datatype)) is None:
            return None
        name, size, extent = element
        if count is not None:
            return name, _natural(count) * size
        if view is None or offset or extent <= 0:
            return None
        return name, view.nbytes // extent // blocks * size

    def vector(self, spec: Any, blocks: int) -> Data | None:
        """Of each block, for the calls whose names end in v."""
        parts = _split(spec, tuple) if isinstance(spec, list | tuple) else (spec, None, None, None)
        buffer, counts, _, datatype = parts
        if (element := self._element(view := _view(buffer), datatype)) is None:
            return None
        name, size, extent = element
        if counts is None:
            if view is None or extent <= 0:
                return None
            share, extra = divmod(view.nbytes // extent, blocks)
            counts = [share + (block < extra) for block in range(blocks)]
        elif not hasattr(counts, "__len__"):
            counts = [counts] * blocks
        if len(counts) != blocks:
            raise ValueError(counts)
        return name, tuple(_natural(count) * size for count in counts)

    def typed_vector(self, spec: Any, blocks: int) -> Data | None:
        """Of each block, for the calls whose names end in w."""
        _, *layout, datatypes = spec
        counts = [1] * blocks if not layout else layout[0] if len(layout) == 2 else layout[0][0]
        if not (hasattr(datatypes, "__len__") and hasattr(counts, "__len__")):
            return None
        if not len(counts) == len(datatypes) == blocks:
            raise ValueError(counts)
        parts = list(zip(datatypes, counts, strict=True))
        names = {self._of_datatype(each) for each, count in parts if count and each.size}
        sizes = tuple(_natural(count) and _natural(count) * each.size for each, count in parts)
        return names.pop() if len(names) == 1 else None, sizes

    def memory(self, spec: Any, blocks: int = 1) -> memoryview | None:
        """The bytes that a call reads, if it reads them all."""
        buffer, count, offset, datatype = (spec, None, None, None)
        if isinstance(spec, list | tuple):
            buffer, count, offset, datatype = _split(spec, list | tuple)
        if (view := _view(buffer)) is None or not view.nbytes:
            return None
        whole = view.cast("B") if view.ndim == 1 and len(view.format) == 1 else _bytes(buffer)
        if datatype is not None and not (datatype.is_named and datatype.size == datatype.extent):
            return None
        size = view.itemsize if datatype is None else datatype.size
        start = index(offset or 0) * size
        return whole[start : None if count is None else start + index(count) * size * blocks]

    def stand_in(self, spec: Any) -> tuple[Any, memoryview, memoryview] | None:
        """If a call writes a whole array: an argument with a copy, and the bytes of both."""
        is_listed = isinstance(spec, list | tuple)
        buffer = spec[0] if is_listed else spec
        kind = type(buffer)
        if f"{kind.__module__}.{kind.__name__}" not in _COPYABLE:
            return None
        memory = self.memory(spec)
        if memory is None or memory.readonly or len(memory) != memoryview(buffer).nbytes:
            return None
        other = copy.copy(buffer)
        return ([other, *spec[1:]] if is_listed else other), memory, _bytes(other)

    def _element(
        self, view: memoryview | None, datatype: MPI.Datatype | None
    ) -> tuple[str | None, int, int] | None:
        """Its type, size and extent."""
        if datatype is not None:
            return self._of_datatype(datatype), datatype.size, datatype.extent
        return None if view is None else (self._of_format(view), view.itemsize, view.itemsize)

    def _of_format(self, view: memoryview) -> str | None:
        key = view.format, view.itemsize
        if key not in self._formats:
            self._formats[key] = _type_name(*key)
        return self._formats[key]

    def _of_datatype(self, datatype: MPI.Datatype) -> str | None:
        """The type of its elements, or the sequence of types that they repeat."""
        if (handle := datatype.handle) in self._predefined:
            return self._predefined[handle]
        if datatype.is_predefined:
            name = self._predefined[handle] = _type_name(datatype.typechar, datatype.size)
            return name
        if self._keyval is None:
            self._keyval = MPI.Datatype.Create_keyval(nopython=True)
        if (known := datatype.Get_attr(self._keyval)) is not None:
            return self._names[known]
        counts, _, large_counts, parts = datatype.Get_contents()
        counts = counts or large_counts
        name = self._of_parts(parts, counts[1:]) if len(parts) > 1 else self._of_single(parts)
        for part in parts:
            if not part.is_predefined:
                part.Free()
        if name not in self._names:
            self._names.append(name)
        datatype.Set_attr(self._keyval, self._names.index(name))
        return name

    def _of_single(self, parts: Sequence[MPI.Datatype]) -> str | None:
        return self._of_datatype(parts[0]) if parts else None

    def _of_parts(self, parts: Sequence[MPI.Datatype], counts: Sequence[int]) -> str | None:
        """Of a struct."""
        used = [(self._of_datatype(p), p.size * n) for p, n in zip(parts, counts) if p.size * n]  # noqa: B905
        if len(names := {name for name, _ in used}) == 1:
            return names.pop()
        fields: list[str] = []
        for name, size in used:
            if name is None or size // width(name) + len(fields) > _MOST_FIELDS:
                return None
            fields += [name] * (size // width(name))
        return ",".join(fields) or None


def datatype_of(name: str | None) -> MPI.Datatype:
    codes = (code for code in "hiqHIQfd" if _type_name(code, struct.calcsize(code)) == name)
    return MPI.Datatype.fromcode(next(codes, "B"))


def _bytes(buffer: Any) -> memoryview:
    raw: Any = MPI.buffer(buffer)
    return memoryview(raw)


def _view(buffer: Any) -> memoryview | None:
    try:
        view = memoryview(b"" if buffer is None else buffer)
    except (TypeError, ValueError):
        if buffer is MPI.BOTTOM or any(hasattr(type(buffer), name) for name in _ARRAY_PROTOCOLS):
            return None
        raise
    if not view.contiguous:
        raise ValueError("not contiguous")
    return view


def _split(spec: Any, pair: Any) -> tuple[Any, Any, Any, MPI.Datatype | None]:
    """Into buffer, count, offset and datatype. The middle two may come as a `pair`."""
    buffer, *rest = spec
    datatype = offset = None
    if len(rest) > 1 or isinstance(rest[0], MPI.Datatype | str):
        datatype = rest.pop()
    if len(rest) == 2:
        count, offset = rest
    else:
        (count,) = rest or (None,)
        if isinstance(count, pair):
            count, offset = count
    if isinstance(datatype, str):
        datatype = MPI.Datatype.fromcode(datatype)
    if datatype is not None and not (isinstance(datatype, MPI.Datatype) and datatype):
        raise TypeError(datatype)
    return buffer, count, offset, datatype


def _natural(count: Any) -> int:
    if (number := index(count)) < 0:
        raise ValueError(count)
    return number
