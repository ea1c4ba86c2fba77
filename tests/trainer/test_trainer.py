import functools
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tfga
from tests import reference
from tests.helpers import NO_XLA
from tests.markers import on
from tests.reference import assert_all_close, compute_scalar_loss, create_scalars


def create_tagging_trainer(
    strategy, batch_size, micro_batch_size, loss_fn=reference.compute_tagging_loss, **options
):
    with strategy.scope():
        model, optimizer = (
            reference.build_tagger(options.pop("dropout", 0)),
            reference.create_full_optimizer(),
        )
    return tfga.Trainer(
        model, optimizer, loss_fn, batch_size, micro_batch_size, strategy, **options
    )


def create_scalar_trainer(
    strategy, batch_size, micro_batch_size, loss_fn=compute_scalar_loss, **options
):
    with strategy.scope():
        model = reference.build_scalar_model()
        optimizer = options.pop("optimizer", lambda: keras.optimizers.SGD(1.0))()
    return tfga.Trainer(model, optimizer, loss_fn, batch_size, micro_batch_size, **options)


def get_weight(trainer):
    return trainer.model.get_weights()[0].item()


def record_calls(loss_fn, calls):
    @tf.autograph.experimental.do_not_convert
    def compute_loss(*args):
        calls.append(args)
        return loss_fn(*args)

    return compute_loss


@on(1, 2, 3, "workers")
def test_any_batch_size_matches_the_full_batch_update_with_no_new_trace(strategy):
    examples, sizes, traces = reference.create_sentences(400), [], []
    dataset = reference.create_dataset(examples)
    schedule = lambda update: sizes[min(update, len(sizes) - 1)] if sizes else 1  # noqa: E731
    trainer = create_tagging_trainer(
        strategy, schedule, 3, record_calls(reference.compute_tagging_loss, traces)
    )
    expected, optimizer = reference.build_tagger(), reference.create_full_optimizer()
    trace_counts = set()

    @settings(max_examples=8)
    @given(st.lists(st.integers(1, 14), min_size=1, max_size=3))
    def check_batch_sizes(new_sizes):
        for size in new_sizes:
            batch = reference.pad_examples(examples[sum(sizes) :][:size])
            loss = reference.apply_full_batch_update(
                expected, optimizer, reference.compute_tagging_loss, batch
            )
            sizes.append(size)
        record = trainer.train(dataset, updates=len(sizes))
        assert_all_close(trainer.model, expected)
        assert record["loss"] == pytest.approx(loss or math.nan, abs=1e-5, nan_ok=True)
        trace_counts.add(len(traces))

    check_batch_sizes()
    assert_all_close(*map(reference.get_optimizer_variables, (trainer.optimizer, optimizer)))
    assert len(trace_counts) == 1


@pytest.mark.parametrize(
    ("micro_batch_size", "tuning"),
    [
        pytest.param(4, {"jit_compile": True, "lanes": 2}, marks=on(1, 2, "workers")),
        pytest.param(None, {}, marks=on(1, "workers")),
        (1, {"jit_compile": False}),
        (50, {"jit_compile": True}),
    ],
)
def test_every_path_matches_the_full_batch_update(strategy, micro_batch_size, tuning):
    examples = reference.create_sentences(61)
    dataset = tf.data.Dataset.from_tensor_slices(reference.pad_examples(examples))
    trainer = create_tagging_trainer(strategy, 19, micro_batch_size, tuning=tfga.Tuning(**tuning))
    record = trainer.train(dataset)
    assert (record["update"], record["examples"]) == (4, 61)
    assert_all_close(
        trainer.model, reference.train_tagger(reference.split_into_batches(examples, 19))[0]
    )
    if tuning:
        assert trainer.choices.jit_compile == tuning["jit_compile"]


@on(1, 2)
def test_a_window_larger_than_a_read_chunk(strategy):
    examples = reference.create_sentences(1212)  # Ends inside a window, just as a read does.
    trainer = create_tagging_trainer(strategy, 700, 32, tuning=tfga.Tuning(micro_batch_tokens=100))
    trainer.train(reference.create_dataset(examples))
    assert_all_close(
        trainer.model, reference.train_tagger(reference.split_into_batches(examples, 700))[0]
    )


