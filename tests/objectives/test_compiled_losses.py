"""Any compiled loss and metric gives stock `fit`'s weights and logs, through both interfaces."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses

import tfga
from tests.compiled_models import (
    COUNT,
    INTERFACES,
    assert_matches_stock_fit,
    create_sgd,
    train_compiled,
)
from tests.markers import distributed, on, requires_keras_3
from tests.reference import assert_all_close

pytestmark = requires_keras_3

RNG = np.random.default_rng(0)
X = RNG.normal(size=(COUNT, 6, 4)).astype("float32")
LENGTHS = np.array([0, 0, 0, 6, *RNG.integers(1, 7, COUNT - 4)])  # One micro-batch has no label.
IS_TOKEN = np.arange(6) < LENGTHS[:, None]
TAGS = RNG.integers(1, 5, (COUNT, 6)) * IS_TOKEN
CLASSES = RNG.integers(0, 3, COUNT)
ONE_HOT = np.eye(3, dtype="float32")[CLASSES]
WEIGHTS = RNG.uniform(0.2, 2, COUNT).astype("float32")

LOSS_NAMES = sorted(
    name
    for name, cls in vars(losses).items()
    if isinstance(cls, type) and issubclass(cls, losses.Loss) and not name.startswith("Loss")
)


def create_head(name, inputs):
    """An output that suits the loss `name`, and its labels."""
    if name == "CTC":
        return layers.Dense(5)(inputs), np.stack([CLASSES + 1, (CLASSES + 1) % 3 + 1], 1)
    activation = "sigmoid" if name in ("Dice", "Tversky") or "Binary" in name else "softmax"
    outputs = layers.Dense(3, activation)(layers.Flatten()(inputs))
    if name == "Circle":
        return layers.UnitNormalization()(outputs), CLASSES
    is_sparse = "Sparse" in name or name == "CategoricalGeneralizedCrossEntropy"
    return outputs, CLASSES if is_sparse else ONE_HOT + 0.5 * ("Percentage" in name)


def assert_losses_match(strategy, interface, names):
    def build_heads():
        inputs = keras.Input(X.shape[1:])
        hidden = layers.Dense(4, "tanh", kernel_regularizer="l2", name="hidden")(inputs)
        outputs, labels = zip(*(create_head(name, hidden) for name in names), strict=True)
        return inputs, dict(zip(names, outputs, strict=True)), dict(zip(names, labels, strict=True))

    def build_model():
        inputs, outputs, _ = build_heads()
        model = keras.Model(inputs, outputs)
        options = {"Circle": {"gamma": 4}}
        model.compile(
            create_sgd(),
            {name: getattr(losses, name)(**options.get(name, {})) for name in names},
            {name: 0.01 if "Percentage" in name else 0.3 for name in names},
            {name: [keras.metrics.AUC(name="auc")] for name in names if name == "Dice"},
        )
        return model

    assert_matches_stock_fit(strategy, interface, build_model, (X, build_heads()[2]))


@distributed
@on(1, 2, "workers")
@pytest.mark.parametrize("interface", INTERFACES)
def test_every_built_in_loss_matches_stock_fit(strategy, interface):
    """As the heads of one model, whose logs have each one's value."""
    assert_losses_match(strategy, interface, LOSS_NAMES)


def compute_token_losses(labels, logits):
    return losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)


def get_mask(labels):
    return tf.cast(labels != 0, tf.float32)


def compute_masked_mean(labels, logits):
    mask = get_mask(labels)
    return tf.reduce_sum(compute_token_losses(labels, logits) * mask) / tf.reduce_sum(mask)


def compute_guarded_means(labels, logits):
    total = tf.reduce_sum(compute_token_losses(labels, logits) * get_mask(labels))
    count = tf.reduce_sum(get_mask(labels))
    return total / (count + 1e-7) + total / tf.maximum(count, 1.0) / 2


def compute_selected_mean(labels, logits):
    return tf.reduce_mean(tf.boolean_mask(compute_token_losses(labels, logits), labels != 0))


def compute_masked_accuracy(labels, logits):
    is_correct = tf.cast(tf.argmax(logits, -1) == tf.cast(labels, tf.int64), tf.float32)
    return tf.reduce_sum(is_correct * get_mask(labels)) / tf.reduce_sum(get_mask(labels))


def compute_centered_loss(labels, logits):
    targets = tf.cast(labels, tf.float32)[..., None]
    return tf.reduce_mean(tf.abs(logits - tf.reduce_mean(logits, 0) - targets), [1, 2])


