"""Puts the real PyTorch and TensorFlow on the simulated GPUs, which they cannot use themselves.

Only their calls into compiled CUDA code are replaced. Their Python layers stay real, and with them
TensorFlow's rule that devices cannot be configured once they are initialised.
"""

import contextlib
from types import SimpleNamespace

import pytest
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.client import device_lib
from tensorflow.python.eager import context

from devices import runtime

# TensorFlow looks for a driver only once. Now, before any layout is installed, it finds no GPU.
_REAL_DEVICES = pywrap_tfe.TF_ListPhysicalDevices()


def simulate_torch(torch, patch):
    patch.setattr(torch.cuda, "is_available", lambda: runtime.device_count() > 0)
    patch.setattr(torch._C, "_cuda_getDeviceCount", runtime.device_count, raising=False)
    patch.setattr(torch._C, "_cuda_setDevice", runtime.set_device, raising=False)


@contextlib.contextmanager
def simulated_tensorflow():
    """A TensorFlow that has not started. Gives the index behind each of its GPU:0, GPU:1..."""
    bound = {}
    new_context = pywrap_tfe.TFE_NewContext

    def bind(indices):
        for number, index in enumerate(indices):
            if bound.setdefault(number, index) != index:
                message = f"TensorFlow device (GPU:{number}) is being mapped to multiple devices"
                raise tf.errors.AlreadyExistsError(None, None, message)
            runtime.set_device(index)

    def physical_devices():
        return _REAL_DEVICES + [
            b"/physical_device:GPU:%d" % n for n in range(runtime.device_count())
        ]

    def local_devices():
        """It opens every GPU, but leaves the eager context uninitialised."""
        bind(range(runtime.device_count()))
        return [SimpleNamespace(device_type="GPU", physical_device_desc="") for _ in bound]

    def initialise(options):
        bind(int(gpu.name.rpartition(":")[2]) for gpu in tf.config.get_visible_devices("GPU"))
        return new_context(options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pywrap_tfe, "TF_ListPhysicalDevices", physical_devices)
        patch.setattr(pywrap_tfe, "TFE_NewContext", initialise)
        patch.setattr(device_lib, "list_local_devices", local_devices)
        context._reset_context()
        yield bound
