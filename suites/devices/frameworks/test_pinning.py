"""`pin_device` of each adapter."""

import keras
import pytest
import tensorflow as tf
import torch

import hvdlib.keras
import hvdlib.tensorflow
import hvdlib.torch
from devices import runtime
from devices.frameworks.simulation import simulate_torch, simulated_tensorflow

pytestmark = [
    pytest.mark.ranks(2, timeout=300),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]


@pytest.fixture
def tensorflow_gpus(gpus):
    with simulated_tensorflow() as bound:
        yield bound


@pytest.mark.parametrize("adapter", [hvdlib.tensorflow, hvdlib.keras], ids=["tensorflow", "keras"])
def test_tensorflow_gets_only_its_own_gpu(gpus, show, world, tensorflow_gpus, adapter):
    gpus.install(4)
    show("3,1,0")
    adapter.init()
    assert adapter.pin_device() == adapter.local_device() == world.rank
    assert not tf.config.experimental.get_memory_growth(*tf.config.get_visible_devices("GPU"))
    assert hvdlib.tensorflow.allreduce(tf.constant(1.0), op=hvdlib.Sum) == 2
    assert adapter.pin_device() == world.rank
    assert tensorflow_gpus == {0: world.rank}
    assert gpus.touched() == [[3], [1]]


def test_a_shared_gpu_is_not_filled_by_the_first_rank(gpus, tensorflow_gpus):
    gpus.install(1)
    hvdlib.init()
    with pytest.raises(hvdlib.tensorflow.DeviceError, match="ranks 0, 1 would share"):
        hvdlib.keras.pin_device()
    assert hvdlib.keras.pin_device(allow_sharing=True) == 0
    assert tf.config.experimental.get_memory_growth(*tf.config.get_visible_devices("GPU"))


def test_a_tensor_before_pinning_is_too_late(gpus, tensorflow_gpus):
    gpus.install(2)
    hvdlib.init()
    tf.constant(1.0)
    with pytest.raises(hvdlib.DeviceError, match=r"too late .* straight after init\(\)"):
        hvdlib.tensorflow.pin_device()


def test_tensorflows_own_refusal_is_explained(gpus, tensorflow_gpus):
    gpus.install(2)
    hvdlib.init()
    tf.config.set_visible_devices([], "GPU")
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    assert len(tf.config.list_logical_devices()) == 2
    with pytest.raises(hvdlib.DeviceError, match="TensorFlow has already initialised") as caught:
        hvdlib.tensorflow.pin_device()
    assert "cannot be modified after being initialized" in str(caught.value.__cause__)
    assert gpus.touched() == [[], []]


def test_it_is_never_too_late_for_the_only_visible_gpu(gpus, show, world, tensorflow_gpus):
    gpus.install(2)
    show(str(world.rank))
    tf.constant(1.0)
    hvdlib.init()
    assert hvdlib.tensorflow.pin_device() == 0
    assert gpus.touched() == [[0], [1]]


@pytest.mark.parametrize("adapter", [hvdlib.torch, hvdlib.keras], ids=["torch", "keras"])
def test_torch_gets_its_own_gpu(gpus, show, world, monkeypatch, adapter):
    simulate_torch(torch, monkeypatch)
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    gpus.install(4)
    show("3,1,0")
    adapter.init()
    assert adapter.pin_device() == adapter.local_device() == runtime.current_device() == world.rank
    assert gpus.touched() == [[3], [1]]


def test_a_torch_without_cuda_stays_on_the_cpu(gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    gpus.install(1)
    hvdlib.init()
    with pytest.warns(RuntimeWarning, match="PyTorch sees 0 of the 1 GPU"):
        assert hvdlib.torch.pin_device() is None


def test_without_a_gpu_nothing_happens(gpus, tensorflow_gpus):
    tf.constant(1.0)
    hvdlib.init()
    assert [a.pin_device() for a in (hvdlib.torch, hvdlib.tensorflow, hvdlib.keras)] == [None] * 3


def test_the_stand_in_reads_the_variable_as_torch_believes_the_driver_does(gpus, show, world):
    values = ["", "-1", "2,0", " 1 , 2", "1,1", "0,1,0", "0,2,-1,1", "1gpu2,2ampere", "+1", "1,,2"]
    for value in values:
        gpus.install(3)
        show(value)
        seen = []
        for index in range(runtime.device_count()):
            runtime.set_device(index)
            seen += set(gpus.touched()[world.rank]) - set(seen)
        assert seen == torch.cuda._parse_visible_devices(), value
