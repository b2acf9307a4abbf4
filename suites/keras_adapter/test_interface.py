"""The collectives of `hvdlib.keras`, and the kinds of Keras that it refuses."""

import runpy

import numpy as np
import pytest

from keras_adapter.training import numpy

pytestmark = pytest.mark.ranks(2)
only = pytest.mark.variants


def test_collectives_take_numbers_arrays_and_variables(trainer, hvd, world):
    own = np.array([1.0, 2.0]) + 2 * world.rank
    assert numpy(hvd.allreduce(float(world.rank))) == 0.5
    assert numpy(hvd.allreduce(own, "sum", op=hvd.Sum, prescale_factor=2)).tolist() == [8, 12]
    assert numpy(hvd.allreduce(trainer.variable(own))).tolist() == [2, 3]
    assert numpy(hvd.allgather([world.rank] * (1 + world.rank))).tolist() == [0, 1, 1]
    assert numpy(hvd.broadcast(7 * world.rank, 1)) == 7
    assert numpy(hvd.reducescatter(own)).tolist() == [2 + world.rank]


def test_an_op_in_the_place_of_another_parameter_is_refused(trainer, hvd):
    for wrap in (hvd.DistributedOptimizer, hvd.PartialDistributedOptimizer):
        with pytest.raises(ValueError, match=r"name must be a string.*op=hvd.Sum"):
            wrap(trainer.keras.optimizers.SGD(), hvd.Sum)
    with pytest.raises(TypeError, match="name must be a string"):
        hvd.allreduce(1.0, hvd.Sum)
    with pytest.raises(ValueError, match="average must be True or False"):
        hvd.allreduce(1.0, "loss", hvd.Sum)


def test_broadcast_global_variables_needs_a_graph(hvd):
    with pytest.raises(RuntimeError, match="use BroadcastGlobalVariablesCallback"):
        hvd.broadcast_global_variables(0)


@only("tensorflow", "torch")
@pytest.mark.parametrize("name", ["jax", "numpy", "openvino"])
def test_other_backends_are_refused(hvd, keras, monkeypatch, name):
    """Simulated by their names. Keras can change its backend after the import."""
    optimizer = keras.optimizers.SGD()
    monkeypatch.setattr(keras.backend, "backend", lambda: name)
    with pytest.raises(ImportError, match=f"the {name} backend .* set KERAS_BACKEND to"):
        runpy.run_path(hvd._version.__file__)
    with pytest.raises(ValueError, match=f"of Keras, not {name}"):
        hvd.DistributedOptimizer(optimizer)


@only("tensorflow")
@pytest.mark.parametrize("version", ["2.15.0", "3.6.0"])
def test_an_older_keras_is_refused(hvd, keras, monkeypatch, version):
    monkeypatch.setattr(keras, "__version__", version)
    with pytest.raises(ImportError, match=f"3.7 or later, not {version}; for Keras 2, install"):
        runpy.run_path(hvd._version.__file__)


def test_a_keras_without_the_private_hook_is_named(hvd, keras, monkeypatch):
    monkeypatch.setattr(keras.layers, "BatchNormalization", keras.layers.Dense)
    with pytest.raises(NotImplementedError, match=rf"_moments, which .*{keras.__version__}"):
        hvd._batch_norm.layer_class.__wrapped__(keras)


@only("tensorflow")
def test_a_keras_that_chooses_xla_in_another_way_is_named(hvd, keras, monkeypatch):
    monkeypatch.setattr(keras, "Model", keras.Layer)
    with pytest.raises(NotImplementedError, match=f"jit_compile, which keras {keras.__version__}"):
        hvd._optimizer.wrapper.overrule_auto_jit_compile()