@on(1, 2)
def test_small_cases_with_known_results(strategy):
    def compute_weighted_loss(model, batch, training):
        return tf.reduce_sum(model(batch[:, :1])), tf.reduce_sum(batch[:, 1])

    pairs = [(4, 1), (0, 3), (6, 2), (0, 0), (0, 0), (0, 0), (2, 1)]
    dataset = tf.data.Dataset.from_tensor_slices(np.float32(pairs))
    trainer = create_scalar_trainer(strategy, 2, 1, compute_weighted_loss)
    steps = [(trainer.train(dataset, update), get_weight(trainer))[1] for update in (1, 2, 3, 4, 5)]
    # Unequal weights; a masked micro-batch; a window of weight 0; a short last one; no more data.
    assert steps == [-1, -4, -4, -6, -6]
    assert (trainer.update, trainer.optimizer.iterations.numpy()) == (4, 3)


@on(2)
def test_clipping_follows_the_reduce(strategy):
    trainer = create_scalar_trainer(
        strategy, 2, 1, optimizer=lambda: keras.optimizers.SGD(1.0, clipvalue=1)
    )
    trainer.train(create_scalars(6, -5))
    assert get_weight(trainer) == -0.5


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_variable_that_the_loss_never_uses_is_unchanged():
    model = reference.build_scalar_model()
    unused = keras.layers.Dense(1, kernel_initializer="ones")
    unused.build((None, 1))
    two_head_model = keras.Model(model.inputs, [model.outputs[0], unused(model.inputs[0])])
    loss_fn = lambda model, batch, _: (tf.reduce_sum(model(batch)[0]), tf.shape(batch)[0])  # noqa: E731
    tfga.Trainer(two_head_model, keras.optimizers.SGD(1.0, weight_decay=0.5), loss_fn, 2, 1).train(
        create_scalars(1, 3)
    )
    assert_all_close(two_head_model, [-2, 1, 0], 0)


@on(1, 2)
def test_activity_losses_count_by_examples_while_the_loss_counts_by_tokens(strategy):
    def create_model_and_optimizer():
        keras.utils.set_random_seed(2)
        hidden = keras.layers.Embedding(reference.VOCABULARY_SIZE, 4, activity_regularizer="l2")
        return keras.Sequential([keras.Input([7], dtype="int64"), hidden]), keras.optimizers.SGD(
            1.0
        )

    batch = reference.pad_examples(reference.create_sentences(9), 7)
    with strategy.scope():
        trainer = tfga.Trainer(*create_model_and_optimizer(), reference.compute_tagging_loss, 9, 2)
    record = trainer.train(tf.data.Dataset.from_tensor_slices(batch))
    expected, optimizer = create_model_and_optimizer()
    loss = reference.apply_full_batch_update(
        expected, optimizer, reference.compute_tagging_loss, batch
    )
    assert_all_close(trainer.model, expected)
    assert record["loss"] == pytest.approx(loss, abs=1e-5)


@on(1, 3, "workers")
def test_evaluate_counts_each_example_once(strategy):
    def compute_loss_and_metrics(model, batch, training):
        loss_sum, size = tf.reduce_sum(batch) + 0 * tf.reduce_sum(model(batch)), tf.shape(batch)[0]
        even = tf.cast(batch % 2 == 0, tf.float32)
        return (
            loss_sum,
            size,
            {
                "squares": tf.reduce_sum(batch**2),
                "evens": (tf.reduce_sum(batch * even), tf.reduce_sum(even)),
                "root": tfga.Ratio(loss_sum, then=math.sqrt),
            },
        )

    values = np.arange(1031) % 17
    expected = {
        "loss": values.mean(),
        "squares": (values**2).mean(),
        "evens": values[values % 2 == 0].mean(),
        "root": values.mean() ** 0.5,
    }
    trainer = create_scalar_trainer(strategy, 1031, 50, compute_loss_and_metrics, tuning=NO_XLA)
    assert trainer.evaluate(create_scalars(*values)) == pytest.approx(expected)
    record = trainer.train(create_scalars(*values))
    assert {name: record[name] for name in expected} == pytest.approx(expected)


