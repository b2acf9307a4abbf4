"""Tells whether the ranks are in the same synchronised layer, from numbers in its allreduce.

A layer is known by its name, and by how many of that name came before it. Keras numbers default
names by what the process has built. So if the ranks have not built the same synchronised layers,
only the names without their numbers are compared.
"""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

# Sums of squares stay exact in float64 for 32,768 ranks.
_BITS = 18
_SERIAL_NUMBERS = re.compile(r"(_\d+)+$")

_built: Counter[str] = Counter()
_hash_of_built = 0  # of all those names, in any order


@dataclass(frozen=True)
class LayerId:
    name: str
    exact: int
    unnumbered: int

    def header(self) -> list[float]:
        """The numbers that travel with the layer's moments."""
        values = [_hash_of_built, self.exact, self.unnumbered]
        return [1.0, *map(float, values), *(float(value * value) for value in values)]

    def backward(self) -> LayerId:
        return LayerId(self.name, self.exact, _hash(self.unnumbered))

    @staticmethod
    def differ(own: Any, sums: Any) -> Any:
        """From a rank's header and the sum of all, as arrays or tensors. All ranks answer alike."""
        varies = sums[4:] - 2 * own[1:4] * sums[1:4] + sums[0] * own[4:] > 0
        return (~varies[0] & varies[1]) | varies[2]

    def error_message(self) -> str:
        return (
            f"ranks disagree about which SyncBatchNormalization runs: here it is {self.name!r}, "
            "and another rank is in another. In training, every rank must run the same layers in "
            "the same order, forward and backward, if need be on an empty batch"
        )


def new_layer_id(name: str) -> LayerId:
    global _hash_of_built
    _built[name] += 1
    exact = _hash((name, _built[name]))
    _hash_of_built = (_hash_of_built + exact) % (1 << _BITS)
    return LayerId(name, exact, _hash(_SERIAL_NUMBERS.sub("", name)))


def _hash(value: object) -> int:
    digest = hashlib.sha256(repr(value).encode()).digest()
    return int.from_bytes(digest[:4], "little") % (1 << _BITS)
