"""The GPU policy's decisions. Without a GPU they run on logical CPU devices."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfga
from tests import reference
from tests.conftest import DEVICE
from tests.devices import gpu_kernels
from tests.markers import distributed, on, requires_keras_3
from tests.reference import assert_all_close, compute_tagging_loss, create_dataset
from tfga.compat.devices import Communication
from tfga.devices import selection
from tfga.devices.gpu import memory
from tfga.devices.gpu.policy import GpuPolicy
from tfga.engine.compiled_loop import CompiledLoop

pytestmark = requires_keras_3
requires_gpu = pytest.mark.skipif(DEVICE != "GPU", reason="needs a GPU")
# Once per window, the message of a failed assertion is selected on the host.
HOST_OPS = {("ArgMax", "int64"), ("Const", "string"), ("GatherV2", "string")}


@pytest.fixture(autouse=True)
def use_gpu_policy(monkeypatch):
    if DEVICE == "CPU":
        device = tf.zeros(()).device
        monkeypatch.setattr(selection, "CpuPolicy", lambda: GpuPolicy(device))
        monkeypatch.setattr(memory.GpuMemory, "get_used_bytes", lambda _: 0)


@pytest.fixture
def traced_loops(monkeypatch):
    """The graph of each compiled loop that has run."""
    graphs, call = {}, CompiledLoop.__call__

    def record_graph(loop, plan):
        graphs[loop._run.graph] = loop  # It keeps the graph's variables alive.
        return call(loop, plan)

    monkeypatch.setattr(CompiledLoop, "__call__", record_graph)
    return graphs


def create_long_sentences(count):
    return reference.create_sentences(count, max_length=70)


@on(1, 2, "workers")
def test_prefetched_unequal_lengths_match_the_full_batch(strategy, monkeypatch):
    monkeypatch.setattr(GpuPolicy, "max_prefetch_bytes", 5000)  # About four examples.
    examples = create_long_sentences(46)
    with strategy.scope():
        model, optimizer = reference.build_tagger(), reference.create_full_optimizer()
    trainer = tfga.Trainer(model, optimizer, compute_tagging_loss, 23, 2)
    # Each worker's shard is padded to another length.
    dataset = create_dataset(examples)
    trainer.train(lambda x: dataset.shard(x.num_input_pipelines, x.input_pipeline_id))
    assert trainer.choices.jit_compile and trainer.choices.lanes == 1
    assert_all_close(model, reference.train_tagger(reference.split_into_batches(examples, 23))[0])


def build_classifier(dropout):
    keras.utils.set_random_seed(1)
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input([None], dtype="int32"),
            layers.Embedding(reference.VOCABULARY_SIZE, 8),
            layers.Conv1D(8, 1, activation="tanh"),
            layers.Dropout(dropout),
            layers.Dense(4),
        ]
    )


def train_classifier(strategy, interface, dropout, micro_batch_size=2):
    """Two updates of 16 examples, with int32 tokens."""
    examples = create_long_sentences(32)
    with strategy.scope():
        model, optimizer = build_classifier(dropout), keras.optimizers.SGD(1.0)
    if interface == "trainer":
        dataset = create_dataset(examples).map(lambda x: {k: tf.cast(x[k], tf.int32) for k in x})
        trainer = tfga.Trainer(model, optimizer, compute_tagging_loss, 16, micro_batch_size)
        trainer.train(dataset)
        return model
    with strategy.scope():
        model.compile(
            optimizer, keras.losses.SparseCategoricalCrossentropy(True, 0), metrics=["acc"]
        )
    x, y = (x.astype("int32") for x in reference.pad_examples(examples).values())
    tfga.prepare(model, micro_batch_size).fit(x, y, 16, shuffle=False, verbose=0)
    return model


@on(1, 2)
@pytest.mark.parametrize("interface", ["trainer", "fit"])
def test_loop_has_gpu_kernels_and_transfers_nothing_between_xla_calls(
    strategy, traced_loops, set_precision_policy, interface
):
    set_precision_policy("mixed_bfloat16")
    train_classifier(strategy, interface, dropout=0.1)
    outer_loop, *inner_loops = gpu_kernels.list_loops(list(traced_loops)[-1])
    assert gpu_kernels.list_ops_without_kernel(outer_loop) <= HOST_OPS
    xla_loops = [
        loop
        for loop in inner_loops
        for graph in gpu_kernels.get_called_graphs(loop)
        if any(map(gpu_kernels.is_xla_call, graph.get_operations()))
    ]
    assert len(xla_loops) == strategy.num_replicas_in_sync
    assert [gpu_kernels.list_transfers(loop) for loop in xla_loops] == [[]] * len(xla_loops)


def test_kernel_walk_finds_host_ops_and_transfers():
    def count_up(ids):
        return tf.while_loop(lambda x: tf.reduce_sum(x) < 9, lambda x: [x + 1], [ids])

    def add_minimum(ids):
        return tf.while_loop(lambda x: x[0] < 9, lambda x: [x + tf.reduce_min(x)], [ids])

    synchronizing, on_host = (
        gpu_kernels.list_loops(tf.function(f).get_concrete_function(tf.ones(2, tf.int64)).graph)[0]
        for f in (count_up, add_minimum)
    )
    assert gpu_kernels.list_transfers(synchronizing)
    assert gpu_kernels.list_ops_without_kernel(on_host) == {("Min", "int64")}


@on(1, 2)
@distributed
def test_weights_cast_once_per_window_give_the_same_updates(
    strategy, traced_loops, set_precision_policy, monkeypatch
):
    def count_copies():
        return sum(variable.dtype == tf.bfloat16 for variable in list(traced_loops)[-1].variables)

    set_precision_policy("mixed_bfloat16")
    cached = train_classifier(strategy, "trainer", dropout=0.0)
    assert count_copies() == 4 * strategy.num_replicas_in_sync  # An embedding is gathered first.
    monkeypatch.setattr(memory.GpuMemory, "get_free_bytes", lambda _: 1000)
    uncached = train_classifier(strategy, "trainer", dropout=0.0)
    assert count_copies() == 0
    assert_all_close(cached, uncached, 1e-3)  # XLA may skip the rounding of an uncached cast.


@on(1, 2)
def test_accumulator_reports_a_negative_weight_at_the_update(strategy):
    with strategy.scope():
        variable, optimizer = tf.Variable(0.0), keras.optimizers.SGD(1.0)
        accumulator = tfga.GradientAccumulator([variable])
    add = tf.function(lambda weight: strategy.run(accumulator, ([tf.constant(1.0)], weight)))
    graph = add.get_concrete_function(tf.constant(1)).graph
    assert "Assert" not in {op.type for op in graph.get_operations()}
    add(tf.constant(-1))
    add(tf.constant(3))
    with pytest.raises(tf.errors.InvalidArgumentError, match="cannot be negative"):
        tf.function(lambda: strategy.run(accumulator.apply, (optimizer,)))()
    assert variable.numpy() == 0


@on(2, "workers")
@pytest.mark.parametrize("communication", [Communication.NCCL, Communication.RING])
def test_all_reduce_sends_only_dtypes_that_its_implementation_has(
    strategy, monkeypatch, communication
):
    monkeypatch.setattr(GpuPolicy, "select_communication", lambda *_: communication)
    with strategy.scope():
        variable, optimizer = tf.Variable([0.0]), keras.optimizers.SGD(1.0)
        accumulator = tfga.GradientAccumulator([variable], wire_dtype="bfloat16")
    update = tf.function(lambda: strategy.run(accumulator.apply, (optimizer,)))
    ops = update.get_concrete_function().graph.get_operations()
    collectives = [op for op in ops if op.type.startswith("CollectiveReduce")]
    assert {op.get_attr("communication_hint").decode().upper() for op in collectives} == {
        communication.value
    }
    sends_bfloat16 = tf.bfloat16 in {op.get_attr("T") for op in collectives}
    assert sends_bfloat16 == (communication is Communication.RING)


@pytest.mark.parametrize(
    ("requested", "logical_count", "expected"),
    [("AUTO", 2, "NCCL"), ("AUTO", 4, "RING"), ("RING", 2, "RING"), ("NCCL", 2, "NCCL")],
)
def test_nccl_is_the_default_between_physical_gpus(monkeypatch, requested, logical_count, expected):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: [None] * 2)
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda _: [None] * logical_count)
    assert GpuPolicy("GPU:0").select_communication(Communication[requested]).value == expected


def train_with_automatic_size(width, batch_size):
    """Each example's activations are `width` floats."""

    def compute_loss(model, batch, training):
        outputs = tf.tanh(model(batch) + tf.linspace(0.0, 1.0, width))
        return tf.reduce_sum(tf.reduce_mean(outputs, 1)), tf.shape(batch)[0]

    model, values = reference.build_scalar_model(), np.linspace(0, 1, batch_size)
    trainer = tfga.Trainer(model, keras.optimizers.SGD(1.0), compute_loss, batch_size)
    trainer.train(reference.create_scalars(*values))
    slope = np.mean(1 - np.tanh(np.linspace(0, 1, width)) ** 2)
    assert_all_close(model, [np.full((1, 1), -slope * values.mean())])
    return trainer.choices


