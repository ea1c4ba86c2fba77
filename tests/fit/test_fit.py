import keras
import numpy as np
import pytest
import tensorflow as tf

import tfga
from tests import reference
from tests.fit.helpers import (
    CROSS_ENTROPY,
    RNG,
    X,
    Y,
    build_classifier,
    compare_with_full_batch,
    create_sgd_factory,
    fit_scalars,
)
from tests.markers import on, requires_keras_3
from tests.reference import assert_all_close

pytestmark = requires_keras_3

BUILT_IN = sorted(
    name
    for name, cls in vars(keras.optimizers).items()
    if isinstance(cls, type) and issubclass(cls, keras.optimizers.Optimizer)
    if name not in ("Optimizer", "MultiOptimizer", "LossScaleOptimizer")
)


@pytest.mark.parametrize("name", [*BUILT_IN, "MultiOptimizer"])
def test_every_built_in_optimizer_matches_the_full_batch(strategy, name):
    def create_optimizer():
        if name == "MultiOptimizer":
            adam, sgd = keras.optimizers.Adam(0.01), keras.optimizers.SGD(0.1)
            return keras.optimizers.MultiOptimizer(lambda v: adam if "bias" in v.path else sgd)
        return getattr(keras.optimizers, name)(learning_rate=0.01)

    compare_with_full_batch(
        strategy, build_classifier, create_optimizer, X, Y, compile=CROSS_ENTROPY
    )


@on(1, 2, "workers")
def test_uneven_batches_weights_schedules_and_ema_match_the_full_batch(strategy):
    weights = RNG.uniform(0, 2, 21)
    model, expected, history, expected_history = compare_with_full_batch(
        strategy,
        build_classifier,
        reference.create_full_optimizer,
        X[:21],  # The last batch leaves one replica empty.
        Y[:21],
        compile=CROSS_ENTROPY | {"metrics": ["accuracy"]},
        sample_weight=weights,
        validation_data=(X, Y),
    )
    for name, values in expected_history.items():
        np.testing.assert_allclose(history[name], values, atol=1e-5)
    np.testing.assert_allclose(model.predict(X, 4, verbose=0), expected(X), atol=1e-5)


@on(2, "workers")
@pytest.mark.parametrize(("name", "steps"), [("Lamb", 3), ("Nadam", None)])
def test_other_optimizers_wrapped_or_unwrapped_match_on_replicas(strategy, name, steps):
    create_optimizer = lambda: getattr(keras.optimizers, name)(0.01, clipnorm=0.1)  # noqa: E731
    compare_with_full_batch(
        strategy,
        build_classifier,
        create_optimizer,
        X,
        Y,
        compile=CROSS_ENTROPY,
        steps=steps,
        size=5,
        class_weight={0: 1, 1: 3},
    )


def build_masked_model(outputs):
    keras.utils.set_random_seed(1)
    words = keras.Input([7], dtype="int64")
    hidden = keras.layers.Embedding(reference.VOCABULARY_SIZE, 4, mask_zero=True)(words)
    tags = keras.layers.Dense(4, "softmax", kernel_regularizer="l2")(hidden)
    pooled = keras.layers.GlobalAveragePooling1D()(hidden)
    heads = [tags, keras.layers.Dense(1)(pooled), keras.layers.Dense(1)(pooled)]
    return keras.Model(words, heads[:outputs] if outputs > 1 else tags)


@pytest.mark.parametrize(
    ("outputs", "eager"),
    [pytest.param(1, False, marks=on(1, 2)), pytest.param(3, False, marks=on(1, 2)), (3, True)],
)
def test_masks_and_several_losses_match_the_full_batch(strategy, outputs, eager):
    batch = reference.pad_examples(reference.create_sentences(22), 7)
    targets = [batch["labels"], X[:, :1], X[:, 1:2]]
    losses = ["sparse_categorical_crossentropy", "mse", keras.losses.MeanAbsoluteError("sum")]
    options = (
        {"loss": losses, "loss_weights": [1.0, 0.5, 0.1]} if outputs > 1 else {"loss": losses[0]}
    )
    *_, history, expected_history = compare_with_full_batch(
        strategy,
        lambda: build_masked_model(outputs),
        lambda: keras.optimizers.SGD(0.3),
        batch["words"],
        targets if outputs > 1 else targets[0],
        compile=options | {"run_eagerly": eager},
        size=3,
    )
    if outputs == 1:
        assert history["loss"] == pytest.approx(expected_history["loss"], rel=0.02)


def test_a_mean_over_sample_weights_matches_the_full_batch(strategy):
    loss = keras.losses.SparseCategoricalCrossentropy(reduction="mean_with_sample_weight")
    weights = RNG.uniform(0, 2, 22)
    compare_with_full_batch(
        strategy,
        build_classifier,
        keras.optimizers.SGD,
        X,
        Y,
        compile={"loss": loss},
        sample_weight=weights,
    )


class CustomStepModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.body = build_classifier()

    def call(self, x):
        return self.body(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return 3 * super().compute_loss(x, y, y_pred)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(*data, self(data[0]))
        gradients = [-gradient for gradient in tape.gradient(loss, self.trainable_weights)]
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        return {"custom_loss": loss}


@on(1, 2, "workers")
def test_a_custom_train_step_and_compute_loss_are_kept(strategy):
    assert (
        "custom_loss"
        in compare_with_full_batch(
            strategy, CustomStepModel, keras.optimizers.SGD, X, Y, compile=CROSS_ENTROPY
        )[2]
    )


@pytest.mark.parametrize(
    "options",
    [
        {"jit_compile": True, "steps_per_execution": 2},
        pytest.param({"steps_per_execution": 5}, marks=on(2, "workers")),
    ],
)
def test_keras_compile_options_work(strategy, options):
    compare_with_full_batch(
        strategy, build_classifier, keras.optimizers.Adam, X, Y, compile=CROSS_ENTROPY | options
    )


@on(1, 2)
def test_without_prepare_it_applies_the_last_short_window_and_counts_updates(strategy):
    rate = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    gradients = np.repeat([1] * 8 + [2, 4], strategy.num_replicas_in_sync)
    model = fit_scalars(strategy, create_sgd_factory(4, rate), *gradients)
    assert_all_close(model, [-1.5 - 0.25 * 3], 0)
    assert model.optimizer.iterations.numpy() == 3


@on(2)
def test_without_prepare_it_clips_after_the_reduce(strategy):
    assert_all_close(fit_scalars(strategy, create_sgd_factory(1, clipvalue=1), 6, -5), [-0.5], 0)


@on(1, 2, "workers")
def test_in_a_custom_loop_the_inner_optimizer_is_unchanged_between_updates(strategy):
    with strategy.scope():
        w, unused = tf.Variable(1.0), tf.Variable(1.0)
        optimizer = tfga.AccumulationOptimizer(
            {"class_name": "AdamW", "config": {"weight_decay": 0.5}}, 4
        )
        optimizer.build([w, unused])
    step = tf.function(lambda: strategy.run(lambda: optimizer.apply([tf.ones(())], [w])))
    state = [w, unused, *optimizer.variables]
    before = [gradient.numpy() for gradient in state]
    step(), step(), step()
    assert_all_close(state, before, 0)
    step()
    assert_all_close([w, unused], [1 - 0.0005 - 0.001, 1], 1e-6)


@pytest.mark.parametrize("name", BUILT_IN)
def test_one_step_gives_repeated_ids_the_dense_update(name):
    def create_variable_and_optimizer():
        cls = getattr(keras.optimizers, name)
        return keras.Variable(X[-4:]), cls(learning_rate=0.1, global_clipnorm=2.0)

    (actual, inner), (expected, unwrapped) = (
        create_variable_and_optimizer(),
        create_variable_and_optimizer(),
    )
    wrapped = tfga.AccumulationOptimizer(inner, 1)
    for ids in ([1, 1, 2], [0, 2, 2]):
        sparse = tf.IndexedSlices(tf.constant(X[:3]), tf.constant(ids), tf.constant([4, 3]))
        wrapped.apply([sparse], [actual])
        unwrapped.apply([tf.convert_to_tensor(sparse)], [expected])
    assert_all_close([actual], [expected])


def test_one_step_delegates_to_the_inner_optimizer(strategy):
    model = fit_scalars(strategy, lambda: tfga.AccumulationOptimizer("sgd", 1), 100, 200)
    assert_all_close(model, [-3], 1e-6)
    assert not model.optimizer.buffers.variables


@on(1, 2)
@pytest.mark.parametrize("order", ["added by compile", "inside", "outside"])
def test_the_loss_scale_changes_once_per_window_in_any_nesting(
    strategy, set_precision_policy, order
):
    def create_optimizer():
        scaled = lambda inner: keras.optimizers.LossScaleOptimizer(inner, 2.0**15)  # noqa: E731
        if order == "inside":
            return tfga.AccumulationOptimizer(scaled(keras.optimizers.SGD(1.0)), 2)
        return scaled(create_sgd_factory(2)()) if order == "outside" else create_sgd_factory(2)()

    set_precision_policy("mixed_float16")
    replica_count = strategy.num_replicas_in_sync
    gradients = [0.5] * (replica_count - 1) + [
        np.inf,
        *np.repeat([0.5, 0.25, 0.75, 0.25], replica_count),
    ]
    model = fit_scalars(strategy, create_optimizer, *gradients, prepare=order == "outside")
    assert_all_close(model, [-0.75], 0)
    with strategy.scope():
        scale = strategy.run(lambda: model.optimizer.scale_loss(1.0))
    assert strategy.experimental_local_results(scale) == (2**14,) * replica_count


def test_bfloat16_gradients_are_summed_in_float32(strategy, set_precision_policy):
    set_precision_policy("mixed_bfloat16")
    assert_all_close(fit_scalars(strategy, create_sgd_factory(512), *[1] * 512), [-1], 0)


@on(2, "workers")
def test_replicas_sample_independent_dropout_masks(strategy):
    with strategy.scope():
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input([200]), keras.layers.Dropout(0.5), dense])
        model.compile(create_sgd_factory(1)(), loss=lambda _, output: output)
    tfga.prepare(model).fit(np.ones((2, 200)), np.ones(2), batch_size=2, verbose=0)
    assert 0.35 < np.mean(model.get_weights()[0] == -1) < 0.65


@pytest.mark.parametrize(
    ("optimizer", "steps", "message"),
    [
        (lambda: keras.optimizers.SGD(gradient_accumulation_steps=2), 2, "accumulated twice"),
        (create_sgd_factory(2), 2, "accumulated twice"),
        (keras.optimizers.SGD, 0, "at least 1"),
    ],
)
def test_bad_settings_are_rejected(optimizer, steps, message):
    with pytest.raises(ValueError, match=message):
        tfga.AccumulationOptimizer(optimizer(), steps)


def test_settings_are_those_of_the_inner_optimizer():
    w, optimizer = tf.Variable(0.0), create_sgd_factory(2, use_ema=True)()
    optimizer.clipvalue, optimizer.learning_rate = 1.0, 2.0
    optimizer.apply([tf.constant(9.0)], [w]), optimizer.apply([tf.constant(-3.0)], [w])
    assert (w.numpy(), optimizer.use_ema) == (-2, True)
