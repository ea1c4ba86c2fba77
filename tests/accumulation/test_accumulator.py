import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tfga
from tests import reference
from tests.markers import on, requires_keras_3
from tests.reference import assert_all_close


def get_replica_entry(values):
    """The calling replica's entry."""
    return tf.gather(values, tf.distribute.get_replica_context().replica_id_in_sync_group)


class ScalarRun:
    """One weight at 0, with an accumulator that takes gradients per replica."""

    def __init__(self, strategy, create_optimizer=lambda: keras.optimizers.SGD(1.0), compiled=True):
        self.strategy = strategy
        with strategy.scope():
            self.w, self.optimizer = tf.Variable(0.0), create_optimizer()
            self.accumulator = tfga.GradientAccumulator([self.w])
        wrap = tf.function if compiled else lambda function: function
        self._add = wrap(
            lambda g, w: strategy.run(
                lambda: self.accumulator([get_replica_entry(g)], get_replica_entry(w))
            )
        )
        self.apply = wrap(lambda: strategy.run(lambda: self.accumulator.apply(self.optimizer)))

    def add(self, *replica_inputs):
        """Takes a (summed gradient, weight) pair per replica. The other replicas get nothing."""
        padded = [
            *replica_inputs,
            *[(0, 0)] * (self.strategy.num_replicas_in_sync - len(replica_inputs)),
        ]
        self._add(*tf.unstack(tf.constant(padded, tf.float32), axis=1))

    def run_window(self, *gradients):
        for gradient in gradients:
            self.add((gradient, 1))
        self.apply()
        return float(self.w.numpy())


@on(1, 2, 3, "workers")
def test_any_split_matches_the_full_batch_update(strategy):
    replica_count, examples = strategy.num_replicas_in_sync, reference.create_sentences(200)
    with strategy.scope():
        model, optimizer = reference.build_tagger(penalty=0), reference.create_full_optimizer()
        accumulator = tfga.GradientAccumulator(model.trainable_variables)
    expected, expected_optimizer = (
        reference.build_tagger(penalty=0),
        reference.create_full_optimizer(),
    )

    def accumulate_micro_batch(batch, boundaries):
        local_batch = {
            name: value[get_replica_entry(boundaries[:-1]) : get_replica_entry(boundaries[1:])]
            for name, value in batch.items()
        }
        with tf.GradientTape() as tape:
            loss, tokens = reference.compute_tagging_loss(model, local_batch, True)
        accumulator(tape.gradient(loss, model.trainable_variables), weight=tokens)

    add = tf.function(
        lambda *args: strategy.run(accumulate_micro_batch, args), reduce_retracing=True
    )
    update = tf.function(lambda: strategy.run(lambda: accumulator.apply(optimizer)))
    sizes = st.lists(st.integers(0, 4), min_size=replica_count, max_size=replica_count)

    @settings(max_examples=12)
    @given(st.lists(sizes, min_size=1, max_size=4), st.integers(0, 150))
    def check_window(rounds, start):
        window = examples[start : start + int(np.sum(rounds))]
        batch, example_count = reference.pad_examples(window, 7), 0
        for replica_sizes in rounds:
            add(batch, tf.constant(example_count + np.cumsum([0, *replica_sizes])))
            example_count += sum(replica_sizes)
        update()
        reference.apply_full_batch_update(
            expected, expected_optimizer, reference.compute_tagging_loss, batch
        )
        assert_all_close(model, expected)

    check_window()
    assert expected_optimizer.iterations.numpy() > 5
    assert_all_close(*map(reference.get_optimizer_variables, (optimizer, expected_optimizer)))


@on(1, 2, "workers")
@pytest.mark.parametrize("compiled", [False, True])
def test_weights_determine_the_mean(strategy, compiled):
    run = ScalarRun(strategy, compiled=compiled)
    run.add((4, 1))
    run.add((0, 3))
    assert run.run_window() == -1  # A mean of means gives -2.
    assert run.run_window(2, 4) == -4  # A short window counts at its true size.
    run.add((6, 2))  # Any other replica has an empty micro-batch.
    assert run.run_window() == -7
    run.add((0, 0))
    assert run.run_window() == -7
    assert run.optimizer.iterations.numpy() == 3


