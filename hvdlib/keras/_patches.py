"""Every private API of Keras that hvdlib uses, and every patch that it makes.

A release that lacks one of them gets an error that names it. docs/keras.md lists them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from hvdlib.keras._version import is_tf_keras, keras_of

F = TypeVar("F", bound=Callable[..., Any])
# Runs in place of a function. It gets that function, and then the arguments of the call.
Hook = Callable[..., Any]


def private(owner: Any, name: str, library: Any = None) -> Any:
    """An attribute that Keras does not promise to keep."""
    try:
        return getattr(owner, name)
    except AttributeError:
        library = library or keras_of(owner)
        cls = owner if isinstance(owner, type) else type(owner)
        raise NotImplementedError(
            f"hvdlib relies on {cls.__name__}.{name}, which {library.__name__} "
            f"{library.__version__} does not have"
        ) from None


def unconverted(function: F) -> F:
    """As AutoGraph's `do_not_convert`, which would import TensorFlow. It only saves time."""
    vars(function)["autograph_info__"] = None
    return function


def _patch(owner: Any, name: str, hook: Hook, library: Any) -> None:
    """Of a class or a module. Doing it again with the same hook has no effect."""
    plain = private(owner, name, library)
    if getattr(plain, "hook", None) is hook:
        return

    @unconverted
    @functools.wraps(plain)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return hook(plain, *args, **kwargs)

    vars(patched)["hook"] = hook
    setattr(owner, name, patched)


def patch_from_config(cls: Any, hook: Hook) -> None:
    """Loading, cloning and copying all go through it. `hook` also gets the class."""
    plain = cls.from_config.__func__

    @functools.wraps(plain)
    def from_config(*args: Any, **kwargs: Any) -> Any:
        return hook(plain, *args, **kwargs)

    cls.from_config = classmethod(from_config)


# Optimizers


def patch_optimizer(optimizer: Any, hooks: Mapping[str, Hook]) -> None:
    """Only this instance. Its class stays what it was, so every format saves a plain optimizer."""
    for name, hook in hooks.items():
        plain = private(type(optimizer), name, keras_of(optimizer))
        # Past __setattr__, which would track it as state.
        vars(optimizer)[name] = functools.partial(hook, plain, optimizer)


def patch_tracked_children(optimizer: Any, hook: Hook) -> None:
    """The method that tells TensorFlow which variables to save with this instance."""
    patch_optimizer(optimizer, {"_trackable_children": hook})


def patch_loss_scaling(library: Any, hook: Hook) -> None:
    """The method with which every `LossScaleOptimizer` applies gradients."""
    if library.__name__ == "tf_keras":
        for cls in library.mixed_precision.LossScaleOptimizer.__subclasses__():
            _patch(cls, "apply_gradients", hook, library)
    else:
        _patch(library.optimizers.LossScaleOptimizer, "apply", hook, library)


def built_variables(optimizer: Any) -> Any:
    """Those that an optimizer of Keras 3 was built for."""
    return private(optimizer, "_trainable_variables")


def has_index(optimizer: Any) -> bool:
    """Whether an optimizer of tf-keras, but no legacy one, has been built."""
    return hasattr(optimizer, "_index_dict")


def given_learning_rate(optimizer: Any) -> Any:
    """Of the same. If it is a schedule, the public attribute has only its last value."""
    return private(optimizer, "_learning_rate")


def loss_scale_variables(optimizer: Any) -> list[Any]:
    """Of a dynamic `LossScaleOptimizer` of tf-keras."""
    scale = private(optimizer, "_loss_scale")
    return [private(scale, name) for name in ("current_loss_scale", "counter")]


def slot_index(optimizer: Any, weight: Any) -> tuple[Mapping[Any, int], Any]:
    """The position of each weight in the optimizer's lists of slots, and this weight's key."""
    table = "_index_dict" if is_tf_keras(optimizer) else "_trainable_variables_indices"
    return private(optimizer, table), private(optimizer, "_var_key")(weight)


def possible_slots(optimizer: Any) -> list[Any]:
    """Its attributes, but for the lists of all its variables and of the weights."""
    others = ("_variables", "_trainable_variables")
    return [value for name, value in attributes_of(optimizer).items() if name not in others]


def momentums(optimizer: Any) -> Any:
    """Of SGD or RMSprop."""
    is_sgd = isinstance(optimizer, keras_of(optimizer).optimizers.SGD)
    return private(optimizer, "momentums" if is_sgd else "_momentums")


def build_legacy(optimizer: Any, variables: list[Any]) -> None:
    private(optimizer, "_create_all_weights")(variables)


def legacy_hyperparameters(optimizer: Any) -> list[Any]:
    return [value for _, value in sorted(private(optimizer, "_hyper").items())]


def rename_optimizer(optimizer: Any, is_legacy: bool, rename: Callable[[str], str]) -> None:
    attribute = "_name" if is_legacy else "name"
    if isinstance(name := getattr(optimizer, attribute, None), str):
        setattr(optimizer, attribute, rename(name))


# Layers and models


def attributes_of(thing: Any) -> dict[str, Any]:
    """Without those in which TensorFlow tracks the others."""
    return {name: value for name, value in vars(thing).items() if not name.startswith("_self_")}


