"""A model's own `train_step` gives stock `fit`'s result, or stops before any weight changes."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfga
from tests.compiled_models import (
    COUNT,
    INTERFACES,
    assert_matches_stock_fit,
    create_sgd,
    train_compiled,
)
from tests.markers import on, requires_keras_3
from tests.reference import assert_all_close

pytestmark = requires_keras_3

RNG = np.random.default_rng(0)
X = RNG.normal(size=(COUNT, 4)).astype("float32")
LABELS = np.where(np.arange(COUNT) % 5 % 3 == 1, -1, RNG.integers(0, 4, COUNT))


class TwoPartModel(keras.Model):
    def __init__(self, step):
        super().__init__()
        self.body = keras.Sequential([keras.Input([4]), keras.layers.Dense(4, "tanh")])
        self.head = keras.Sequential([keras.Input([4]), keras.layers.Dense(4)])
        self.tracker, self.step, self.built = keras.metrics.Mean(name="tracked"), step, True
        self.head_optimizer = create_sgd()
        self.compile(create_sgd(), keras.losses.SparseCategoricalCrossentropy(True, -1))

    def call(self, x):
        return self.head(self.body(x))

    def train_step(self, data):
        return self.step(self, *data)


def apply_loss(model, tape, loss, transform=list):
    variables = model.trainable_variables
    model.optimizer.apply(transform(tape.gradient(loss, variables)), variables)


def evaluate_several_losses(model, x, y):
    """Two divisors, a teacher outside the tape, clipping, and logs of three kinds."""
    teacher = model(x * 0.9)
    with tf.GradientTape() as tape:
        logits = model(x)
        consistency = tf.nn.compute_average_loss(tf.reduce_sum((logits - teacher) ** 2, -1))
        loss = model.compute_loss(x, y, logits) + model.compute_loss(x, y // 2, model(-x)) / 2
        loss += 5 * consistency
    apply_loss(model, tape, loss, lambda gradients: tf.clip_by_global_norm(gradients, 0.3)[0])
    model.tracker.update_state(loss)
    return {"tracked": tf.exp(model.tracker.result())}


def apply_two_optimizers(model, x, y):
    with tf.GradientTape(persistent=True) as tape:
        logits = model(x)
        body_loss, head_loss = model.compute_loss(x, y, logits), tf.reduce_mean((logits - x) ** 2)
    for optimizer, loss, part in [
        (model.optimizer, body_loss, model.body),
        (model.head_optimizer, head_loss, model.head),
    ]:
        optimizer.apply(tape.gradient(loss, part.trainable_variables), part.trainable_variables)
    return {"body_loss": body_loss, "error": tf.sqrt(head_loss)}


def penalize_input_gradient(model, x, y):
    with tf.GradientTape() as tape:
        with tf.GradientTape() as inner:
            inner.watch(x)
            logits = model(x)
        penalty = tf.reduce_mean(inner.gradient(logits, x) ** 2)
        loss = keras.losses.Dice()(tf.nn.sigmoid(x), tf.nn.sigmoid(logits)) + penalty
    apply_loss(model, tape, loss)
    return {"total": loss}


@on(1, 2, "workers")
@pytest.mark.parametrize("step", [evaluate_several_losses, apply_two_optimizers])
def test_a_custom_step_matches_stock_fit(strategy, step):
    assert_matches_stock_fit(
        strategy, "fit", lambda: TwoPartModel(step), (X, LABELS), validates=False
    )


def test_a_custom_step_may_call_a_coupled_loss_and_an_inner_tape(strategy):
    def build_model():
        return TwoPartModel(penalize_input_gradient)

    assert_matches_stock_fit(strategy, "fit", build_model, (X, LABELS), validates=False)


@on(1, 2, "workers")
def test_the_trainer_runs_a_custom_step(strategy):
    def log_loss(model, x, y):
        evaluate_several_losses(model, x, y)
        return {"loss": model.tracker.result()}

    assert_matches_stock_fit(
        strategy, "trainer", lambda: TwoPartModel(log_loss), (X, LABELS), validates=False
    )


def update_in_turn(model, x, y):
    for optimizer, part in [(model.optimizer, model.body), (model.head_optimizer, model.head)]:
        with tf.GradientTape() as tape:
            loss = model.compute_loss(x, y, model(x))
        optimizer.apply(tape.gradient(loss, part.trainable_variables), part.trainable_variables)
    return {}


def perturb_weights(model, x, y):
    with tf.GradientTape() as tape:
        loss = model.compute_loss(x, y, model(x))
    gradients = tape.gradient(loss, model.trainable_variables)
    model.trainable_variables[0].assign_add(gradients[0] / 100)
    model.optimizer.apply(gradients, model.trainable_variables)
    return {}


def average_weights(model, x, y):
    logs = evaluate_several_losses(model, x, y)
    model.head.weights[1].assign(model.body.weights[1] / 2)
    return logs


def subtract_baseline(model, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - model.tracker.result()) ** 2)
    apply_loss(model, tape, loss)
    return {}


def compare_examples(model, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.reduce_logsumexp(tf.matmul(model(x), x, transpose_b=True), 1))
    apply_loss(model, tape, loss)
    return {}


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (average_weights, "has just updated"),
        (subtract_baseline, "uses a metric's result"),
        (perturb_weights, "uses its gradients for more"),
        (compare_examples, "combines several examples"),
    ],
)
def test_a_step_that_cannot_be_split_stops(interface, step, message):
    model = TwoPartModel(step)
    before = model.get_weights()
    with pytest.raises(tfga.InputError, match=message):
        train_compiled(interface, model, (X, LABELS), validates=False)
    assert_all_close(model, before, 0)


def test_only_fit_takes_several_optimizers_and_only_if_they_step_at_once():
    with pytest.raises(tfga.InputError, match="has just updated"):
        train_compiled("fit", TwoPartModel(update_in_turn), (X, LABELS), validates=False)
    with pytest.raises(tfga.InputError, match="For several, use `prepare`"):
        train_compiled("trainer", TwoPartModel(apply_two_optimizers), (X, LABELS), validates=False)


def test_such_a_step_runs_as_it_is_if_the_batch_needs_no_split():
    models = []
    for prepare in (lambda model: tfga.prepare(model, 10), lambda model: model):
        keras.utils.set_random_seed(1)
        models.append(prepare(TwoPartModel(update_in_turn)))
        train_compiled("stock", models[-1], (X, LABELS), validates=False)
    assert_all_close(*models)
