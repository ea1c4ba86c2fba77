"""TensorFlow 2.15 with Keras 2 and TensorFlow Addons: `make test-addons`."""

import keras
import pytest

import tfga
from tests import reference
from tests.helpers import read_metrics_log
from tests.markers import on
from tests.reference import assert_all_close

tfa = pytest.importorskip("tensorflow_addons")

OPTIMIZERS = {
    "LAMB": lambda: tfa.optimizers.LAMB(0.01, weight_decay=0.1, global_clipnorm=0.2),
    "Lookahead": lambda: tfa.optimizers.Lookahead(
        tfa.optimizers.RectifiedAdam(0.05), sync_period=3
    ),
    "AdamW": lambda: tfa.optimizers.AdamW(0.01, 0.01),
    "Yogi": lambda: tfa.optimizers.Yogi(0.01),
    "NovoGrad": lambda: tfa.optimizers.NovoGrad(0.01),
    "AdaBelief": lambda: tfa.optimizers.AdaBelief(0.01),
    "SGDW": lambda: tfa.optimizers.SGDW(0.01, 0.1, momentum=0.9),
    "SWA": lambda: tfa.optimizers.SWA(keras.optimizers.legacy.SGD(0.1), average_period=2),
    "MovingAverage": lambda: tfa.optimizers.MovingAverage(keras.optimizers.legacy.Adam(0.01)),
    "legacy Nadam": lambda: keras.optimizers.legacy.Nadam(0.01),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=on(1, 2)) if name[0] == "L" else name for name in OPTIMIZERS],
)
def test_an_optimizer_matches_its_full_batch_run_across_a_resume(strategy, tmp_path, name):
    examples = reference.create_sentences(75)
    for updates in (4, 8):
        with strategy.scope():
            model, optimizer = reference.build_tagger(), OPTIMIZERS[name]()
        trainer = tfga.Trainer(
            model, optimizer, reference.compute_tagging_loss, 10, 3, strategy, tmp_path
        )
        trainer.train(reference.create_dataset(examples), updates)
    expected, optimizer, _ = reference.train_tagger(
        reference.split_into_batches(examples, 10), OPTIMIZERS[name]
    )
    assert_all_close(model, expected)
    trainer.export(tmp_path / "model.keras")
    assert_all_close(model, expected)
    if hasattr(optimizer, "assign_average_vars"):
        optimizer.assign_average_vars(expected.trainable_variables)
    assert_all_close(keras.models.load_model(tmp_path / "model.keras"), expected)


def test_the_fit_integration_reports_that_it_needs_keras_3():
    with pytest.raises(RuntimeError, match="needs Keras 3"):
        tfga.AccumulationOptimizer("sgd", 2)
    with pytest.raises(RuntimeError, match="needs Keras 3"):
        tfga.prepare(reference.build_tagger())


def test_the_shipped_config_trains_on_two_processes(network, tmp_path):
    bindings = "UPDATES=20", "LENGTH=16", "EVAL_EVERY=10", "byte_corpus.held_out=0.01"
    flags = [
        "--gin_file=configs/addons_lamb.gin",
        "--model_dir=run",
        *(f"--gin_bindings={b}" for b in bindings),
    ]
    assert (
        network.start("-m", "tfga.launch", "--workers=2", *flags)
        .wait_for_exit()
        .startswith("Devices: 1 x CPU on each of 2 workers.")
    )
    first, last = read_metrics_log(tmp_path / "run")
    assert last["eval_loss"] < first["eval_loss"]
    assert keras.models.load_model(tmp_path / "run/model.keras").count_params()
