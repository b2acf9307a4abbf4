"""Files are those of a plain model, and `load_model` resumes distributed training from them."""

import contextlib
import json
import zipfile

import pytest

from keras_adapter.training import assert_close, state
from saved_models.formats import EVERYWHERE, check_file, check_later_training, train_and_save
from saved_models.plain_process import PlainProcess

pytestmark = [pytest.mark.ranks(2), pytest.mark.filterwarnings("ignore:You are saving your model")]
only = pytest.mark.variants


def save_on_root(model, world, name, **options):
    path = str(world.tmp_path / name)
    if world.rank == 0:
        model.save(path, **options)
    world.barrier()
    return path


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("model.keras", "current"),
        ("model.h5", "current"),
        pytest.param("model.h5", "legacy", marks=only("tf_keras")),
        pytest.param("saved_model", "current", marks=only("tf_keras")),
    ],
)
def test_resuming(trainer, hvd, keras, world, name, kind):
    adam = (keras.optimizers.legacy if kind == "legacy" else keras.optimizers).Adam
    norm, data = keras.layers.BatchNormalization, trainer.data(steps=3)
    bare = {"center": False, "scale": False}
    # The second layer is frozen, so that it need not be synchronised.
    model = trainer.model(hvd.SyncBatchNormalization(**bare), norm(trainable=False))
    model.compile(hvd.DistributedOptimizer(adam(0.05)), keras.losses.MeanSquaredError())
    trainer.loop(model, model.optimizer, [part[:1] for part in data])
    # Keras does not read the traces of its own layers.
    path = save_on_root(model, world, name, **({} if "." in name else {"save_traces": False}))

    resumed = hvd.load_model(path, legacy_opts=kind == "legacy")
    assert [type(layer) for layer in resumed.layers[2:4]] == [hvd.SyncBatchNormalization, norm]
    resumed.run_eagerly = name != "model.keras"
    trainer.fit(resumed, [part[1:] for part in data])
    reference = trainer.model(norm(**bare), norm(trainable=False))
    trainer.check(resumed, trainer.reference(reference, adam(0.05), data), 1e-4)


@only("torch")
def test_every_format_loads_without_hvdlib(world):
    """The suite of saved models does this for the variants that run on TensorFlow."""
    names = [*EVERYWHERE, "state_dict.pt"]
    with contextlib.closing(PlainProcess("keras", hidden=["tensorflow"])) as plain_process:
        if world.rank == 0:
            plain_process.start()
        saved = train_and_save("keras", names, world, world.tmp_path)
        check_later_training(saved)
        for name in names if world.rank == 0 else ():
            check_file(saved, name, plain_process)


def test_the_file_names_nothing_of_hvdlib_and_holds_no_extra_state(trainer, hvd, keras, world):
    model = trainer.model(hvd.SyncBatchNormalization())
    optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(), backward_passes_per_step=2)
    trainer.train(model, optimizer, trainer.data(steps=3), run_eagerly=True)
    path = save_on_root(model, world, "model.keras")
    with zipfile.ZipFile(path) as archive:
        config = archive.read("config.json").decode()
    assert "hvdlib" not in config
    assert "Sync" not in config
    assert json.loads(config)["compile_config"]["optimizer"]["class_name"] == "Adam"
    plain = keras.models.load_model(path).optimizer
    assert not hasattr(plain, "register_local_var")
    assert_close(state(plain), state(optimizer), 0)


@only("tensorflow", "torch")
def test_options_and_custom_optimizers(trainer, hvd, keras, world):
    class Custom(keras.optimizers.SGD):
        pass

    data, model = trainer.data(), trainer.model()
    model.compile(hvd.DistributedOptimizer(Custom(0.1)), "mse")
    model.optimizer.build(model.trainable_weights)
    path = save_on_root(model, world, "model.keras")
    resumed = hvd.load_model(
        path, [Custom], backward_passes_per_step=2, average_aggregated_gradients=True
    )
    assert type(resumed.optimizer) is Custom
    trainer.fit(resumed, data)
    trainer.check(resumed, trainer.reference(trainer.model(), Custom(0.1), data, window=2))


