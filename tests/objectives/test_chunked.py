"""`chunked_cross_entropy` against a softmax over all logits."""

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import tfga
from tests import reference
from tests.markers import on, requires_keras_3
from tests.reference import assert_all_close
from tfga.objectives import chunked
from tfga.tasks.text import compute_next_token_loss

pytestmark = requires_keras_3


def compute_dense_loss(hidden, kernel, labels, mask, bias):
    logits = tf.einsum("...w,wv->...v", hidden, kernel) + bias
    targets = tf.one_hot(labels, kernel.shape[1], dtype=logits.dtype)
    is_correct = tf.cast(tf.argmax(logits, -1) == labels, mask.dtype)
    losses = -tf.reduce_sum(tf.nn.log_softmax(logits) * targets, -1)
    return tf.reduce_sum(losses * mask), tf.reduce_sum(mask), tf.reduce_sum(is_correct * mask)


def compute_gradients(function, hidden, kernel, labels, mask, bias):
    with tf.GradientTape() as tape:
        tape.watch([hidden, kernel, bias])
        results = function(hidden, kernel, labels, mask, bias)
        loss = 0.3 * results[0]
    return [*results, *tape.gradient(loss, [hidden, kernel, bias])]


def create_arguments(shape, seed=0, density=0.6, width=5, vocabulary_size=11):
    rng = np.random.default_rng(seed)
    floats = [
        rng.normal(size=x) for x in ([*shape, width], [width, vocabulary_size], vocabulary_size)
    ]
    mask = (rng.random(shape) < density) * rng.choice([0.5, 1.0], shape)
    hidden, kernel, bias, mask = (tf.constant(x, tf.float32) for x in (*floats, mask))
    labels = np.where(mask > 0, rng.integers(vocabulary_size, size=shape), -100)
    return hidden, kernel, tf.constant(labels), mask, bias


def create_chunked_loss(chunk_size, is_transposed=False):
    def compute_loss(hidden, kernel, *others):
        kernel = tf.transpose(kernel) if is_transposed else kernel
        options = {"transpose_kernel": is_transposed, "chunk_size": chunk_size}
        return tfga.chunked_cross_entropy(hidden, kernel, *others, count_correct=True, **options)

    return compute_loss


@hypothesis.settings(max_examples=30)
@hypothesis.given(
    st.lists(st.integers(0, 5), min_size=1, max_size=3),
    st.integers(1, 9),
    st.sampled_from([0, 0.5, 1]),
    st.booleans(),
)
def test_loss_and_gradients_match_all_logits(shape, chunk_size, density, is_transposed):
    arguments = create_arguments(shape, chunk_size, density)
    actual = compute_gradients(create_chunked_loss(chunk_size, is_transposed), *arguments)
    assert_all_close(actual, compute_gradients(compute_dense_loss, *arguments), 1e-4)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.05), ("float16", 0.01)]
)
def test_compiled_with_unknown_shapes(jit_compile, dtype, tolerance):
    def compute_loss(hidden, *others):
        return create_chunked_loss(4)(tf.cast(hidden, dtype), *others)

    first = create_arguments([2, 7])
    specs = [tf.TensorSpec([None, None, *x.shape[2:]], x.dtype) for x in first]
    specs[1], specs[4] = tf.TensorSpec(first[1].shape), tf.TensorSpec(first[4].shape)
    function = tf.function(
        lambda *x: compute_gradients(compute_loss, *x), specs, jit_compile=jit_compile
    )
    unmasked, masked = (create_arguments([2, 7], 2, density) for density in (1, 0))
    for arguments in (first, create_arguments([1, 3], 1), unmasked, masked):
        expected = compute_gradients(compute_dense_loss, *arguments)
        for actual_value, expected_value in zip(function(*arguments), expected, strict=True):
            np.testing.assert_allclose(actual_value, expected_value, tolerance, tolerance)


def test_products_take_only_unmasked_positions_a_chunk_at_a_time(monkeypatch):
    hidden, kernel, labels, mask, bias = create_arguments([4, 10])
    row_counts, multiply = [], tf.matmul
    monkeypatch.setattr(
        tf, "matmul", lambda a, *x, **k: row_counts.append(len(a)) or multiply(a, *x, **k)
    )
    hidden = tf.where(mask[..., None] > 0, hidden, np.nan)
    loss_sum, _ = tfga.chunked_cross_entropy(hidden, kernel, labels, mask, bias, chunk_size=7)
    assert np.isfinite(loss_sum)
    assert (sum(row_counts), max(row_counts)) == (np.count_nonzero(mask), 7)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_large_kernel_gradient_is_added_in_parts(monkeypatch, is_transposed):
    monkeypatch.setattr(chunked, "_MAX_WHOLE_PRODUCT_BYTES", 0)
    arguments, function = create_arguments([3, 4]), create_chunked_loss(3, is_transposed)
    actual = tf.function(lambda: compute_gradients(function, *arguments))()
    assert_all_close(actual, compute_gradients(compute_dense_loss, *arguments))


