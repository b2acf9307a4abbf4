"""TensorFlow's variables, as the replica check sees them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from hvdlib import _native
from hvdlib._core.arrays import Array
from hvdlib._core.numpy_api import broadcast
from hvdlib._core.process_set import ProcessSet
from hvdlib._core.replica_check import Piece, Weight
from hvdlib.tensorflow._patches import read_handle

# A read copies a variable that has had a sparse update. Below this, that is the faster way.
_WORTH_NOT_COPYING = 1 << 16


class TensorFlowReplica:
    """`state_of(index)` gives the optimizer's variables for a weight. `read` and `write` move a
    whole variable, in a session if need be."""

    def __init__(
        self,
        named: Sequence[tuple[str, tf.Variable]],
        rates: Mapping[str, float],
        process_set: ProcessSet,
        state_of: Callable[[int], Iterable[tf.Variable]],
        read: Callable[[tf.Variable], Array],
        write: Callable[[tf.Variable, Array], None],
    ) -> None:
        self._variables = [variable for _, variable in named]
        self._rates, self._process_set, self._state_of = rates, process_set, state_of
        self._read, self._write = read, write
        self._in_session = not tf.compat.v1.executing_eagerly_outside_functions()
        self._on_host = ["CPU" in variable.device for variable in self._variables]
        self.weights = [self._describe(name, variable) for name, variable in named]

    def rates(self) -> Mapping[str, float]:
        return self._rates

    def checksums(self, pieces: Sequence[Piece]) -> list[int]:
        parts = map(self._values, pieces)
        return [_native.checksum(p.__array_interface__["data"][0], p.nbytes) for p in parts]

    def read(self, piece: Piece) -> Array:
        values = self._values(piece)
        narrow = self.weights[piece.weight].eps and values.itemsize < 4
        return values.astype(np.float32 if narrow else values.dtype)

    def copy_from(self, root_rank: int, piece: Piece) -> None:
        weight = self._variables[piece.weight]
        state = [slot for slot in self._state_of(piece.weight) if slot.shape == weight.shape]
        for variable in (weight, *state):
            whole = np.array(self._read(variable))
            part = whole.reshape(-1)[piece.start : piece.stop].view(np.uint8)
            part[:] = broadcast(part, root_rank, "replica check", self._process_set)
            self._write(variable, whole)

    def _values(self, piece: Piece) -> Array:
        """On the host, a view of the variable's own memory."""
        variable, weight = self._variables[piece.weight], self.weights[piece.weight]
        if self._in_session:
            return self._read(variable).reshape(-1)[piece.start : piece.stop]
        if weight.size * weight.item_bytes > _WORTH_NOT_COPYING:
            tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
        value = read_handle(variable.handle, variable.dtype)
        if not self._on_host[piece.weight]:
            with tf.device(variable.device):
                return np.asarray(tf.reshape(value, [-1])[piece.start : piece.stop])
        return np.asarray(value).reshape(-1)[piece.start : piece.stop]

    def _describe(self, name: str, variable: tf.Variable) -> Weight:
        size, dtype = variable.shape.num_elements(), variable.dtype.base_dtype
        size = self._read(variable).size if size is None else size
        return Weight(name, size, dtype.size, _eps(dtype))


def _eps(dtype: tf.DType) -> float:
    if dtype == tf.bfloat16:
        return 2.0**-7
    return float(np.finfo(dtype.as_numpy_dtype).eps) if dtype.is_floating or dtype.is_complex else 0
