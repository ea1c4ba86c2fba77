"""The TensorFlow candidates. Each factory returns a function that runs a number of updates."""

import functools
import tempfile
import time
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

import tfga
from benchmark import keras_models, workloads
from tfga.tasks.pretrained.language_model import hub_lm_loss

Train = Callable[[int], None]
_INFERENCE_WARM_UP_SECONDS = 9


def synchronize_gpu() -> None:
    if tf.config.list_logical_devices("GPU"):
        tf.test.experimental.sync_devices()


class Job:
    """A workload's model and examples under a strategy. They are equal for all candidates."""

    def __init__(self, workload: workloads.Workload, strategy: tf.distribute.Strategy) -> None:
        self.workload, self.strategy, is_padded = workload, strategy, workload.is_padded
        self.round_size = workload.micro_batch_size * strategy.num_replicas_in_sync
        self.batch_size = self.round_size * workload.steps
        inputs, labels = workloads.generate_examples(
            workload, workload.updates_per_epoch * self.batch_size
        )
        stacked = (
            (_stack_ragged if is_padded else np.stack)(inputs),
            (_stack_ragged if workload.predicts_tokens and is_padded else np.stack)(labels),
        )
        with tf.device("CPU:0"):
            examples = tf.data.Dataset.from_tensor_slices(stacked)
        self.dataset = (examples.map(lambda *pair: pair) if is_padded else examples).repeat()
        with strategy.scope():
            self.model = keras_models.build_model(workload, inputs[0].shape)

    def create_adam(self, **options) -> keras.optimizers.Optimizer:
        # With the usual epsilon, Adam turns rounding in a gradient near 0 into a full step.
        with self.strategy.scope():
            return keras.optimizers.Adam(1e-3, epsilon=1e-3, **options)

    def loss_fn(self, model, batch, training):
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
            batch[1], tf.cast(model(batch[0], training=training), tf.float32)
        )
        min_label = 1 if self.workload.predicts_tokens else 0  # Token 0 is padding.
        mask = tf.cast(batch[1] >= min_label, tf.float32)
        return tf.reduce_sum(losses * mask), tf.reduce_sum(mask)

    def create_batches(self, size: int, xla: bool) -> tf.data.Dataset:
        batch = self.dataset.padded_batch if self.workload.is_padded else self.dataset.batch
        batches = batch(size, drop_remainder=True)
        if self.workload.is_padded and xla:
            batches = batches.map(lambda *pair: tuple(map(_pad_to_multiple, pair)))
        # Autotuning's thread can take 0.4 s to stop, which each call of `fit` would wait for.
        options = tf.data.Options()
        options.autotune.enabled = False
        return batches.prefetch(2 * self.batch_size // size).with_options(options)


def _pad_to_multiple(x: tf.Tensor) -> tf.Tensor:
    return (
        x
        if x.shape.rank == 1
        else tf.pad(x, [[0, 0], [0, -tf.shape(x)[1] % workloads.XLA_LENGTH_STEP]])
    )


def _stack_ragged(rows: list[np.ndarray]) -> tf.RaggedTensor:
    return tf.RaggedTensor.from_row_lengths(np.concatenate(rows), [len(row) for row in rows])


def create_trainer(job: Job, loss_fn=None, model_dir=None, **tuning) -> tfga.Trainer:
    components = job.model, job.create_adam(), loss_fn or job.loss_fn
    sizes = job.batch_size, job.workload.micro_batch_size
    return tfga.Trainer(*components, *sizes, model_dir=model_dir, tuning=tfga.Tuning(**tuning))


def create_trainer_loop(job: Job, loss_fn=None, saves=False, **tuning) -> Train:
    model_dir = tempfile.mkdtemp() if saves else None  # The benchmark removes it.
    trainer = create_trainer(job, loss_fn, model_dir, **tuning)

    def train(updates: int) -> None:
        trainer.train(job.dataset, trainer.update + updates)
        # The warm-up lasts until the run is long enough for the trainer to choose its compiler.
        while trainer.update > 1 and trainer.choices.jit_compile is None:
            trainer.train(job.dataset, trainer.update + 2 * job.workload.updates_per_epoch)
        if saves:
            trainer.export(f"{model_dir}/model.keras")

    return train


def create_shipped_loss_loop(job: Job, **tuning) -> Train:
    """With the chunked loss of `finetune_lm.gin`."""

    def compute_loss(model, batch, training):
        inputs = {"inputs": batch[0], "targets": batch[1], "counts": batch[1] > 0}
        return hub_lm_loss(model.layers[-1], inputs, training)

    return create_trainer_loop(job, compute_loss, **tuning)


def _encode_batch(model, batch, training):
    return model(batch[0], training=training)


def _compute_in_batch_loss(outputs):
    logits = tf.matmul(*tf.split(outputs, 2, axis=1), transpose_b=True)
    diagonal_indices = tf.range(tf.shape(logits)[0])
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(diagonal_indices, logits))