def test_small_float16_gradients_do_not_underflow():
    hidden, kernel, labels, mask, bias = create_arguments([3, 4])
    hidden = tf.cast(hidden, tf.float16)
    small, usual = (
        compute_gradients(create_chunked_loss(4), hidden, kernel, labels, scale * mask, bias)[4]
        for scale in (2.0**-30, 1.0)
    )
    assert_all_close([small * 2.0**30], [usual])


def test_invalid_arguments_name_the_cause():
    hidden, kernel, labels, mask, _ = create_arguments([2, 3])
    with pytest.raises(tf.errors.InvalidArgumentError, match="label < 11"):
        tfga.chunked_cross_entropy(hidden, kernel, labels)
    with pytest.raises(tfga.InputError, match="transpose_kernel"):
        tfga.chunked_cross_entropy(hidden, tf.transpose(kernel), labels, mask)
    compiled = tf.function(tfga.chunked_cross_entropy, jit_compile=True)
    assert np.isnan(compiled(hidden, kernel, labels)[0])


class ChunkedTagger(keras.Model):
    def __init__(self):
        super().__init__()
        self.tagger = reference.build_tagger(penalty=0)

    def call(self, words):
        for layer in self.tagger.layers[:-1]:
            words = layer(words)
        return words

    def compute_sums(self, labels, hidden):
        head = self.tagger.layers[-1]
        return tfga.chunked_cross_entropy(
            hidden, head.kernel, labels, labels > 0, head.bias, chunk_size=4
        )

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        loss_sum, weight = self.compute_sums(y, y_pred)
        return loss_sum / weight


@pytest.mark.parametrize(
    "interface",
    [
        pytest.param("trainer", marks=on(1, 2, 3, "workers")),
        pytest.param("trainer-xla", marks=on(1)),
        pytest.param("fit", marks=on(1, 2)),
    ],
)
def test_training_matches_the_full_batch(strategy, interface):
    examples = reference.create_sentences(24, max_length=16)
    with strategy.scope():
        model, optimizer = ChunkedTagger(), reference.create_full_optimizer()
        model(np.ones([1, 1], int))
        model.compile(optimizer)
    if interface == "fit":
        x, y = reference.pad_examples(examples).values()
        tfga.prepare(model, 2).fit(x, y, 12, shuffle=False, verbose=0)
        assert not model.train_function.runner.computation.has_first_pass
    else:
        trainer = tfga.Trainer(
            model,
            optimizer,
            lambda model, batch, _: model.compute_sums(batch["labels"], model(batch["words"])),
            12,
            2,
            tuning=tfga.Tuning(jit_compile=interface == "trainer-xla"),
        )
        trainer.train(reference.create_dataset(examples))
        assert trainer.choices.jit_compile == (interface == "trainer-xla")
    expected, optimizer, _ = reference.train_tagger([examples[:12], examples[12:]], penalty=0)
    if interface == "fit":
        optimizer.finalize_variable_values(expected.trainable_variables)
    assert_all_close(model.tagger, expected)


@pytest.mark.parametrize("head", ["dense", "tied", "untied", "capped", "scaled"])
def test_language_model_loss_is_that_of_the_logits(head):
    tokens, options = keras.Input([None], dtype="int32"), {"capped": {"logit_soft_cap": 0.01}}
    embedding = keras.layers.ReversibleEmbedding(9, 4, head != "untied", **options.get(head, {}))
    hidden = keras.layers.Dense(4, "tanh")(embedding(tokens))
    logits = keras.layers.Dense(9)(hidden) if head == "dense" else embedding(hidden, reverse=True)
    model = keras.Model(tokens, 50 * logits if head == "scaled" else logits)
    inputs, targets = np.random.default_rng(0).integers(9, size=(2, 3, 5), dtype=np.int32)
    batch = {"targets": targets, "counts": targets > 2}
    function = tf.function(lambda: compute_next_token_loss(model, inputs, batch, True)[:2])
    losses = keras.losses.sparse_categorical_crossentropy(targets, model(inputs), True).numpy()
    assert_all_close(function(), [losses[targets > 2].sum(), (targets > 2).sum()])
    op_types = {op.type for op in function.get_concrete_function().graph.get_operations()}
    assert ("StatelessWhile" in op_types) == (head in ("dense", "tied", "untied"))
