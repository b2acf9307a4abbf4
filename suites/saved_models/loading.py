"""What a user without hvdlib does with a saved model. A `PlainProcess` runs these functions."""

import importlib
import re
from pathlib import Path

import numpy as np


def import_module(name):
    importlib.import_module(name)


def read_saved_model(folder):
    from google.protobuf import text_format
    from tensorflow.core.protobuf import saved_model_pb2

    binary, model = Path(folder, "saved_model.pb"), saved_model_pb2.SavedModel()
    if binary.exists():
        return model.FromString(binary.read_bytes())
    return text_format.Parse(binary.with_suffix(".pbtxt").read_text(), model)


def foreign_ops(folder):
    """The kinds of op, in any function or in the list of ops, that tie a model to its maker."""
    ops = set()
    for meta_graph in read_saved_model(folder).meta_graphs:
        graph = meta_graph.graph_def
        for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
            ops.update(node.op for node in nodes)
        ops.update(op.name for op in meta_graph.meta_info_def.stripped_op_list.op)
    return sorted(op for op in ops if re.search("Hvdlib|Horovod|PyFunc", op))


def serve(folder, inputs):
    import tensorflow as tf

    model = tf.saved_model.load(str(folder))
    (output,) = model.signatures["serving_default"](tf.constant(inputs)).values()
    return output.numpy()


def call_in_turn(folder, *calls):
    """Each call is the name of one of the saved object's functions, and its argument."""
    import tensorflow as tf

    model = tf.saved_model.load(str(folder))
    return [np.array(getattr(model, name)(tf.constant(inputs))) for name, inputs in calls]


def build(keras, normalisation):
    """The architecture, which the formats that hold only weights need again."""
    inputs = keras.Input([3], name="inputs")
    hidden = normalisation(name="normalisation")(keras.layers.Dense(4, name="hidden")(inputs))
    return keras.Model(inputs, keras.layers.Dense(2, name="head")(hidden), name="model")


def to_array(value):
    if hasattr(value, "detach"):
        return value.detach().numpy().copy()
    return to_array(value.value) if hasattr(value, "path") else np.array(value.numpy())


def predict(model, inputs):
    return to_array(model(inputs, training=False))


def _plain(keras):
    model = build(keras, keras.layers.BatchNormalization)
    model.compile(keras.optimizers.Adam(), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def load_keras(library, way, path, inputs):
    """Returns the predictions, the weights and the optimizer's variables."""
    keras = importlib.import_module(library)
    if way == "load_model":
        # Keras 3 cannot read back the loss that it writes to an HDF5 file, with or without hvdlib.
        model = keras.models.load_model(path, custom_objects={"mse": keras.losses.MeanSquaredError})
    elif way == "load_weights":
        (model := _plain(keras)).load_weights(path)
    elif way == "Checkpoint":
        import tensorflow as tf

        model = _plain(keras)
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(path).assert_consumed()
    else:
        import torch

        (model := _plain(keras)).load_state_dict(torch.load(path))
    groups = model.weights, model.optimizer.variables
    return predict(model, inputs), *([to_array(v) for v in group] for group in groups)


def saved_optimizer_state(folder):
    import tensorflow as tf

    return [v.numpy() for v in tf.saved_model.load(str(folder)).optimizer._variables]
