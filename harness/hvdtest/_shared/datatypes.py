"""Comparing and counting elements, given their type's name.

A struct's name lists its fields, as in "int32,float64,float64".
"""

from __future__ import annotations

import re
from itertools import cycle


def are_alike(kind: str | None, other: str | None, size: int) -> bool:
    """Whether the first `size` bytes are of the same types, in the same order."""
    if kind is None or other is None or kind == other:
        return True
    fields, other_fields = kind.split(","), other.split(",")
    # Two sequences that agree for the sum of their periods always do.
    pairs = zip(range(len(fields) + len(other_fields)), cycle(fields), cycle(other_fields))
    for _, field, other_field in pairs:
        if field != other_field:
            return False
        if (size := size - width(field)) <= 0:
            break
    return True


def width(kind: str | None) -> int:
    return sum(int(bits) for bits in re.findall(r"(\d+)", kind or "")) // 8 or 1