@on(1, 2, "workers")
@pytest.mark.parametrize("dropout_type", ["layer", "tf.nn"])
def test_each_micro_batch_samples_an_independent_dropout_mask_from_the_seed(strategy, dropout_type):
    def count_kept_units(seed):
        keras.utils.set_random_seed(seed)
        with strategy.scope():
            drop = keras.layers.Dropout(0.5 if dropout_type == "layer" else 0.0)
            dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
            model, optimizer = (
                keras.Sequential([keras.Input([200]), drop, dense]),
                keras.optimizers.SGD(1.0),
            )

        def loss_fn(model, batch, training):
            return compute_scalar_loss(
                model, batch if dropout_type == "layer" else tf.nn.dropout(batch, 0.5), training
            )

        tfga.Trainer(model, optimizer, loss_fn, 2, 1).train(
            tf.data.Dataset.from_tensor_slices(tf.ones([2, 200]))
        )
        return -model.get_weights()[0].ravel()  # For each unit, how many of the two masks kept it.

    first = count_kept_units(1)
    assert 0.35 < np.mean(first == 1) < 0.65
    if dropout_type == "layer":
        np.testing.assert_array_equal(count_kept_units(1), first)
    if strategy.num_replicas_in_sync == 1:
        assert np.any(count_kept_units(2) != first)


@on("workers")
def test_workers_with_unequal_shards_finish_together(strategy):
    shards = [(2, 4, 6, 8, 10, 20, 30), (12, 14, 16)]
    trainer = create_scalar_trainer(strategy, 4, 1)
    source = lambda context: create_scalars(*shards[context.input_pipeline_id])  # noqa: E731
    assert trainer.train(source)["update"] == 4
    assert get_weight(trainer) == -(8 + 10 + 15 + 30)
    assert trainer.evaluate(source)["loss"] == pytest.approx(-63 * 12.2)


@on("workers")
def test_workers_that_shuffle_differently_are_stopped(strategy):
    dataset = create_scalars(*range(100)).shuffle(100, seed=strategy.cluster_resolver.task_id)
    with pytest.raises(tfga.InputError, match="read different examples"):
        create_scalar_trainer(strategy, 4, 1).train(dataset)


@on("workers")
def test_traffic_per_update_does_not_grow_with_the_micro_batches(strategy):
    def read_loopback_bytes():
        with open("/proc/self/net/dev") as table:
            return next(int(line.split()[1]) for line in table if line.strip().startswith("lo:"))

    with strategy.scope():
        model = keras.Sequential([keras.Input([500]), keras.layers.Dense(500)])
        optimizer = keras.optimizers.SGD()
    sizes = tfga.batch_steps({0: 2, 6: 128})
    trainer = tfga.Trainer(model, optimizer, compute_scalar_loss, sizes, 1, tuning=NO_XLA)
    dataset, byte_counts = tf.data.Dataset.from_tensors(tf.ones(500)).repeat(), []
    for updates in (1, 6, 11):
        trainer.train(dataset, updates)
        byte_counts.append(read_loopback_bytes())
    one_micro_batch, sixty_four = np.diff(byte_counts) / 5
    assert one_micro_batch == pytest.approx(2 * 4 * 500 * 501, rel=0.1)
    assert sixty_four < 1.05 * one_micro_batch


def test_bfloat16_buffers_do_not_stall_on_equal_micro_batches(strategy):
    tuning = tfga.Tuning(buffer_dtype="bfloat16")
    trainer = create_scalar_trainer(strategy, 4096, 1, tuning=tuning)
    trainer.train(create_scalars(*[1] * 4096))
    assert get_weight(trainer) == pytest.approx(
        -1, rel=0.15
    )  # Rounding to nearest would give -1/16.


def test_micro_batches_are_regrouped_padded_and_never_too_large():
    def record_shapes(regroup):
        shapes = []

        def loss_fn(model, batch, training):
            if training:
                tf.numpy_function(lambda words: shapes.append(words.shape), [batch["words"]], [])
            return reference.compute_tagging_loss(model, batch, training)

        examples = [{"words": np.ones(n, int), "labels": np.ones(n, int)} for n in (1, 9, 2, 8, 3)]
        trainer = create_tagging_trainer(
            tf.distribute.get_strategy(), 5, 2, loss_fn, tuning=tfga.Tuning(regroup=regroup)
        )
        trainer.train(reference.create_dataset(examples))
        return shapes

    assert record_shapes(regroup=True) == [(2, 9), (2, 3), (1, 1)]
    assert record_shapes(regroup=False) == [(2, 9), (2, 8), (1, 3)]


