"""Files that released versions wrote, each saved inside a window and resumed here."""

import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfga
from tests import reference, stored_runs
from tests.helpers import read_metrics_log
from tests.processes import ROOT
from tests.reference import IS_KERAS_3, assert_all_close

FIXTURES = ROOT / "tests/fixtures/c74bdb5"
pytestmark = pytest.mark.skipif(not IS_KERAS_3, reason="Keras 3 wrote the fixtures")


def clear_weights(model):
    model.set_weights([0 * weight for weight in model.get_weights()])
    return model


def test_a_trainer_checkpoint_with_regrouped_examples_resumes(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "checkpoints")
    examples, model = reference.create_sentences(30), clear_weights(reference.build_tagger())
    tfga.Trainer(
        model,
        reference.create_full_optimizer(),
        reference.compute_tagging_loss,
        10,
        3,
        None,
        tmp_path,
    ).train(reference.create_dataset(examples))
    assert_all_close(model, reference.train_tagger(reference.split_into_batches(examples, 10))[0])


def test_a_trainer_checkpoint_with_every_kind_of_buffer_resumes(tmp_path):
    shutil.copytree(FIXTURES / "trainer", tmp_path, dirs_exist_ok=True)
    model, loss_fn = stored_runs.build_normalized_tagger(), stored_runs.compute_loss_and_metric
    trainer = tfga.Trainer(
        clear_weights(model), reference.create_full_optimizer(), loss_fn, 10, 3, None, tmp_path
    )
    trainer.train(tf.data.Dataset.from_tensor_slices(stored_runs.BATCH))
    expected = stored_runs.build_normalized_tagger(), reference.create_full_optimizer()
    batches = [stored_runs.get_rows(start, start + 10) for start in (0, 10, 20)]
    losses = [reference.apply_full_batch_update(*expected, loss_fn, batch) for batch in batches]
    assert_all_close(model, expected[0])
    resumed, labels = read_metrics_log(tmp_path)[-2], batches[1]["labels"]
    assert resumed["loss"] == pytest.approx(losses[1], abs=1e-5)
    assert resumed["label"] == pytest.approx(labels.sum() / np.count_nonzero(labels))


@pytest.mark.parametrize("pass_variables", [True, False])
def test_an_accumulator_checkpoint_resumes(pass_variables):
    model, optimizer = (
        clear_weights(reference.build_tagger(penalty=0)),
        reference.create_full_optimizer(),
    )
    optimizer.build(model.trainable_variables)
    accumulator = tfga.GradientAccumulator(model.trainable_variables if pass_variables else None)
    checkpoint = stored_runs.create_checkpoint(model, optimizer, accumulator)
    checkpoint.read(str(FIXTURES / "accumulator/window")).assert_consumed()
    assert accumulator.step == 2
    stored_runs.accumulate_rows(accumulator, model, 15, 20)
    accumulator.apply(optimizer, model.trainable_variables)
    batches = reference.split_into_batches(reference.create_sentences(20), 10)
    assert_all_close(model, reference.train_tagger(batches, penalty=0)[0])


def test_a_keras_file_with_a_partial_window_resumes():
    options = {"shuffle": False, "verbose": 0}
    model = tfga.prepare(keras.models.load_model(FIXTURES / "open-window.keras"))
    model.fit(*stored_runs.get_three_head_rows(25, 30), batch_size=5, **options)
    expected = stored_runs.compile_three_heads(keras.optimizers.SGD(0.3, momentum=0.5))
    expected.fit(*stored_runs.get_three_head_rows(0, 30), batch_size=15, **options)
    assert_all_close(model, expected)


def train_byte_model_on_full_batches():
    """The run in `command/run/config.gin`, on the examples that it read, in their order."""

    def compute_loss(model, batch, training):
        logits = model(batch["inputs"], training=training)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["targets"], logits)
        return tf.reduce_sum(losses[batch["counts"]]), batch["counts"].sum()

    model = keras.models.load_model(FIXTURES / "command/initial.keras")
    rate = keras.optimizers.schedules.CosineDecay(0.0, 5, 0.1, warmup_target=0.01, warmup_steps=1)
    optimizer = keras.optimizers.AdamW(rate, 0.01, epsilon=1e-3, global_clipnorm=1.0)
    examples = np.load(FIXTURES / "command/examples.npz")
    for start in range(0, 60, 12):
        batch = {name: examples[name][start : start + 12] for name in examples}
        reference.apply_full_batch_update(model, optimizer, compute_loss, batch)
    return model


def test_a_commands_model_dir_resumes_from_its_config(network, tmp_path):
    shutil.copytree(FIXTURES / "command", tmp_path, dirs_exist_ok=True)
    command = "-m", "tfga.train", "--gin_file=run/config.gin", "--model_dir=run"
    assert (
        "Resuming after update 2, inside the next window" in network.start(*command).wait_for_exit()
    )
    assert [line["update"] for line in read_metrics_log(tmp_path / "run")] == [1, 2, 3, 4, 5]
    model = keras.models.load_model(tmp_path / "run/model.keras")
    assert_all_close(model, train_byte_model_on_full_batches())
