"""`verify` and the start-up check on losses with injected faults."""

import keras
import pytest
import tensorflow as tf

import tfga
from tests import reference
from tests.markers import on
from tests.paired_views import (
    DATASET,
    build_encoder,
    build_normalized_model,
    compute_squared_outputs,
    create_contrastive_loss,
    encode_views,
)
from tests.reference import assert_all_close


def inject_fault(transform):
    def loss_fn(model, batch, training):
        return transform(*reference.compute_tagging_loss(model, batch, training), model, batch)

    return loss_fn


def compute_centered_loss(model, batch):
    first = model(batch["words"])[:, 0]
    return tf.reduce_sum((first - tf.reduce_mean(first, 0)) ** 2)


FAULTS = {
    None: reference.compute_tagging_loss,
    "mean loss": inject_fault(
        lambda loss_sum, token_count, *_: (
            tf.math.divide_no_nan(loss_sum, token_count),
            token_count,
        )
    ),
    "wrong weight": inject_fault(
        lambda loss_sum, _, model, batch: (loss_sum, tf.size(batch["words"]))
    ),
    "padding": inject_fault(
        lambda loss_sum, token_count, model, b: (
            loss_sum + tf.reduce_sum(tf.exp(model(b["words"]))),
            token_count,
        )
    ),
    "coupled examples": inject_fault(
        lambda loss_sum, token_count, *args: (
            loss_sum + 50 * compute_centered_loss(*args),
            token_count,
        )
    ),
}
SENTENCES = reference.create_dataset(reference.create_sentences(8))


@pytest.mark.parametrize("cause", [pytest.param(None, marks=on(1, 2)), *list(FAULTS)[1:]])
def test_verify_names_the_cause_and_changes_nothing(strategy, cause, capsys):
    with strategy.scope():
        model = reference.build_tagger(dropout=0.5)
    before = [variable.numpy() for variable in model.variables]
    verdict = tfga.verify(model, FAULTS[cause], SENTENCES)
    assert (verdict.cause, bool(verdict)) == (cause, cause is None)
    assert (cause or "Exact") in capsys.readouterr().out
    assert_all_close(model.variables, before, 0)


def test_verify_names_batch_normalization_and_passes_a_coupled_loss():
    model = build_normalized_model()
    before = model.get_weights()
    assert tfga.verify(model, compute_squared_outputs, DATASET).cause == "batch normalization"
    assert_all_close(model, before, 0)
    assert tfga.verify(
        build_encoder(), tfga.CoupledLoss(encode_views, create_contrastive_loss(1.0)), DATASET
    )


@pytest.mark.parametrize(
    ("loss_fn", "micro_batch_size", "message"),
    [
        (FAULTS["mean loss"], 4, "returns a mean"),
        (FAULTS["mean loss"], 1, "returns a mean"),
        (inject_fault(lambda loss_sum, *_: (loss_sum, 1)), 4, "does not add up"),
        (inject_fault(lambda x, n, *_: (x, n, {"mean": x / n})), 4, "'mean' is not a sum"),
    ],
)
def test_a_loss_that_is_not_additive_is_rejected_before_training(
    loss_fn, micro_batch_size, message
):
    trainer = tfga.Trainer(
        reference.build_tagger(), keras.optimizers.SGD(), loss_fn, 8, micro_batch_size
    )
    with pytest.raises(tfga.InputError, match=message):
        trainer.train(SENTENCES)
    assert_all_close(trainer.model, reference.build_tagger(), 0)


@pytest.mark.parametrize("name", ["mixed_bfloat16", "mixed_float16"])
def test_dropout_and_mixed_precision_cause_no_false_positive(set_precision_policy, name):
    set_precision_policy(name)
    model = reference.build_tagger(dropout=0.5)
    always_random = lambda model, batch, _: reference.compute_tagging_loss(model, batch, True)  # noqa: E731
    assert tfga.verify(model, always_random, SENTENCES)
    assert (
        tfga.Trainer(model, keras.optimizers.SGD(), always_random, 8, 4).train(SENTENCES)["update"]
        == 1
    )
