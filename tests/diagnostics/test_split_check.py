"""The start-up check selects an exact way to run, or stops before any weight changes."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfga
from tests import reference
from tests.helpers import NO_XLA
from tests.markers import on, requires_keras_3
from tests.reference import assert_all_close, build_regressor, compute_squared_error, create_pairs


def create_trainer(model, loss_fn=compute_squared_error, micro_batch_size=5):
    return tfga.Trainer(
        model, keras.optimizers.SGD(0.1), loss_fn, 12, micro_batch_size, tuning=NO_XLA
    )


def assert_trains_as_full_batch(strategy, layer, loss_fn=compute_squared_error, size=5):
    with strategy.scope():
        trainer = create_trainer(build_regressor(layer), loss_fn, size)
    record = trainer.train(create_pairs())
    expected = build_regressor(layer)
    loss = reference.train_regressor(expected, keras.optimizers.SGD(0.1), 0, 24, 12)
    assert_all_close(trainer.model, expected)
    assert record["loss"] == pytest.approx(loss, abs=1e-5)
    return trainer


def assert_stops(model, loss_fn, message, size=5):
    before = model.get_weights()
    with pytest.raises(tfga.InputError, match=message):
        create_trainer(model, loss_fn, size).train(create_pairs())
    assert_all_close(model, before, 0)


def compute_unmasked_loss(model, batch, training):
    logits = model(batch["words"], training=training)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["labels"], logits)
    return tf.reduce_sum(losses), tf.size(losses)


@pytest.mark.parametrize(
    ("size", "jit_compile"), [pytest.param(4, False, marks=on(1, 2, "workers")), (20, True)]
)
def test_padding_that_reaches_the_loss_is_not_added(strategy, size, jit_compile):
    def sum_over_unpadded_examples(model, examples, training):
        sums = [
            compute_unmasked_loss(model, reference.pad_examples([example]), training)
            for example in examples
        ]
        return sum(loss_sum for loss_sum, _ in sums), sum(count for _, count in sums)

    examples, tuning = reference.create_sentences(20), tfga.Tuning(jit_compile=jit_compile)
    with strategy.scope():
        model, optimizer = reference.build_tagger(penalty=0), keras.optimizers.SGD(1.0)
    trainer = tfga.Trainer(model, optimizer, compute_unmasked_loss, 20, size, tuning=tuning)
    evaluation = trainer.evaluate(reference.create_dataset(examples))
    trainer.train(reference.create_dataset(examples))
    expected = reference.build_tagger(penalty=0)
    loss = reference.apply_full_batch_update(
        expected, keras.optimizers.SGD(1.0), sum_over_unpadded_examples, examples
    )
    assert_all_close(model, expected)
    assert evaluation["loss"] == pytest.approx(loss, abs=1e-5)


def test_padding_that_reaches_a_coupled_encoder_is_not_added():
    def encode(model, batch, training):
        return tf.reduce_mean(model(batch["words"], training=training), 1)

    def compute_spread(outputs):
        return tf.reduce_mean(tf.math.reduce_variance(outputs, 0))

    def compute_unpadded_loss(model, examples, training):
        outputs = [
            encode(model, reference.pad_examples([example]), training) for example in examples
        ]
        return compute_spread(tf.concat(outputs, 0)), 1

    examples, (model, expected) = (
        reference.create_sentences(9),
        (reference.build_tagger() for _ in range(2)),
    )
    coupled = tfga.CoupledLoss(encode, compute_spread)
    trainer = tfga.Trainer(model, keras.optimizers.SGD(50.0), coupled, 9, 4, tuning=NO_XLA)
    trainer.train(reference.create_dataset(examples))
    reference.apply_full_batch_update(
        expected, keras.optimizers.SGD(50.0), compute_unpadded_loss, examples
    )
    assert_all_close(model, expected)


def compute_in_batch_loss(model, batch, training):
    logits = tf.matmul(model(batch[0], training=training), batch[1], transpose_b=True)
    losses = tf.reduce_logsumexp(logits, 1) - tf.linalg.diag_part(logits)
    return tf.reduce_sum(losses), tf.size(losses)


def compute_centered_loss(model, batch, training):
    outputs = model(batch[0], training=training)
    return tf.reduce_sum((outputs - tf.reduce_mean(outputs, 0)) ** 2), tf.shape(outputs)[0]


@pytest.mark.parametrize(
    ("loss_fn", "size", "layer"),
    [
        (compute_in_batch_loss, 4, keras.layers.BatchNormalization),
        (compute_in_batch_loss, 1, lambda: keras.layers.Dropout(0.5)),
        (compute_centered_loss, 4, lambda: keras.layers.GaussianNoise(1.0)),
    ],
)
def test_a_summed_loss_that_couples_examples_stops(loss_fn, size, layer):
    assert_stops(build_regressor(layer), loss_fn, "CoupledLoss", size)


class AddLoss(keras.layers.Layer):
    def __init__(self, *functions):
        super().__init__()
        self.compute_losses = lambda inputs: [function(inputs) for function in functions]

    def call(self, inputs):
        for loss in self.compute_losses(inputs):
            self.add_loss(loss)
        return inputs


def compute_in_batch_penalty(inputs):
    return tf.reduce_mean(tf.reduce_logsumexp(tf.matmul(inputs, inputs, transpose_b=True), 1))


def add_sum_and_mean():
    return AddLoss(lambda x: 0.05 * tf.reduce_sum(x**2), lambda x: tf.reduce_mean(tf.abs(x)))


@pytest.mark.parametrize("size", [pytest.param(5, marks=on(1, 2)), 1])
def test_added_sums_and_means_are_exact(strategy, size):
    assert_trains_as_full_batch(strategy, add_sum_and_mean, size=size)


@requires_keras_3
@on(1, 2)
def test_added_sums_and_means_are_exact_in_fit(strategy):
    with strategy.scope():
        model = build_regressor(add_sum_and_mean)
        model.compile(tfga.AccumulationOptimizer(keras.optimizers.SGD(0.1), 3), "mse")
    tfga.prepare(model).fit(reference.FEATURES, reference.TARGETS, 4, shuffle=False, verbose=0)
    expected = build_regressor(add_sum_and_mean)
    reference.train_regressor(expected, keras.optimizers.SGD(0.1), 0, 24, 12)
    assert_all_close(model, expected)


@requires_keras_3
def test_fit_stops_for_an_added_loss_that_compares_examples():
    model = tfga.prepare(build_regressor(lambda: AddLoss(compute_in_batch_penalty)))
    model.compile(tfga.AccumulationOptimizer("sgd", 2), "mse")
    before = model.get_weights()
    with pytest.raises(tfga.InputError, match="CoupledLoss"):
        model.fit(reference.FEATURES, reference.TARGETS, batch_size=6, verbose=0)
    assert_all_close(model, before, 0)


def test_added_losses_that_the_loss_contains_count_once(strategy):
    def add_regularized_layer():
        return keras.layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")

    def compute_loss_with_penalties(model, batch, training):
        loss_sum, count = compute_squared_error(model, batch, training)
        return loss_sum + tf.add_n(model.losses) * tf.cast(count, tf.float32), count

    assert_trains_as_full_batch(strategy, add_regularized_layer, compute_loss_with_penalties)


class Center(keras.layers.Layer):
    def call(self, inputs):
        return inputs - tf.reduce_mean(inputs, 0)


def add_load_balancing_loss():
    return AddLoss(lambda x: tf.reduce_sum(tf.reduce_mean(tf.nn.softmax(3 * x), 0) ** 2))


@pytest.mark.parametrize("layer", [add_load_balancing_loss, Center])
def test_a_layer_with_batch_statistics_trains_and_verify_reports_it(layer, caplog):
    model = build_regressor(layer)
    assert tfga.verify(model, compute_squared_error, create_pairs()).cause == "batch statistics"
    assert create_trainer(model).train(create_pairs())["update"] == 2
    assert "takes statistics over the batch" in caplog.text


def add_spectral_normalization():
    return keras.layers.SpectralNormalization(keras.layers.Dense(4))


@requires_keras_3
def test_verify_passes_noise_state_and_added_sums_and_changes_nothing():
    model = build_regressor(
        lambda: keras.layers.GaussianNoise(1.0), add_spectral_normalization, add_sum_and_mean
    )
    before = [variable.numpy() for variable in model.variables]
    assert tfga.verify(model, compute_squared_error, create_pairs())
    assert_all_close(model.variables, before, 0)


@requires_keras_3
@on(1, 2, "workers")
def test_spectral_normalization_advances_once_per_update(strategy):
    assert_trains_as_full_batch(strategy, add_spectral_normalization)


@requires_keras_3
def test_spectral_normalization_advances_once_per_update_in_fit():
    model, expected = (build_regressor(add_spectral_normalization) for _ in range(2))
    model.compile(tfga.AccumulationOptimizer(keras.optimizers.SGD(0.1), 2), "mse")
    tfga.prepare(model).fit(reference.FEATURES, reference.TARGETS, 6, shuffle=False, verbose=0)
    reference.train_regressor(expected, keras.optimizers.SGD(0.1), 0, 24, 12)
    assert_all_close(model, expected)


class StatisticTracker(keras.layers.Layer):
    """Keeps a statistic of its inputs, and adds it to them in the next pass."""

    def __init__(self, compute_state):
        super().__init__()
        self.compute_state = compute_state
        self.state = self.add_weight(name="state", shape=[4], initializer="zeros", trainable=False)

    def compute_output_shape(self, input_shape):
        return input_shape

    def call(self, inputs, training=False):
        outputs = inputs + 0.1 * self.state
        if training:
            self.state.assign(self.compute_state(tf.convert_to_tensor(self.state), inputs))
        return outputs


@pytest.mark.parametrize("reduce", [tf.reduce_mean, pytest.param(tf.reduce_sum, marks=on(1, 2))])
def test_state_that_is_a_mean_or_a_sum_over_examples_is_exact(strategy, reduce):
    def add_tracker():
        return StatisticTracker(lambda state, inputs: state + 0.5 * reduce(inputs - state, 0))

    assert_trains_as_full_batch(strategy, add_tracker)


def test_a_quantization_scale_stops():
    model = build_regressor(
        lambda: StatisticTracker(lambda _, inputs: tf.reduce_max(tf.abs(inputs), 0))
    )
    assert_stops(model, compute_squared_error, "forward pass writes .*state")


def test_a_stateful_rnn_stops():
    rnn = keras.layers.SimpleRNN(4, stateful=True)
    model = keras.Sequential([keras.Input([4], batch_size=6), keras.layers.Reshape([2, 2]), rnn])
    assert_stops(model, compute_squared_error, "forward pass writes", size=6)


@pytest.mark.parametrize("threshold", [0.0, 9.0])  # At 9 no label is positive, and the AUC is 0.
def test_a_metric_that_is_not_a_sum_stops(threshold):
    auc = keras.metrics.AUC()

    def compute_loss_and_auc(model, batch, training):
        auc.update_state(batch[1] > threshold, tf.sigmoid(model(batch[0])))
        return *compute_squared_error(model, batch, training), {"auc": auc.result()}

    assert_stops(build_regressor(), compute_loss_and_auc, "'auc' is not a sum")
    with pytest.raises(tfga.InputError, match="'auc' is not a sum"):
        create_trainer(build_regressor(), compute_loss_and_auc).evaluate(create_pairs())


def add_numpy_noise(inputs):
    noise = tf.numpy_function(lambda: np.float32(np.random.normal()), [], tf.float32)
    return inputs + tf.reshape(noise, [])


def add_sampled_candidate(inputs):
    sampled = tf.random.uniform_candidate_sampler([[0]], 1, 1, False, 9).sampled_candidates
    return inputs + tf.cast(sampled, tf.float32)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (add_numpy_noise, "Two passes over the same examples differ"),
        (add_sampled_candidate, "stateful op UniformCandidateSampler"),
    ],
)
def test_randomness_that_cannot_be_replayed_stops(function, message):
    def compute_noisy_loss(model, batch, training):
        return compute_squared_error(model, (function(batch[0]), batch[1]), training)

    assert_stops(build_regressor(), compute_noisy_loss, message)


def test_dropout_in_a_recomputed_function_stops():
    def compute_recomputed_loss(model, batch, training):
        outputs = tf.recompute_grad(lambda x: tf.nn.dropout(x, 0.5))(model(batch[0]))
        return tf.reduce_sum(outputs**2), tf.shape(outputs)[0]

    assert_stops(build_regressor(), compute_recomputed_loss, "backward pass draws random numbers")


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_a_well_fitted_model_raises_no_false_alarm(set_precision_policy, policy):
    """Its loss is mostly rounding, which differs between batch sizes."""
    set_precision_policy(policy)
    dense = keras.layers.Dense
    model = keras.Sequential([keras.Input([300]), dense(300, "tanh"), dense(300), dense(4)])
    inputs = np.random.default_rng(0).normal(size=(24, 300)).astype("float32")
    targets = np.float32(model(inputs)) * (1 + 1e-6)

    def compute_loss(model, batch, training):
        errors = (tf.cast(model(batch[0]), tf.float32) - batch[1]) ** 2
        return tf.reduce_sum(errors), tf.shape(errors)[0], {"error": tf.reduce_sum(errors**0.5)}

    dataset = tf.data.Dataset.from_tensor_slices((inputs, targets))
    assert create_trainer(model, compute_loss).train(dataset)["update"] == 2


def compute_loss_with_unweighted_penalty(model, batch, training):
    total, count = compute_squared_error(model, batch, training)
    return total + 0.01 * tf.reduce_sum(model.trainable_variables[0] ** 2), count


def test_a_penalty_that_would_count_once_per_micro_batch_stops():
    assert_stops(
        build_regressor(), compute_loss_with_unweighted_penalty, "multiplied by the weight"
    )


def test_an_added_loss_that_compares_examples_stops():
    model = build_regressor(lambda: AddLoss(compute_in_batch_penalty))
    assert_stops(model, compute_squared_error, "CoupledLoss")