@on(2, "workers")
def test_replicas_differ_inside_a_window_and_clip_after_the_reduce(strategy):
    run = ScalarRun(strategy, lambda: keras.optimizers.SGD(1.0, clipvalue=1))
    run.add((3, 0.25), (-2.5, 0.75))
    differences = strategy.run(lambda: run.accumulator.gradients[0] - get_replica_entry([3, -2.5]))
    assert all(difference == 0 for difference in strategy.experimental_local_results(differences))
    assert run.run_window() == -0.5


@on(1, 2, 3)
def test_without_weights_it_steps_as_the_optimizer_does(strategy):
    with strategy.scope():
        actual, expected = tf.Variable([1.0, 2.0]), tf.Variable([1.0, 2.0])
        first, second = (keras.optimizers.SGD(0.1, momentum=0.9) for _ in range(2))
        second.build([expected])  # Keras 3.15 cannot do so by itself under a strategy.
        accumulator = tfga.GradientAccumulator()

    def step():
        gradient = get_replica_entry([[1.0, -2.0], [0.5, 3.0], [4.0, 0.0]])
        for _ in range(3):
            accumulator([gradient])
        accumulator.apply(first, [actual])
        second.apply_gradients([(gradient, expected)])

    compiled = tf.function(lambda: strategy.run(step))
    compiled(), compiled()
    assert_all_close([actual], [expected], 1e-6)
    # The optimizer still reduces by itself when used directly.
    strategy.run(
        lambda: [
            o.apply_gradients([(get_replica_entry(tf.eye(3, 2)), v)])
            for o, v in ((first, actual), (second, expected))
        ]
    )
    assert_all_close([actual], [expected], 1e-6)


def test_the_optimizer_is_unchanged_between_updates(strategy):
    run = ScalarRun(strategy, lambda: keras.optimizers.AdamW(0.1, weight_decay=0.5))
    run.run_window(1)
    state = [run.w, *reference.get_optimizer_variables(run.optimizer)]
    before = [variable.numpy() for variable in state]
    for _ in range(3):
        run.add((1, 1))
    assert_all_close(state, before, 0)


def test_schedules_count_updates(strategy):
    rate = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    run = ScalarRun(strategy, lambda: keras.optimizers.SGD(rate))
    run.run_window(1, 1, 1, 1)
    assert run.run_window(1, 1, 1, 1) == -1.5


@requires_keras_3
@on(1, 2, "workers")
def test_overflow_on_one_replica_skips_one_update_on_all(strategy):
    run = ScalarRun(
        strategy,
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), initial_scale=8.0),
    )
    run.add(*[(8, 1), (np.inf, 1)][-strategy.num_replicas_in_sync :])
    assert run.run_window(8) == 0
    assert_all_close([run.w, run.optimizer.dynamic_scale], [0, 4], 0)
    assert run.run_window(4, 12) == -2


@requires_keras_3
def test_a_loss_scale_traced_as_a_constant_is_rejected():
    w, optimizer = tf.Variable(0.0), keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    accumulator = tfga.GradientAccumulator([w])
    step = tf.function(lambda: accumulator([optimizer.scale_loss(w + 1)]))
    step()
    with pytest.raises(ValueError, match=r"optimizer\.build"):
        accumulator.apply(optimizer)


def test_buffers_are_at_least_float32():
    accumulator = tfga.GradientAccumulator([tf.Variable(0, dtype=tf.bfloat16)])
    add = tf.function(lambda: accumulator([tf.ones((), tf.bfloat16)]))
    for _ in range(1024):
        add()
    assert accumulator.gradients[0] == 1024