def layers_of(model: Any) -> list[Any]:
    """Itself, and the layers in it at any depth."""
    return list(private(model, "_flatten_layers")())


def require_moments(library: Any) -> None:
    """`SyncBatchNormalization` overrides this method."""
    private(library.layers.BatchNormalization, "_moments", library)


def training_value(layer: Any, training: Any) -> Any:
    """What a BatchNormalization of tf-keras makes of its argument `training`."""
    return private(layer, "_get_training_value")(training)


def idf_weights(layer: Any) -> Any:
    """Of a lookup or a TextVectorization layer, or None."""
    return getattr(getattr(layer, "_lookup_layer", layer), "idf_weights_const", None)


def has_value(weight: Any) -> bool:
    """Keras 3 builds inner layers in a symbolic call, and initialises their weights after it."""
    return getattr(weight, "_value", weight) is not None


@contextmanager
def observing_builds(library: Any, observer: Callable[[list[Any]], None]) -> Iterator[None]:
    """`observer` is called with each weight that is added, and with none after each build."""
    cls = library.layers.Layer
    add_weight, maybe_build = cls.add_weight, private(cls, "_maybe_build", library)

    def add_and_report(layer: Any, *args: Any, **kwargs: Any) -> Any:
        observer([weight := add_weight(layer, *args, **kwargs)])
        return weight

    def build_and_report(layer: Any, *args: Any, **kwargs: Any) -> None:
        maybe_build(layer, *args, **kwargs)
        observer([])

    cls.add_weight, cls._maybe_build = add_and_report, build_and_report
    try:
        yield
    finally:
        cls.add_weight, cls._maybe_build = add_weight, maybe_build


def patch_auto_jit_compile(library: Any, hook: Hook) -> None:
    """The method with which a model of Keras 3 decides what `jit_compile="auto"` means."""
    _patch(library.Model, "_resolve_auto_jit_compile", hook, library)


def patch_saving(library: Any, hook: Hook) -> None:
    """The functions with which Keras 3 opens and writes the file of a model or its weights."""
    from keras.src.legacy.saving import legacy_h5_format
    from keras.src.saving import saving_lib

    _patch(saving_lib, "save_model", hook, library)
    _patch(saving_lib, "save_weights_only", hook, library)
    _patch(legacy_h5_format, "save_model_to_hdf5", hook, library)


# Losses


def patch_losses(library: Any, call: Hook, reduce: Hook) -> None:
    """`Loss.__call__`, and the function within it that gets the entries and their final mask."""
    if library.__name__ == "tf_keras":
        from tf_keras.src.utils import losses_utils

        _patch(losses_utils, "apply_valid_mask", reduce, library)
    else:
        from keras.src.losses import loss

        _patch(loss, "reduce_weighted_values", reduce, library)
    _patch(library.losses.Loss, "__call__", call, library)


def patch_training_loss(library: Any, hook: Hook) -> None:
    """The loss of Keras's own train step.

    `hook` gets a function that computes it, the model, its outputs and the sample weights.
    """

    def compute_loss(
        plain: Any,
        model: Any,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        compute = functools.partial(plain, model, x, y, y_pred, sample_weight, training)
        return hook(compute, model, y_pred, sample_weight) if training else compute()

    def train_step(plain: Any, model: Any, data: Any) -> Any:
        # tf-keras has only the public compute_loss, which custom loops and test_step call too.
        if "compute_loss" in vars(model):
            return plain(model, data)
        public = model.compute_loss

        def hooked(x: Any, y: Any, y_pred: Any, sample_weight: Any) -> Any:
            compute = functools.partial(public, x, y, y_pred, sample_weight)
            return hook(compute, model, y_pred, sample_weight)

        vars(model)["compute_loss"] = hooked
        try:
            return plain(model, data)
        finally:
            del vars(model)["compute_loss"]

    if library.__name__ == "tf_keras":
        _patch(library.Model, "train_step", train_step, library)
    else:
        _patch(library.Model, "_compute_loss", compute_loss, library)


def has_unweighted_loss(model: Any) -> bool:
    """Whether it was compiled with a loss, and without `loss_weights`."""
    compiled = model.compiled_loss if is_tf_keras(model) else private(model, "_compile_loss")
    return compiled is not None and private(compiled, "_user_loss_weights") is None


# Callbacks


def patch_train_begin(library: Any, hook: Hook) -> None:
    _patch(library.callbacks.CallbackList, "on_train_begin", hook, library)


def patch_callback_list(
    callbacks: Any,
    end: Hook | None = None,
    batch_end: Hook | None = None,
    any_batch: Hook | None = None,
) -> None:
    """Only this instance, whose earlier hooks go. `any_batch` is for the fit of a v1 graph, which
    calls one method around every batch, with the mode and the stage."""
    hooks = {"on_train_end": end, "on_train_batch_end": batch_end, "_call_batch_hook": any_batch}
    for name, hook in hooks.items():
        vars(callbacks).pop(name, None)
        if hook is not None:
            vars(callbacks)[name] = functools.partial(hook, private(callbacks, name))


# The v1 graphs of tf-keras


def keras_session(library: Any) -> Any:
    return private(library.src.backend, "get_session", library)()


def initialise_in_session(library: Any, variable: Any) -> None:
    library.__internal__.backend.track_variable(variable)
