"""The independent reference: full batches, dense gradients, and no code from tfga."""

import keras
import numpy as np
import tensorflow as tf

VOCABULARY_SIZE = 12
IS_KERAS_3 = keras.__version__ >= "3"


def assert_all_close(actual, expected, tolerance=1e-5):
    """Compares the weights of two models, or two lists of arrays."""
    actual, expected = (getattr(value, "weights", value) for value in (actual, expected))
    for actual_value, expected_value in zip(actual, expected, strict=True):
        for component in get_replica_values(actual_value):
            np.testing.assert_allclose(
                component, get_replica_values(expected_value)[0], rtol=0, atol=tolerance
            )


def get_replica_values(variable):
    if type(variable).__module__.startswith("keras.src.backend"):
        variable = variable.value
    return [np.asarray(component).copy() for component in getattr(variable, "values", [variable])]


def create_sentences(count, seed=0, max_length=7):
    """Words and a label for each, of unequal length. Label 0 is masked, sometimes throughout."""
    rng = np.random.default_rng(seed)
    examples = []
    for index in range(count):
        length = rng.integers(1, max_length + 1)
        labels = rng.integers(0, 4, length) * (index % 5 != 3)
        examples.append({"words": rng.integers(1, VOCABULARY_SIZE, length), "labels": labels})
    return examples


def create_dataset(examples):
    ragged = {name: tf.ragged.constant([e[name] for e in examples]) for name in ("words", "labels")}
    return tf.data.Dataset.from_tensor_slices(ragged)


def pad_examples(examples, length=None):
    length = length or max((len(example["words"]) for example in examples), default=1)
    return {
        name: np.array(
            [np.pad(e[name], (0, length - len(e[name]))) for e in examples], np.int64
        ).reshape(-1, length)
        for name in ("words", "labels")
    }


def build_tagger(dropout=0.0, penalty=0.01):
    keras.utils.set_random_seed(1)
    regularizer = keras.regularizers.L2(penalty) if penalty else None
    return keras.Sequential(
        [
            keras.Input([None], dtype="int64"),
            keras.layers.Embedding(VOCABULARY_SIZE, 6),
            keras.layers.Dense(5, "tanh", kernel_regularizer=regularizer),
            keras.layers.Dropout(dropout),
            keras.layers.Dense(4),
        ]
    )


def compute_tagging_loss(model, batch, training):
    logits = tf.cast(model(batch["words"], training=training), tf.float32)
    losses = -tf.reduce_sum(tf.nn.log_softmax(logits) * tf.one_hot(batch["labels"], 4), -1)
    mask = tf.cast(batch["labels"] > 0, tf.float32)
    return tf.reduce_sum(losses * mask), tf.reduce_sum(mask)


def create_full_optimizer():
    """Uses every per-update feature: a schedule, clipping, decay and EMA."""
    rate = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.8)
    return keras.optimizers.AdamW(
        rate, 0.1, epsilon=1e-3, global_clipnorm=0.2, use_ema=True, ema_momentum=0.7
    )


def apply_full_batch_update(model, optimizer, loss_fn, batch, variables=None):
    variables = variables or model.trainable_variables
    with tf.GradientTape() as tape:
        loss_sum, weight = loss_fn(model, batch, True)[:2]
        if weight == 0:
            return None
        loss = loss_sum / tf.cast(weight, loss_sum.dtype) + sum(model.losses)
    gradients = [
        g if g is None else tf.convert_to_tensor(g) for g in tape.gradient(loss, variables)
    ]
    optimizer.apply_gradients(zip(gradients, variables, strict=True))
    return float(loss)


def train_tagger(batches, create_optimizer=create_full_optimizer, **options):
    """Returns the model, its optimizer and each batch's loss."""
    model, optimizer = build_tagger(**options), create_optimizer()
    losses = [
        apply_full_batch_update(model, optimizer, compute_tagging_loss, pad_examples(batch))
        for batch in batches
    ]
    return model, optimizer, losses


def split_into_batches(examples, size):
    return [examples[start : start + size] for start in range(0, len(examples), size)]


def get_optimizer_variables(optimizer):
    return optimizer.variables() if callable(optimizer.variables) else optimizer.variables


FEATURES, TARGETS = np.random.default_rng(0).normal(size=(2, 24, 4)).astype("float32")


def create_pairs():
    return tf.data.Dataset.from_tensor_slices((FEATURES, TARGETS))


def build_regressor(*hidden_layers):
    """`hidden_layers` are functions, so that the layers' weights come from the same seed."""
    keras.utils.set_random_seed(1)
    first, last = keras.layers.Dense(4, "tanh"), keras.layers.Dense(4)
    return keras.Sequential(
        [keras.Input([4]), first, *(create_layer() for create_layer in hidden_layers), last]
    )


def compute_squared_error(model, batch, training):
    errors = tf.reduce_mean((model(batch[0], training=training) - batch[1]) ** 2, -1)
    return tf.reduce_sum(errors), tf.size(errors)


def train_regressor(model, optimizer, start, end, batch_size, loss_fn=compute_squared_error):
    """Full-batch updates on the rows from `start` to `end`. Returns the last loss."""
    for first in range(start, end, batch_size):
        rows = np.arange(first, min(first + batch_size, end)) % len(FEATURES)
        loss = apply_full_batch_update(model, optimizer, loss_fn, (FEATURES[rows], TARGETS[rows]))
    return loss


def build_scalar_model(**options):
    """One weight, starting at 0, whose gradient for an example is that example."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", **options)
    return keras.Sequential([keras.Input([1]), dense])


def compute_scalar_loss(model, batch, training):
    return tf.reduce_sum(model(batch, training=training)), tf.shape(batch)[0]


def create_scalars(*values):
    return tf.data.Dataset.from_tensor_slices(np.array(values, np.float32).reshape(-1, 1))
