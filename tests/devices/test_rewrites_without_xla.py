"""The CPU rewrites of cross-entropy and of a tied table's gradient, on TensorFlow's own kernels."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tfga
from tests import reference
from tests.markers import on, requires_keras_3
from tfga.compat import graphs
from tfga.devices.cpu.policy import CpuPolicy

CLASS_COUNT, WIDTH = 4100, 64
# Tokens repeat within a micro-batch, and 0 is a masked label.
TOKENS = np.random.default_rng(0).choice([0, 1, 7, 500, CLASS_COUNT - 1], size=(7, 6))
WITHOUT_XLA = tfga.Tuning(jit_compile=False)


class TiedModel(keras.Model):
    """Looks up its table twice, and projects onto it."""

    def __init__(self):
        super().__init__()
        initializer = keras.initializers.RandomNormal(seed=0)
        self.table = self.add_weight(
            name="table", shape=(CLASS_COUNT, WIDTH), initializer=initializer
        )

    def call(self, tokens):
        hidden = tf.gather(self.table, tokens) + tf.gather(self.table, tokens[:, :1])
        return tf.einsum("blw,cw->blc", tf.tanh(hidden), self.table)


def compute_next_token_loss(model, tokens, training):
    labels = tokens[:, 1:]
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(tokens[:, :-1]))
    mask = tf.cast(labels > 0, tf.float32)
    return tf.reduce_sum(losses * mask), tf.reduce_sum(mask)


def create_trainer(model):
    optimizer = keras.optimizers.SGD(1.0)
    return tfga.Trainer(model, optimizer, compute_next_token_loss, 7, 3, tuning=WITHOUT_XLA)


@pytest.fixture
def replaced_op_types(monkeypatch):
    op_types, rewrite_op = set(), CpuPolicy.rewrite_op_without_xla

    def record_replacement(policy, op):
        replacement = rewrite_op(policy, op)
        op_types.update([] if replacement is None else [op.type])
        return replacement

    monkeypatch.setattr(CpuPolicy, "rewrite_op_without_xla", record_replacement)
    return op_types


@on(1, 2)
@pytest.mark.parametrize("interface", ["trainer", pytest.param("fit", marks=requires_keras_3)])
def test_a_tied_language_model_matches_the_full_batch(strategy, interface, replaced_op_types):
    with strategy.scope():
        model = TiedModel()
        if interface == "trainer":
            create_trainer(model).train(tf.data.Dataset.from_tensor_slices(TOKENS), 1)
        else:
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
            model.compile(keras.optimizers.SGD(1.0), loss)
            tfga.prepare(model, 3, tuning=WITHOUT_XLA)
            model.fit(TOKENS[:, :-1], TOKENS[:, 1:], batch_size=7, verbose=0)
    expected = TiedModel()
    reference.apply_full_batch_update(
        expected, keras.optimizers.SGD(1.0), compute_next_token_loss, tf.constant(TOKENS)
    )
    reference.assert_all_close(model, expected, 1e-7)
    assert replaced_op_types == {"AddN", "SparseSoftmaxCrossEntropyWithLogits"}


@pytest.mark.parametrize("label", [-1, CLASS_COUNT])
def test_a_label_out_of_range_is_reported(label):
    tokens = TOKENS.copy()
    tokens[5, -1] = label
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"label value of {label} "):
        create_trainer(TiedModel()).train(tf.data.Dataset.from_tensor_slices(tokens), 1)


def run_kernel(logits, labels):
    return tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=logits, labels=labels)


@tf.function(
    input_signature=[tf.TensorSpec([None, None]), tf.TensorSpec([None], tf.int32)], autograph=False
)
def run_replacement(logits, labels):
    outputs = [tf.identity(output) for output in run_kernel(logits, labels)]
    graphs.rewrite_ops(CpuPolicy().rewrite_op_without_xla)
    assert not any(output.op.inputs[0].op.type.startswith("SparseSoftmax") for output in outputs)
    return outputs


@settings(max_examples=25)
@given(st.integers(0, 5), st.integers(1, 40), st.sampled_from([1, 1000]), st.integers(0, 99))
def test_cross_entropy_equals_tensorflows_kernel(row_count, class_count, scale, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(class_count, size=row_count, dtype="int32")
    logits = rng.normal(0, scale, (row_count, class_count)).astype("float32")
    is_masked = (rng.random(logits.shape) < 0.2) & (np.arange(class_count) != labels[:, None])
    logits[is_masked] = -np.inf
    pairs = zip(run_replacement(logits, labels), run_kernel(logits, labels), strict=True)
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


def test_a_loss_that_nothing_uses_is_not_computed():
    @tf.function(autograph=False)
    def ignore_loss(labels):
        run_kernel(tf.zeros([1, CLASS_COUNT]), labels)
        graphs.rewrite_ops(CpuPolicy().rewrite_op_without_xla)
        return labels + 1

    assert ignore_loss(tf.constant([-100])) == -99


def test_one_label_is_not_broadcast_over_several_rows():
    with pytest.raises(tf.errors.InvalidArgumentError):
        run_replacement(tf.zeros([3, 4]), tf.zeros([1], tf.int32))