def test_bfloat16_buffers_round_without_bias():
    accumulator = tfga.GradientAccumulator(
        [tf.Variable(tf.zeros([4000, 2]))], buffer_dtype="bfloat16"
    )
    rows = tf.IndexedSlices(tf.fill([4000, 2], 0.5), tf.range(4000) // 2)
    add = tf.function(lambda: [accumulator([gradient]) for gradient in (tf.ones([4000, 2]), rows)])
    for _ in range(512):
        add()
    sums = tf.cast(accumulator.gradients[0], tf.float32)
    assert accumulator.gradients[0].dtype == tf.bfloat16
    np.testing.assert_allclose([np.mean(sums[:2000]), np.mean(sums[2000:])], [1024, 512], rtol=3e-3)


@on(2)
def test_bfloat16_communication_rounds_gradients_but_not_weights(strategy):
    with strategy.scope():
        w, optimizer = tf.Variable(0.0), keras.optimizers.SGD(1.0)
        accumulator = tfga.GradientAccumulator([w], wire_dtype="bfloat16")
    step = tf.function(
        lambda: strategy.run(lambda: (accumulator([257.0], 257), accumulator.apply(optimizer)))
    )
    step()
    assert w.numpy() == pytest.approx(-256 / 257)


def test_sparse_gradients_make_the_dense_update():
    actual, expected = tf.Variable(tf.ones([4, 2])), tf.Variable(tf.ones([4, 2]))
    accumulator = tfga.GradientAccumulator()

    @tf.function
    def add(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(actual, ids))
        accumulator(tape.gradient(loss, [actual]), weight=len(ids))

    add([1, 1]), add([2])
    accumulator.apply(keras.optimizers.Adam(0.1), [actual])
    keras.optimizers.Adam(0.1).apply_gradients(
        [(tf.constant([[0.0] * 2, [2] * 2, [1] * 2, [0] * 2]) / 3, expected)]
    )
    assert_all_close([actual], [expected], 1e-6)
    ops = {op.type for op in add.get_concrete_function([2]).graph.get_operations()}
    assert "ResourceScatterAdd" in ops
    assert "UnsortedSegmentSum" not in ops


@on(1, 2)
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("wrap", [lambda function: function, tf.function])
def test_a_variable_without_a_gradient_in_the_window_is_unchanged(strategy, wrap):
    with strategy.scope():
        a, b = tf.Variable(1.0), tf.Variable(1.0)
        optimizer = keras.optimizers.SGD(1.0, weight_decay=0.5)
        accumulator = tfga.GradientAccumulator()
    add = wrap(lambda gradients: strategy.run(lambda: accumulator(gradients, weight=1)))
    apply = wrap(lambda: strategy.run(lambda: accumulator.apply(optimizer, [a, b])))
    add([2.0, None]), apply()
    assert_all_close([a, b], [-1.5, 1], 0)
    add([None, 4.0]), apply()
    assert_all_close([a, b], [-1.5, -3.5], 0)


def test_an_optimizer_that_xla_cannot_compile_still_steps(strategy):
    run = ScalarRun(strategy, lambda: keras.optimizers.SGD(PythonRate()))
    assert run.run_window(2, 4) == -1.5


class PythonRate(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return tf.reshape(tf.numpy_function(lambda: np.float32(0.5), [], tf.float32), [])


@on(1, 2)
def test_step_gradients_and_reset_support_a_manual_loop(strategy):
    accumulator = tfga.GradientAccumulator()  # Outside the scope, as such loops may have it.
    with pytest.raises(ValueError, match="Call the accumulator first"):
        accumulator.gradients  # noqa: B018
    with strategy.scope():
        w, optimizer = tf.Variable(0.0), keras.optimizers.SGD(1.0)
    for value in (1.0, 2.0):
        strategy.run(lambda value: accumulator([value, None]), [value])
    assert accumulator.step == 2
    assert accumulator.gradients[1] is None
    strategy.run(lambda: optimizer.apply_gradients([(accumulator.gradients[0], w)]))
    assert w.numpy() == -3 * strategy.num_replicas_in_sync
    accumulator.reset()
    assert (accumulator.step, accumulator.gradients[0]) == (0, 0)


@on(1, 2, 3, "workers")
@pytest.mark.parametrize("direction", ["from one replica", "to one replica"])
def test_a_partial_window_restores_on_any_number_of_replicas(strategy, tmp_path, direction):
    strategies = [tf.distribute.get_strategy(), strategy]
    first, second = map(ScalarRun, strategies if direction.startswith("from") else strategies[::-1])
    first.add((1, 1)), first.add((2, 1))
    path = tf.train.Checkpoint(accumulator=first.accumulator).write(str(tmp_path / "window"))
    tf.train.Checkpoint(accumulator=second.accumulator).read(path).expect_partial()
    assert second.accumulator.step == 2
    assert second.run_window(3, 6) == pytest.approx(-3, abs=1e-6)


def test_a_restored_window_can_be_applied_before_any_call(tmp_path):
    first, second, w = tfga.GradientAccumulator(), tfga.GradientAccumulator(), tf.Variable(0.0)
    first([6.0], weight=2)
    path = tf.train.Checkpoint(accumulator=first).write(str(tmp_path / "window"))
    tf.train.Checkpoint(accumulator=second).read(path)
    second.apply(keras.optimizers.SGD(1.0), [w])
    assert w.numpy() == -3


@pytest.mark.parametrize(
    ("gradients", "weight", "message"),
    [
        ([tf.zeros(2)], None, "Expected 2 gradients"),
        ([tf.ones(2), tf.zeros(2)], None, r"Gradient 1 has shape \(2,\)"),
        ([None, None], None, "inside the tape"),
        ([tf.ones(2), 0.0], -1, "cannot be negative"),
        ([tf.ones(2), 0.0], [1, 1], "must be a scalar"),
    ],
)
def test_misuse_raises_a_descriptive_error_and_adds_nothing(gradients, weight, message):
    accumulator = tfga.GradientAccumulator([tf.Variable([0.0, 0.0]), tf.Variable(0.0)])
    with pytest.raises(ValueError, match=message):
        accumulator(gradients, weight)
    assert not accumulator.gradients[0].numpy().any()


def test_a_negative_weight_is_caught_in_a_graph_too(strategy):
    with pytest.raises(tf.errors.InvalidArgumentError, match="cannot be negative"):
        ScalarRun(strategy).add((1, -1))


@on(2)
def test_the_wrong_context_or_scope_raises_a_descriptive_error(strategy):
    run = ScalarRun(strategy)
    with strategy.scope(), pytest.raises(RuntimeError, match=r"strategy\.run"):
        run.accumulator([1.0])
    run.optimizer = keras.optimizers.SGD()
    with pytest.raises(ValueError, match=r"scope"):
        run.run_window(1)


@on(2, "workers")
def test_only_apply_communicates_and_only_once(strategy):
    with strategy.scope():
        model, optimizer = reference.build_tagger(), keras.optimizers.Adam()
        accumulator = tfga.GradientAccumulator(model.trainable_variables)

    def count_collectives(function):
        graph = (
            tf.function(lambda: strategy.run(function)).get_concrete_function().graph.as_graph_def()
        )
        nodes = [
            *graph.node,
            *(node for definition in graph.library.function for node in definition.node_def),
        ]
        return sum(node.op.startswith("Collective") for node in nodes)

    gradients = [tf.ones(variable.shape) for variable in model.trainable_variables]
    assert count_collectives(lambda: accumulator(gradients, 3)) == 0
    assert count_collectives(lambda: accumulator.apply(optimizer)) == len(
        strategy.extended.worker_devices
    )


@pytest.mark.parametrize("pass_variables", [True, False])
def test_a_restored_window_survives_a_save_and_replaces_a_later_one(tmp_path, pass_variables):
    variable = tf.Variable(0.0)
    first, second, third = (
        tfga.GradientAccumulator([variable] if pass_variables else None) for _ in range(3)
    )
    first([6.0], weight=3)
    third([100.0], weight=1)
    for source, target in ((first, second), (second, third)):
        path = tf.train.Checkpoint(accumulator=source).save(str(tmp_path / "window"))
        tf.train.Checkpoint(accumulator=target).restore(path).assert_consumed()
    third([2.0], weight=1)
    third.apply(keras.optimizers.SGD(1.0), [variable])
    assert variable.numpy() == -2
