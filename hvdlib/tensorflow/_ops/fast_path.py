"""The native fast path, for a call on one eager CPU tensor that no tape is recording."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from hvdlib import _native
from hvdlib._core.dispatch import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, REDUCESCATTER
from hvdlib._core.runtime import active_runtime
from hvdlib._errors import HorovodInternalError
from hvdlib.tensorflow import _patches
from hvdlib.tensorflow._ops import eager, schema

# A result comes as a DLPack capsule, which TensorFlow takes over several times as fast as an array.
# Not every release reads booleans and complex numbers that way.
_DTYPES = frozenset(t for t in map(tf.as_dtype, schema.DTYPES) if t.is_integer or t.is_floating)
_from_dlpack = tf.experimental.dlpack.from_dlpack

_REDUCTION = ("op", "prescale_factor", "postscale_factor")
_DETAILS = {
    ALLREDUCE: _REDUCTION,
    ALLGATHER: (),
    BROADCAST: ("root_rank",),
    ALLTOALL: (),
    REDUCESCATTER: _REDUCTION,
}


def _make(kind: _native.Kind) -> Any:
    parameters = dict.fromkeys(("tensor", "name", "process_set", *_DETAILS[kind]))
    arrays = _native.plain_arrays(to_capsules=True)
    return _native.fast_path(
        lambda *_: None, kind, False, True, arrays, parameters, len(parameters)
    )


_CALLS = {kind: _make(kind) for kind in _DETAILS}


def run(kind: _native.Kind, tensor: Any, *arguments: Any) -> tf.Tensor | None:
    """`arguments` are the name, the process set and the kind's details. Gives None, and has done
    nothing, for a call that needs the general path, as any with a bad argument does."""
    is_plain = type(tensor) is _patches.EagerTensor and tensor.dtype in _DTYPES
    on_host = is_plain and tensor.device.endswith("CPU:0")
    if not on_host or not _patches.is_eager() or _patches.is_recording():
        return None
    try:
        result = _CALLS[kind](np.asarray(tensor), *arguments)
    except (HorovodInternalError, ValueError) as error:
        # The set was registered, so the call began in a job unless this is a forked child.
        began_in_job = eager.in_job() or active_runtime() is None
        raise eager.translated(error, began_in_job) from error
    return None if result is None else _from_dlpack(result)