@pytest.mark.skipif(DEVICE == "GPU", reason="the next test uses the real allocator")
def test_size_is_the_largest_within_the_device_budget(monkeypatch):
    sizes, measure_seconds = [], tfga.autotune.benchmark.BenchmarkRunner.measure_seconds

    def record_size(runner, size, *args, **kwargs):
        sizes.append(size)
        return measure_seconds(runner, size, *args, **kwargs)

    monkeypatch.setattr(tfga.autotune.benchmark.BenchmarkRunner, "measure_seconds", record_size)
    monkeypatch.setattr(memory, "get_memory_limit_bytes", lambda _: 16 << 30)
    monkeypatch.setattr(tf.config.experimental, "reset_memory_stats", lambda _: None)
    monkeypatch.setattr(
        tf.config.experimental, "get_memory_info", lambda _: {"peak": sizes[-1] << 30}
    )
    choices = train_with_automatic_size(width=4, batch_size=64)
    assert (choices.micro_batch_size, choices.jit_compile, max(sizes)) == (8, True, 8)


@requires_gpu
def test_size_fits_the_gpu():
    choices = train_with_automatic_size(width=1 << 22, batch_size=512)  # 8 GB in one tensor.
    assert 8 <= choices.micro_batch_size <= 64 and choices.jit_compile


@requires_gpu
@pytest.mark.parametrize("is_mean", [False, True])
def test_checks_tell_a_sum_from_a_mean_under_tf32(is_mean):
    def compute_loss(model, batch, training):
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch[1], model(batch[0]))
        return (tf.reduce_mean if is_mean else tf.reduce_sum)(losses), tf.size(losses)

    layers, rng = keras.layers, np.random.default_rng(0)
    model = keras.Sequential(
        [
            keras.Input([16, 16, 32]),
            *(layers.Conv2D(64, 3, activation="relu") for _ in range(3)),
            layers.Flatten(),
            *(layers.Dense(512, "relu") for _ in range(3)),
            layers.Dense(16),
        ]
    )
    images, labels = rng.normal(size=(32, 16, 16, 32)).astype("float32"), rng.integers(16, size=32)
    dataset = tf.data.Dataset.from_tensor_slices((images, labels))
    tf.config.experimental.enable_tensor_float_32_execution(True)
    try:
        assert bool(tfga.verify(model, compute_loss, dataset)) != is_mean
        if not is_mean:
            tfga.Trainer(model, keras.optimizers.SGD(0.1), compute_loss, 32, 8).train(dataset)
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(False)