def compute_reordered_loss(labels, logits):
    """No op shows that it compares examples, so only the start-up check can."""
    rows = tf.range(tf.shape(logits)[0])
    others = tf.gather(logits, tf.math.floormod(rows + 1, tf.shape(logits)[0:1]))
    return tf.reduce_mean(tf.abs(logits - others / 2 - labels[..., None]), [1, 2])


IGNORING = losses.SparseCategoricalCrossentropy(True, ignore_class=0)
# By name: a loss, and whether it needs the whole batch's outputs.
TOKEN_LOSSES = {
    "scalar": (lambda y, logits: keras.ops.mean(compute_token_losses(y, logits)), False),
    "own_divisor": (compute_masked_mean, False),
    "nested_ignore_class": (lambda y, logits: IGNORING(y, logits), False),
    "guarded_divisors": (compute_guarded_means, False),
    "boolean_mask": (compute_selected_mean, False),
    "sum": (losses.SparseCategoricalCrossentropy(True, reduction="sum"), False),
    "root": (lambda y, logits: tf.sqrt(tf.reduce_mean(compute_token_losses(y, logits))), True),
    "centered": (compute_centered_loss, True),
    "reordered": (compute_reordered_loss, True),
}


def build_tagger(loss, *hidden_layers, **options):
    model = keras.Sequential([keras.Input([6, 4]), *hidden_layers, layers.Dense(5)])
    rate = 0.01 if getattr(loss, "reduction", None) in ("sum", "none") else 0.1
    model.compile(keras.optimizers.SGD(rate, momentum=0.5), loss, **options)
    return model


@pytest.mark.parametrize("name", TOKEN_LOSSES)
def test_a_loss_is_cached_only_if_it_is_not_a_sum_over_a_divisor(strategy, name):
    loss, is_cached = TOKEN_LOSSES[name]
    model = assert_matches_stock_fit(strategy, "fit", lambda: build_tagger(loss), (X, TAGS))
    assert model.train_function.runner.computation.has_first_pass == is_cached


@on(1, 2, "workers")
@distributed
@pytest.mark.parametrize("interface", INTERFACES)
def test_scalar_losses_and_metrics_with_their_own_divisors_match_stock_fit(strategy, interface):
    names = "scalar", "own_divisor", "nested_ignore_class"

    def build_model():
        inputs = keras.Input([6, 4])
        model = keras.Model(inputs, {name: layers.Dense(5)(inputs) for name in names})
        model.compile(
            create_sgd(),
            {name: TOKEN_LOSSES[name][0] for name in names},
            metrics={"scalar": [compute_masked_accuracy, compute_centered_loss]},
        )
        return model

    assert_matches_stock_fit(strategy, interface, build_model, (X, dict.fromkeys(names, TAGS)))


def test_an_unreduced_loss_matches_stock_fit(strategy):
    loss = losses.MeanSquaredError("none")

    def build_model():
        return build_tagger(loss, layers.Flatten())

    assert_matches_stock_fit(strategy, "fit", build_model, (X, X[:, 0, :1]))


@on(1, 2)
@distributed
@pytest.mark.parametrize("interface", INTERFACES)
def test_stateful_and_vector_metrics_match_stock_fit_under_xla(strategy, interface):
    def build_model():
        hidden = layers.Dense(4, "tanh", activity_regularizer="l2")
        model = keras.Sequential([keras.Input([6, 4]), layers.Flatten(), hidden])
        model.add(layers.Dense(3, "softmax"))
        metrics = [keras.metrics.F1Score(name="f1"), keras.metrics.R2Score(name="r2"), "accuracy"]
        weighted = [keras.metrics.AUC(name="auc"), keras.metrics.TruePositives(name="positives")]
        model.compile(create_sgd(), "crossentropy", None, metrics, weighted)
        return model

    tuning = tfga.Tuning(jit_compile=True)
    model = assert_matches_stock_fit(
        strategy, interface, build_model, (X, ONE_HOT, WEIGHTS), tuning=tuning
    )
    if interface == "fit":  # Sample weights do not couple the examples.
        assert not model.train_function.runner.computation.has_first_pass


