"""An operation on a GPU may fail after its results have been used. Those must not be stored."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import save

import hvdlib
from hvdlib.torch.elastic import TorchState

pytestmark = pytest.mark.ranks(1)


def failing(module, *outcomes):
    effect = list(outcomes) or hvdlib.HorovodInternalError("late")
    return mock.patch(f"hvdlib.{module}.finish_followed", side_effect=effect)


def test_a_commit_keeps_the_last_good_state(hvd):
    state = TorchState(torch.nn.Linear(1, 1), step=0)
    good = state.model.weight.item()
    state.step, state.model.weight.data[:] = 1, torch.nan
    with failing("elastic._state"), pytest.raises(hvd.HorovodInternalError, match="late"):
        state.commit()
    state.restore()
    assert (state.step, state.model.weight.item()) == (0, good)


def test_new_hosts_do_not_hide_a_failure(hvd):
    state = hvd.elastic.ObjectState()
    with failing("elastic._state"):
        state.check_host_updates()  # which does not wait while there are none
        state.on_hosts_updated()
        with pytest.raises(hvd.HorovodInternalError, match="late"):
            state.check_host_updates()


def test_a_run_whose_last_step_has_failed_is_resumed(hvd):
    @hvd.elastic.run
    def train(state):
        seen.append(state.step)
        state.step += 1

    seen = []
    with failing("elastic._run", None, hvd.HorovodInternalError("late"), None):
        train(hvd.elastic.ObjectState(step=0))
    assert seen == [0, 0]


@pytest.mark.parametrize("zipped", [False, True])
def test_torch_save_leaves_the_file_alone(tmp_path, zipped):
    path = Path(tmp_path) / "checkpoint.pt"
    save(torch.ones(1), path)
    with failing("torch._internals"), pytest.raises(hvdlib.HorovodInternalError, match="late"):
        save(torch.zeros(1), path, _use_new_zipfile_serialization=zipped)
    assert torch.load(path).item() == 1


def test_keras_on_torch_leaves_its_files_alone(launch, tmp_path):
    def program(rank):
        sys.modules["tensorflow"] = None  # which Keras would import for nothing
        import keras

        import hvdlib.keras

        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        for name in ("a.keras", "a.h5", "a.weights.h5"):
            path = Path(tmp_path) / name
            store = model.save_weights if "weights" in name else model.save
            store(path)
            good = path.read_bytes()
            model.weights[0].assign_add([[1.0]])
            with failing("keras._backends.torch"), pytest.raises(hvdlib.HorovodInternalError):
                store(path)
            assert path.read_bytes() == good

    launch(program, 1, "plain", KERAS_BACKEND="torch").succeed(120)