def test_any_structure_of_examples_and_an_unbuilt_model():
    def create_example(index):
        grid = tf.RaggedTensor.from_row_lengths(tf.ones(index + 1), [1, index])
        return {"grid": grid, "name": tf.as_string(index), "none": None}, tf.sparse.from_dense(
            [index]
        )

    def loss_fn(model, batch, training):
        fields, sparse = batch
        value = tf.reduce_sum(fields["grid"], [1, 2]) + tf.strings.to_number(fields["name"])
        return compute_scalar_loss(model, value[:, None] + tf.cast(sparse, tf.float32), training)

    model = keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    trainer = tfga.Trainer(model, keras.optimizers.SGD(1.0), loss_fn, 3, 2)
    trainer.train(tf.data.Dataset.range(3).map(create_example))
    assert get_weight(trainer) == -4


def test_examples_stream_whatever_the_batch_size():
    read_count, read_ahead_counts = [0], []

    def generate_examples():
        for read_count[0] in range(1, 401):
            yield np.ones(2**17, np.float32)

    def loss_fn(model, batch, training):
        if training:
            tf.numpy_function(
                lambda _: read_ahead_counts.append(read_count[0] - 4 * len(read_ahead_counts)),
                [batch[0, 0]],
                [],
            )
        return compute_scalar_loss(model, batch[:, :1], training)

    dataset = tf.data.Dataset.from_generator(
        generate_examples, output_signature=tf.TensorSpec([2**17])
    )
    create_scalar_trainer(tf.distribute.get_strategy(), 400, 4, loss_fn).train(dataset)
    assert len(read_ahead_counts) == 100
    assert max(read_ahead_counts) < 100


@on(1, 2)
def test_non_finite_gradients_skip_the_update_and_consecutive_ones_stop_training(strategy, caplog):
    trainer = create_scalar_trainer(strategy, 2, 1)
    dataset = create_scalars(1, 3, 1, np.inf, 2, 4, *[np.nan] * 40)
    assert trainer.train(dataset, 3)["skipped"] == 1
    assert get_weight(trainer) == -5
    assert "Update 2 was skipped" in caplog.text
    with pytest.raises(tfga.RunError, match="last 10 updates were not finite"):
        trainer.train(dataset)
    assert get_weight(trainer) == -5


@on(1, 2)
@pytest.mark.parametrize("name", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_keeps_the_update(strategy, set_precision_policy, name):
    set_precision_policy(name)
    trainer = create_scalar_trainer(strategy, 4, 2)
    overflow = 1e9 if name == "mixed_float16" else np.inf
    dataset = create_scalars(0.25, 0.5, 0.5, 0.75, 1, 1, 1, overflow, 0.5, 0.25)
    assert trainer.train(dataset)["skipped"] == 1
    assert get_weight(trainer) == -0.875
    if name == "mixed_float16":
        assert tfga.compat.optimizers.get_loss_scale(trainer.optimizer) == 2**14


@pytest.mark.parametrize(
    ("options", "dataset", "message"),
    [
        ({"batch_size": 0}, None, "batch_size must be a whole number"),
        ({"micro_batch_size": 1.5}, None, "micro_batch_size must be a whole number"),
        ({}, [1.0], "Expected a `tf.data.Dataset`"),
        ({}, create_scalars(), "The dataset is empty"),
        (
            {},
            tf.data.TextLineDataset("gone.txt").map(tf.strings.to_number),
            "read the dataset: gone",
        ),
        ({}, tf.data.Dataset.from_tensors([1.0, 2]).batch(2).prefetch(1), "it is batched"),
        (
            {"loss_fn": lambda m, b, _: tf.reduce_sum(m(b))},
            create_scalars(1),
            r"must return `\(loss_sum",
        ),
        ({"loss_fn": lambda m, b, _: (m(b), 1)}, create_scalars(1), "Sum it with"),
        ({"loss_fn": lambda m, b, _: (tf.reduce_sum(m(b)), -1)}, create_scalars(1), "negative"),
    ],
)
def test_bad_input_raises_a_descriptive_error(strategy, options, dataset, message):
    create_trainer = functools.partial(
        create_scalar_trainer, strategy, batch_size=2, micro_batch_size=1
    )
    with pytest.raises(tfga.InputError, match=message):
        create_trainer(**options).train(dataset)