@pytest.mark.parametrize("name", ["scalar", "own_divisor", "root"])
def test_divisors_are_found_under_xla(strategy, name):
    def compute_loss(labels, logits):
        count = tf.cast(tf.shape(labels)[0], tf.float32)
        return TOKEN_LOSSES[name][0](labels, logits) + tf.reduce_sum(logits**2) / count / 50

    model = assert_matches_stock_fit(
        strategy,
        "fit",
        lambda: build_tagger(compute_loss),
        (X, TAGS),
        tuning=tfga.Tuning(jit_compile=True),
        validates=False,
    )
    runner = model.train_function.runner
    assert runner.config.get_xla_config()
    assert runner.computation.has_first_pass == TOKEN_LOSSES[name][1]


@pytest.mark.parametrize("activation", ["softmax", tf.nn.softmax])
def test_cross_entropy_still_reaches_the_logits_of_a_saturated_softmax(strategy, activation):
    def build_model():
        model = keras.Sequential([keras.Input([6, 4]), layers.Dense(5, activation)])
        model.compile(keras.optimizers.SGD(1e-4), "sparse_categorical_crossentropy")
        return model

    assert_matches_stock_fit(strategy, "fit", build_model, (30 * X, TAGS), validates=False)


class AddMaskedMean(layers.Layer):
    def call(self, inputs):
        mask = tf.cast(inputs[..., 0] > 0.3, tf.float32)
        self.add_loss(tf.reduce_sum(inputs[..., 1] ** 2 * mask) / (tf.reduce_sum(mask) + 1e-8))
        return inputs


@pytest.mark.parametrize("interface", INTERFACES)
def test_an_added_loss_is_weighted_by_its_own_divisor(strategy, interface):
    def build_model():
        return build_tagger(IGNORING, layers.Dense(4), AddMaskedMean())

    assert_matches_stock_fit(strategy, interface, build_model, (X, TAGS))


def test_a_batch_with_no_label_still_applies_penalties_and_momentum(strategy):
    def build_model():
        return build_tagger(IGNORING, layers.Dense(4, kernel_regularizer="l2"))

    tags = TAGS * (np.arange(COUNT) < 10)[:, None]
    assert_matches_stock_fit(strategy, "fit", build_model, (X, tags))


class ContrastiveModel(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        embeddings = self.layers[-1](y_pred)[:, 0]  # A layer that the loss itself calls.
        logits = tf.matmul(embeddings, embeddings, transpose_b=True)
        loss = losses.SparseCategoricalCrossentropy(True)(tf.range(tf.shape(logits)[0]), logits)
        return loss + super().compute_loss(x, y, y_pred)


@on(1, 2)
def test_a_compute_loss_that_compares_examples_is_cached(strategy):
    def build_model():
        dense = layers.Dense(4, kernel_regularizer="l2")
        model = ContrastiveModel([keras.Input([6, 4]), dense])
        model.compile(create_sgd(), "mse")
        return model

    assert_matches_stock_fit(strategy, "fit", build_model, (X, X / 2))


@on(1, 2)
def test_a_coupled_loss_takes_batches_of_different_lengths(strategy):
    batches = [(X[:9, :4], IS_TOKEN[:9, :4, None] * 1.0), (X[9:10], IS_TOKEN[9:10, :, None] * 1.0)]
    signature = tf.TensorSpec([None, None, 4]), tf.TensorSpec([None, None, 1])
    dataset = tf.data.Dataset.from_generator(lambda: batches, output_signature=signature)

    def build_model():
        keras.utils.set_random_seed(1)
        model = keras.Sequential([keras.Input([None, 4]), layers.Dense(1, "sigmoid")])
        model.compile(create_sgd(), losses.Dice())
        return model

    with strategy.scope():
        model = tfga.prepare(build_model(), 2)
    expected = build_model()
    for trained in (model, expected):
        trained.fit(dataset, epochs=2, verbose=0, shuffle=False)
    assert_all_close(model, expected)


class LargestError(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="largest")
        self.error = self.add_variable((), "zeros")

    def update_state(self, labels, logits, sample_weight=None):
        self.error.assign(tf.maximum(self.error, tf.reduce_max(logits)))

    def result(self):
        return self.error


@pytest.mark.parametrize("interface", INTERFACES)
def test_a_metric_that_does_not_add_stops_before_training(interface):
    model = build_tagger(IGNORING, metrics=[LargestError()])
    before = model.get_weights()
    with pytest.raises(tfga.InputError, match="'largest' does not add"):
        train_compiled(interface, model, (X, TAGS))
    assert_all_close(model, before, 0)
