"""A toy `local_device` and `pin_device` for TensorFlow, with one fault of choice."""

import ctypes

import tensorflow as tf

from devices import runtime

FAULTS = {
    "the query opens every GPU": "local_device asks is_gpu_available(); pin_device is unaware",
    "pins without looking": "pin_device does not look for contexts on other GPUs",
    "indexes by local rank": "the device is local_rank(), however few are visible",
}


def has_context(index):
    flags, active = ctypes.c_uint(), ctypes.c_int()
    runtime.call("cuDevicePrimaryCtxGetState", index, ctypes.byref(flags), ctypes.byref(active))
    return active.value


class Control:
    """One rank's `hvd`. `fault` is a key of FAULTS, or None."""

    def __init__(self, rank, fault):
        if fault is not None and fault not in FAULTS:
            raise ValueError(f"the control has no fault {fault!r}")
        self._rank, self._fault = rank, fault

    def init(self):
        """The toy's ranks need not meet."""

    def local_device(self):
        if self._fault == "the query opens every GPU":
            tf.test.is_gpu_available()
        if self._fault == "indexes by local rank":
            return self._rank
        return self._rank % runtime.device_count()

    def pin_device(self):
        index, gpus = self.local_device(), tf.config.list_physical_devices("GPU")
        looks = self._fault not in ("pins without looking", "the query opens every GPU")
        if looks and any(has_context(other) for other in range(len(gpus)) if other != index):
            raise RuntimeError("too late: replace is_gpu_available by local_device() is not None")
        tf.config.set_visible_devices(gpus[index], "GPU")
