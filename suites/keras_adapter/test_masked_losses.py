"""A masked loss is a mean over the valid entries, of which the ranks have unequal numbers."""

from functools import partial

import numpy as np
import pytest

from keras_adapter.training import randomise

pytestmark = pytest.mark.ranks(2)
only = pytest.mark.variants

# Rank 0 has the first two rows, or three; 0 is padding.
TOKENS = np.array([[1, 0, 0], [2, 0, 0], [3, 1, 2], [2, 3, 0]])
LABELS = np.array([[1, 2, 0], [2, 1, 1], [0, 0, 2], [0, 0, 0]])


def tagger(keras, mask_zero, heads, ragged=False):
    tokens = keras.Input([None], dtype="int64", **({"ragged": True} if ragged else {}))
    hidden = keras.layers.Embedding(4, 3, mask_zero=mask_zero)(tokens)
    head = [keras.layers.Dense(3, kernel_regularizer="l2")(hidden) for _ in range(heads)]
    return randomise(keras.Model(tokens, head if heads > 1 else head[0]), 0)


def losses(keras, kind):
    entropy = partial(keras.losses.SparseCategoricalCrossentropy, from_logits=True)
    if kind == "mean_with_sample_weight":
        return entropy(reduction=kind)
    function = partial(keras.losses.sparse_categorical_crossentropy, from_logits=True)
    whole = entropy()
    return {
        "plain": entropy(),
        "ignore_class": entropy(ignore_class=0),
        "function": lambda *pair: function(*pair, ignore_class=0),
        "nested": lambda *pair: function(*pair) + whole(*pair),
        "two": [entropy(ignore_class=0), entropy(ignore_class=1)],
    }[kind]


def case(loss, mask_zero, cut=2, variants=("torch",), **options):
    name = "-".join([loss, f"mask_zero={mask_zero}", f"cut={cut}", *options])
    return pytest.param(loss, mask_zero, cut, options, id=name, marks=only(*variants))


EVERY = ("tensorflow", "torch", "tf_keras")


@pytest.mark.parametrize(
    ("loss", "mask_zero", "cut", "options"),
    [
        case("plain", True, variants=EVERY),
        case("plain", True, cut=3, variants=EVERY),
        case("ignore_class", False),
        case("ignore_class", True),
        case("ignore_class", False, cut=3),  # Rank 1 has no valid entry.
        case("mean_with_sample_weight", True, cut=3),
        case("function", False),
        case("nested", True),
        case("two", False, variants=EVERY, loss_weights=[2.0, 0.5]),
    ],
)
def test_the_gradient_is_the_joined_batchs(
    trainer, hvd, keras, world, loss, mask_zero, cut, options
):
    def train(optimizer, rows):
        model = tagger(keras, mask_zero, 2 if loss == "two" else 1)
        model.compile(optimizer, losses(keras, loss), **options)
        labels = [LABELS[rows]] * 2 if loss == "two" else LABELS[rows]
        return model, model.train_on_batch(TOKENS[rows], labels)

    own, sgd = np.split(np.arange(4), [cut])[world.rank], keras.optimizers.SGD
    model, logged = train(hvd.DistributedOptimizer(sgd(0.5)), own)
    trainer.check(model, train(sgd(0.5), np.arange(4))[0])
    np.testing.assert_allclose(logged, train(sgd(0.5), own)[1], rtol=1e-5)


@pytest.mark.parametrize("kind", ["all padding", pytest.param("ragged", marks=only("tf_keras"))])
def test_rows_of_any_length(trainer, hvd, keras, world, kind):
    """Rank 1 has nothing but padding, or fewer entries in a ragged tensor."""

    def train(optimizer, rows):
        model = tagger(keras, kind != "ragged", 1, ragged=kind == "ragged")
        model.compile(optimizer, losses(keras, "plain"))
        batch = [(part * [[1], [1], [0], [0]])[rows] for part in (TOKENS, LABELS)]
        if kind == "ragged":
            import tensorflow as tf

            batch = [tf.RaggedTensor.from_tensor(p, np.array([3, 2, 1, 1])[rows]) for p in batch]
        model.train_on_batch(*batch)
        return model

    own, sgd = np.split(np.arange(4), 2)[world.rank], keras.optimizers.SGD
    trainer.check(train(hvd.DistributedOptimizer(sgd(0.5)), own), train(sgd(0.5), np.arange(4)))


@only("torch")
def test_with_sample_weights(trainer, hvd, keras, world):
    def train(optimizer, rows):
        model = tagger(keras, True, 1)
        model.compile(optimizer, losses(keras, "plain"))
        model.train_on_batch(TOKENS[rows], LABELS[rows], sample_weight=1.0 + LABELS[rows])
        return model

    own, sgd = np.split(np.arange(4), 2)[world.rank], keras.optimizers.SGD
    trainer.check(train(hvd.DistributedOptimizer(sgd(0.5)), own), train(sgd(0.5), np.arange(4)))


@only("torch")
def test_one_rank_may_evaluate_alone(trainer, hvd, keras, world):
    model = tagger(keras, True, 1)
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)), losses(keras, "plain"))
    trained = model.train_on_batch(TOKENS, LABELS)
    if world.rank == 0:
        assert model.evaluate(TOKENS, LABELS, verbose=0) == pytest.approx(trained)


@only("torch")
def test_under_torch_compile(hvd, keras, world):
    """Only the loss is compiled, since Dynamo takes half a minute to trace a whole step."""
    import torch

    model = tagger(keras, False, 1)
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), losses(keras, "ignore_class"))
    model.test_on_batch(TOKENS, LABELS)  # builds the loss, as fit does before it compiles
    labels = torch.as_tensor(np.split(LABELS, 2)[world.rank])
    outputs = torch.full([2, 3, 3], 1 / 3, requires_grad=True)
    torch.compile(model._compute_loss, backend="eager")(None, labels, outputs).backward()
    [own] = torch.autograd.grad(losses(keras, "ignore_class")(labels, outputs), outputs)
    torch.testing.assert_close(outputs.grad, own * [5 / 3, 1 / 3][world.rank])
