"""After training on two ranks, every format loads in a process that cannot import hvdlib.

Keras on torch needs processes of its own, so its turn comes in keras_adapter/test_saving.py.
"""

import pytest
from numpy.testing import assert_array_equal, assert_equal

from saved_models.formats import (
    EVERYWHERE,
    INPUTS,
    check_file,
    check_later_training,
    train_and_save,
)
from saved_models.loading import foreign_ops
from saved_models.plain_process import PlainProcessError

pytestmark = pytest.mark.ranks(2, timeout=300)

GRAPHS = {
    "keras": ["saved_model", "export"],
    "tf_keras": ["saved_model", "export", "keras_saved_model"],
}
FILES = {
    "keras": [*EVERYWHERE, "checkpoint"],
    "tf_keras": [*EVERYWHERE, "checkpoint", "keras_saved_model"],
}


@pytest.fixture(scope="module")
def models(world, plain_process, tmp_path_factory):
    if world.rank == 0:
        plain_process.start()
    return {
        library: train_and_save(
            library, dict.fromkeys(names + FILES[library]), world, tmp_path_factory.mktemp(library)
        )
        for library, names in GRAPHS.items()
    }


def each(table):
    cases = [(library, name) for library, names in table.items() for name in names]
    return pytest.mark.parametrize(("library", "name"), cases)


@each(GRAPHS)
def test_a_saved_graph_serves_the_same(models, plain_process, world, library, name):
    if world.rank == 0:
        folder = models[library].folder / name
        assert foreign_ops(folder) == []
        assert_array_equal(plain_process.ask("serve", folder, INPUTS), models[library].predictions)


@pytest.mark.parametrize("library", GRAPHS)
def test_a_saved_model_keeps_the_optimizer_state(models, plain_process, world, library):
    if world.rank == 0:
        state = plain_process.ask("saved_optimizer_state", models[library].folder / "saved_model")
        assert_equal(state, models[library].state)


@each(FILES)
def test_a_file_restores_the_model(models, plain_process, world, library, name):
    if world.rank == 0:
        check_file(models[library], name, plain_process)


def test_tf_keras_reads_the_optimizer_state_of_its_folder_as_weights(models, plain_process, world):
    if world.rank == 0:
        saved = models["tf_keras"]
        folder = str(saved.folder / "keras_saved_model")
        *_, state = plain_process.ask("load_keras", "tf_keras", "load_weights", folder, INPUTS)
        assert_equal(state, saved.state)


@pytest.mark.parametrize("library", GRAPHS)
def test_training_goes_on_after_rank_0_has_saved(models, library):
    check_later_training(models[library])


def test_the_plain_process_cannot_import_hvdlib(plain_process, world):
    if world.rank == 0:
        with pytest.raises(PlainProcessError, match="ModuleNotFoundError"):
            plain_process.ask("import_module", "hvdlib.keras")
