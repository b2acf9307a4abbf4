"""On a new process and an unchanged TensorFlow: nothing of hvdlib's initialises a device."""

import importlib

import pytest


@pytest.mark.ranks(1, fresh=True, timeout=300)
def test_importing_init_and_the_queries_initialise_nothing(gpus):
    gpus.install(2)
    for name in ("hvdlib", "hvdlib.torch", "hvdlib.tensorflow", "hvdlib.keras"):
        hvd = importlib.import_module(name)
        hvd.init()
        assert (hvd.local_device(), hvd.rank(), hvd.local_rank(), hvd.cross_rank()) == (0, 0, 0, 0)
        assert (hvd.size(), hvd.local_size(), hvd.cross_size()) == (1, 1, 1)
        for query in hvd.__all__:
            if query.endswith(("_built", "_enabled")):
                getattr(hvd, query)()
        assert not gpus.initialized, name
    assert gpus.touched() == [[]]

    gpus.install(0)  # TensorFlow cannot run on the stand-in
    tf = importlib.import_module("tensorflow")
    (cpu,) = tf.config.list_physical_devices("CPU")
    logical = tf.config.LogicalDeviceConfiguration()
    tf.config.set_logical_device_configuration(cpu, [logical] * 2)
    assert len(tf.config.list_logical_devices("CPU")) == 2
    # Which shows that the first change would have failed, had anything initialised TensorFlow.
    with pytest.raises(RuntimeError, match="after being initialized"):
        tf.config.set_logical_device_configuration(cpu, [logical] * 3)
