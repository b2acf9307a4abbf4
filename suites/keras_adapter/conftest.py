"""The same tests serve the three variants of Keras: Keras 3 on TensorFlow or torch, and tf-keras.

`test_other_variants.py` runs them for the two that this process has not imported.
Tracing is what takes the time, so a test of logic that variants share is for only some of them.
Keras is imported by fixtures only, so that collecting the tests costs other suites nothing.
"""

import importlib
import sys

import pytest

from keras_adapter.training import VARIANT, Trainer

if VARIANT == "torch":
    # Keras imports TensorFlow wherever it is installed. hvdlib must do without.
    sys.modules.setdefault("tensorflow", None)


def pytest_configure(config):
    config.addinivalue_line("markers", "variants(*names): the variants of Keras that a test is for")


def pytest_collection_modifyitems(items):
    items[:] = [
        item
        for item in items
        if all(VARIANT in marker.args for marker in item.iter_markers("variants"))
    ]


@pytest.fixture
def backend():
    return "shm"


@pytest.fixture
def keras():
    return importlib.import_module("tf_keras" if VARIANT == "tf_keras" else "keras")


@pytest.fixture
def tf():
    return importlib.import_module("tensorflow")


@pytest.fixture
def hvd(start):
    module = importlib.import_module("hvdlib.keras")
    start()
    return module


@pytest.fixture
def trainer(keras, hvd, world):
    return Trainer(keras, hvd, world)


@pytest.fixture
def mixed_float16(keras):
    keras.mixed_precision.set_global_policy("mixed_float16")
    yield
    keras.mixed_precision.set_global_policy("float32")