def _create_custom_loop(job: Job, add, apply, xla: bool, size: int = 0, steps: int = 0) -> Train:
    """The usual custom loop: a compiled micro-step and a compiled update, driven from Python."""
    strategy, variables = job.strategy, job.model.trainable_variables
    is_single_replica = strategy.num_replicas_in_sync == 1

    def compute_gradients(batch):
        with tf.GradientTape() as tape:
            total, weight = job.loss_fn(job.model, batch, True)
        return add(tape.gradient(total, variables), weight)

    def compile_function(function, xla):
        run = function if is_single_replica else lambda *args: strategy.run(function, args)
        return tf.function(run, jit_compile=xla, reduce_retracing=True)

    micro_step, update = compile_function(compute_gradients, xla), compile_function(apply, xla)
    batches = job.create_batches(size or job.round_size, xla)
    batches = iter(
        batches if is_single_replica else strategy.experimental_distribute_dataset(batches)
    )

    def train(updates: int) -> None:
        for _ in range(updates):
            for _ in range(steps or job.workload.steps):
                micro_step(next(batches))
            update()

    return train


def create_accumulator_loop(job: Job, xla: bool = False) -> Train:
    accumulator = tfga.GradientAccumulator(job.model.trainable_variables)
    optimizer = job.create_adam()
    return _create_custom_loop(job, accumulator, lambda: accumulator.apply(optimizer), xla)


def create_manual_loop(job: Job, xla: bool = False, reduce_each: bool = False) -> Train:
    variables, optimizer = job.model.trainable_variables, job.create_adam()
    replica_local_options = {
        "synchronization": tf.VariableSynchronization.ON_READ,
        "aggregation": tf.VariableAggregation.SUM,
    }
    with job.strategy.scope():
        optimizer.build(variables)
        *buffers, weight_sum = (
            tf.Variable(tf.zeros(shape), **replica_local_options)
            for shape in [*(variable.shape for variable in variables), ()]
        )

    def add(gradients, weight):
        gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
        if reduce_each:
            gradients = tf.distribute.get_replica_context().all_reduce("MEAN", gradients)
        for total, gradient in zip(buffers, gradients, strict=True):
            total.assign_add(gradient)
        weight_sum.assign_add(weight)

    def apply():
        weight = tf.distribute.get_replica_context().all_reduce("SUM", tf.identity(weight_sum))
        optimizer.apply([total / weight for total in buffers], variables)
        for total in [*buffers, weight_sum]:
            total.assign(tf.zeros_like(total))

    return _create_custom_loop(job, add, apply, xla)


def create_full_batch_loop(job: Job, xla: bool = False) -> Train:
    variables, optimizer = job.model.trainable_variables, job.create_adam()

    def step(gradients, weight):
        weight = tf.distribute.get_replica_context().all_reduce("SUM", weight)
        optimizer.apply(
            [tf.convert_to_tensor(gradient) / weight for gradient in gradients], variables
        )

    return _create_custom_loop(job, step, lambda: None, xla, size=job.batch_size, steps=1)


