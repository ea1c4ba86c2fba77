"""Frozen variables, which a run stores once."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfga
from tests import reference
from tests.helpers import NO_XLA, list_checkpoints
from tests.markers import on
from tests.reference import assert_all_close

X = np.random.default_rng(0).normal(size=(24, 200)).astype(np.float32)


def create_model_and_optimizer(seed=0):
    keras.utils.set_random_seed(seed)
    frozen = [keras.layers.Dense(200, "tanh", trainable=False) for _ in range(2)]
    model = keras.Sequential([keras.Input([200]), *frozen, keras.layers.Dense(1)])
    return model, keras.optimizers.SGD(0.01, momentum=0.5)


def compute_loss(model, batch, training):
    return tf.reduce_sum((model(batch, training=training) - 1) ** 2), tf.shape(batch)[0]


def create_trainer(model_dir, seed=0, keep=3):
    options = {"tuning": NO_XLA, "saving": tfga.Saving(every_updates=1, keep=keep)}
    return tfga.Trainer(
        *create_model_and_optimizer(seed), compute_loss, 4, 2, None, model_dir, **options
    )


def train_until(trainer, update):
    trainer.train(tf.data.Dataset.from_tensor_slices(X), update)
    return trainer.model


def train_on_full_batches(model, optimizer, start, end):
    for update in range(start, end):
        batch = X[4 * update : 4 * update + 4]
        reference.apply_full_batch_update(model, optimizer, compute_loss, batch)
    return model


def list_frozen_files(model_dir):
    return sorted(model_dir.glob("checkpoints/frozen-*"))


@on(1, 2)
def test_frozen_weights_are_written_once_and_restored_into_another_model(strategy, tmp_path):
    with strategy.scope():
        first, second = create_trainer(tmp_path), create_trainer(tmp_path, seed=1)
    train_until(first, 2)
    (frozen,) = list_frozen_files(tmp_path)
    written_at = frozen.stat().st_mtime_ns
    model = train_until(second, 5)
    assert_all_close(model, train_on_full_batches(*create_model_and_optimizer(), 0, 5))
    assert list_frozen_files(tmp_path) == [frozen]
    assert frozen.stat().st_mtime_ns == written_at
    sizes = [path.stat().st_size for path in list_checkpoints(tmp_path)]
    assert len(sizes) == 3
    assert max(sizes) < 0.05 * 4 * model.count_params()


def test_an_assigned_frozen_weight_is_saved_and_its_unused_file_removed(tmp_path):
    def halve_frozen_kernels(model):
        for layer in model.layers[:2]:
            layer.set_weights([layer.get_weights()[0] / 2, layer.get_weights()[1] + 1])

    trainer, expected = create_trainer(tmp_path, keep=2), create_model_and_optimizer()
    halve_frozen_kernels(train_until(trainer, 1))
    halve_frozen_kernels(train_on_full_batches(*expected, 0, 1))
    (outdated,) = list_frozen_files(tmp_path)
    train_until(trainer, 2)
    assert outdated.exists()  # The first checkpoint is still kept.
    model = train_until(create_trainer(tmp_path, seed=1, keep=2), 5)
    assert_all_close(model, train_on_full_batches(*expected, 1, 5))
    assert len(list_frozen_files(tmp_path)) == 1
    assert not outdated.exists()


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("x")])
def test_a_damaged_frozen_file_matters_only_if_the_model_lacks_its_weights(tmp_path, damage):
    train_until(create_trainer(tmp_path), 1)
    damage(*list_frozen_files(tmp_path))
    with pytest.raises(tfga.InputError, match=r"frozen-\w+\.npz, .* is missing or corrupt"):
        train_until(create_trainer(tmp_path, seed=1), 2)
    train_until(create_trainer(tmp_path), 2)  # It writes the file again.
    model = train_until(create_trainer(tmp_path, seed=1), 3)
    assert_all_close(model, train_on_full_batches(*create_model_and_optimizer(), 0, 3))