@pytest.mark.parametrize(
    "name", ["model.keras", "model.h5", pytest.param("saved_model", marks=only("tf_keras"))]
)
def test_the_options_that_decide_the_result_come_back(trainer, hvd, keras, world, name):
    data, model, sgd = trainer.data(), trainer.model(), keras.optimizers.SGD
    options = {"op": hvd.Sum, "backward_passes_per_step": 2, "average_aggregated_gradients": True}
    model.compile(hvd.DistributedOptimizer(sgd(0.05), **options), keras.losses.MeanSquaredError())
    model.optimizer.build(model.trainable_weights)
    path = save_on_root(model, world, name, **({} if "." in name else {"save_traces": False}))
    resumed = hvd.load_model(path)
    assert resumed.optimizer.name == model.optimizer.name
    trainer.loop(resumed, resumed.optimizer, data)
    trainer.check(resumed, trainer.reference(trainer.model(), sgd(0.1), data, window=2))


def test_a_process_set_and_local_variables_must_be_given_again(trainer, hvd, keras, world):
    alone, model = hvd.add_process_set([0]), trainer.model()
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(), process_set=alone), "mse")
    model.optimizer.register_local_var(model.layers[1])
    model.optimizer.build(model.trainable_weights)
    path = save_on_root(model, world, "model.keras")
    with pytest.raises(ValueError, match="give load_model its process_set"):
        hvd.load_model(path)
    resumed = hvd.load_model(path, process_set=alone)
    with pytest.raises(ValueError, match="give them to register_local_var again"):
        trainer.loop(resumed, resumed.optimizer, trainer.data())
    resumed.optimizer.register_local_var(resumed.layers[1])
    trainer.loop(resumed, resumed.optimizer, trainer.data())


@pytest.mark.usefixtures("mixed_float16")
def test_resuming_with_loss_scaling(trainer, hvd, keras, world):
    x, y = trainer.data()
    y *= 0.1
    y[2, 1] = 1e4
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, 0.9))
    model = trainer.train(trainer.model(), optimizer, (x[:2], y[:2]), run_eagerly=True)
    resumed = hvd.load_model(save_on_root(model, world, "model.keras"))
    for either in (model, resumed):
        trainer.fit(either, (x[2:], y[2:]))
    trainer.check(resumed, model)


def test_warnings_about_what_a_file_lacks(trainer, hvd, world):
    alone = hvd.add_process_set([0])
    model = trainer.model(hvd.SyncBatchNormalization(process_set=alone))
    path = save_on_root(model, world, "model.keras")

    def load(**options):
        with pytest.warns(UserWarning, match="holds no optimizer") as caught:
            layer = hvd.load_model(path, **options).layers[2]
        return layer.process_set, [str(w.message) for w in caught if "ranks [0]" in str(w.message)]

    found, warnings = load()
    assert found is alone
    assert ["this rank normalises alone" in text for text in warnings] == [True] * world.rank
    assert load(process_set=alone) == (alone, [])
    hvd.remove_process_set(alone)
    found, [warning] = load()
    assert found is hvd.global_process_set
    assert "now is over all ranks" in warning


@only("tensorflow", "tf_keras")
def test_a_saved_train_step_that_accumulates(trainer, hvd, keras, tf, world):
    module = tf.Module()
    module.weight = tf.Variable([0.0])
    module.optimizer = hvd.DistributedOptimizer(
        keras.optimizers.SGD(1.0), backward_passes_per_step=2
    )

    @tf.function(input_signature=[tf.TensorSpec([1])])
    def step(gradient):
        module.optimizer.apply_gradients([(gradient, module.weight)])

    module.step = step
    for _ in range(2):
        step([1.0 + world.rank])
    if world.rank == 0:
        tf.saved_model.save(module, str(world.tmp_path))
        loaded = tf.saved_model.load(str(world.tmp_path))
        for _ in range(2):
            loaded.step([5.0])
        assert loaded.weight.numpy() == [-13]
        path = tf.train.Checkpoint(optimizer=module.optimizer).write(str(world.tmp_path / "state"))
        assert not any("accumulator" in name for name, _ in tf.train.list_variables(path))