def _create_fit_loop(job: Job, optimizer, xla: bool, prepare=None, steps: int = 0) -> Train:
    """`steps` are the batches of an update."""
    steps, is_single_replica = steps or job.workload.steps, job.strategy.num_replicas_in_sync == 1
    loss = keras_models.create_loss(job.workload)
    with job.strategy.scope():
        job.model.compile(
            optimizer, loss, jit_compile=xla, steps_per_execution=steps if is_single_replica else 1
        )
    model = prepare(job.model) if prepare else job.model
    batches = job.create_batches(job.batch_size // steps, xla and not prepare)
    completed_updates = 0

    def fit_updates(updates: int) -> None:
        nonlocal completed_updates
        # `fit` restarts its dataset on each call, so skip to the current position in the epoch.
        offset = completed_updates % job.workload.updates_per_epoch * steps
        model.fit(batches.skip(offset).take(updates * steps), verbose=0, shuffle=False)
        completed_updates += updates

    def train(updates: int) -> None:
        fit_updates(updates)
        # As for the trainer, the warm-up lasts until the compiler is chosen.
        while prepare and completed_updates > 1 and _is_xla_postponed(model):
            fit_updates(2 * job.workload.updates_per_epoch)

    return train


def _is_xla_postponed(model: keras.Model) -> bool:
    return model.train_function.runner.config.get_choices().jit_compile is None


def create_prepared_fit_loop(job: Job) -> Train:
    prepare = functools.partial(tfga.prepare, micro_batch_size=job.workload.micro_batch_size)
    return _create_fit_loop(job, job.create_adam(), False, prepare, steps=1)


def create_wrapped_fit_loop(job: Job) -> Train:
    with job.strategy.scope():
        optimizer = tfga.AccumulationOptimizer(job.create_adam(), job.workload.steps)
    return _create_fit_loop(job, optimizer, False, tfga.prepare)


def create_keras_fit_loop(job: Job, xla: bool = False) -> Train:
    steps = job.workload.steps
    return _create_fit_loop(
        job, job.create_adam(gradient_accumulation_steps=steps if steps > 1 else None), xla
    )


def _extend_warm_up(run_batches: Train) -> Train:
    """The second call lasts until tfga has run long enough to choose its compiler."""
    call_count = 0

    def run_after_warm_up(batch_count: int) -> None:
        nonlocal call_count
        call_count, end_time = call_count + 1, time.perf_counter() + _INFERENCE_WARM_UP_SECONDS
        while call_count == 2 and time.perf_counter() < end_time:
            run_batches(32)
        run_batches(batch_count)

    return run_after_warm_up


def create_trainer_inference_loop(job: Job, method: str) -> Train:
    run = getattr(create_trainer(job), method)
    return _extend_warm_up(lambda count: run(job.dataset.take(count * job.batch_size)))


def create_keras_inference_loop(job: Job, method: str, xla=False, prepares=False) -> Train:
    steps = 1 if prepares else job.workload.steps
    loss = keras_models.create_loss(job.workload)
    job.model.compile(loss=loss, jit_compile=xla, steps_per_execution=steps)
    model = tfga.prepare(job.model, job.workload.micro_batch_size) if prepares else job.model
    batches, run = job.create_batches(job.batch_size // steps, xla), getattr(model, method)

    def run_batches(batch_count: int) -> None:
        run(batches.take(batch_count * steps), verbose=0)

    return _extend_warm_up(run_batches) if prepares else run_batches


FACTORY_BY_NAME = {
    "trainer": create_trainer_loop,
    "trainer-bf16": functools.partial(create_trainer_loop, buffer_dtype="bfloat16"),
    "trainer-saving": functools.partial(create_trainer_loop, saves=True),
    "trainer-sharded": functools.partial(create_trainer_loop, shard_optimizer=True),
    "sharded-saving": functools.partial(create_trainer_loop, shard_optimizer=True, saves=True),
    "trainer-chunked": create_shipped_loss_loop,
    "low-memory": functools.partial(create_shipped_loss_loop, recompute=True),
    "trainer-plain": functools.partial(create_trainer_loop, jit_compile=False),
    "trainer-xla": functools.partial(create_trainer_loop, jit_compile=True),
    "coupled": functools.partial(
        create_trainer_loop, loss_fn=tfga.CoupledLoss(_encode_batch, _compute_in_batch_loss)
    ),
    "fit": create_prepared_fit_loop,
    "fit-wrapper": create_wrapped_fit_loop,
    "reduce-each": functools.partial(create_manual_loop, reduce_each=True),
}
for name, factory in {
    "accumulator": create_accumulator_loop,
    "keras": create_keras_fit_loop,
    "by-hand": create_manual_loop,
    "big-batch": create_full_batch_loop,
}.items():
    FACTORY_BY_NAME |= {name: factory, f"{name}-xla": functools.partial(factory, xla=True)}
for method in ("evaluate", "predict"):
    create_keras_loop = functools.partial(create_keras_inference_loop, method=method)
    FACTORY_BY_NAME |= {
        f"trainer-{method}": functools.partial(create_trainer_inference_loop, method=method),
        f"fit-{method}": functools.partial(create_keras_loop, prepares=True),
        f"keras-{method}": create_keras_loop,
        f"keras-xla-{method}": functools.partial(create_keras_loop, xla=True),
    }
