"""The scripts in `examples/` and the Python in the manual, run as a reader would."""

import re
import runpy
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfga
from tests.helpers import read_metrics_log
from tests.markers import distributed
from tests.processes import ROOT

EXAMPLES = ROOT / "examples"
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


def parse_final_loss(output):
    return float(re.findall(r"^loss (\S+)$", output, re.MULTILINE)[-1])


@pytest.mark.parametrize("name", ["fit", "gan"])
def test_a_script_learns(name, capsys):
    runpy.run_path(EXAMPLES / f"{name}.py")
    assert parse_final_loss(capsys.readouterr().out) < 0.05


@pytest.mark.parametrize("name", ["custom_loop", "multi_worker_fit"])
@distributed
def test_a_script_learns_on_two_workers(network, name):
    launcher = network.start("-m", "tfga.launch", "--workers=2", EXAMPLES / f"{name}.py")
    assert parse_final_loss(launcher.wait_for_exit()) < 0.05


@distributed
def test_a_custom_task_learns_from_shards(network, tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES / "tfrecords", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    runpy.run_path("my_task.py", run_name="__main__")
    network.start(
        "-m", "tfga.launch", "--workers=2", "--gin_file=my_task.gin", "--model_dir=run"
    ).wait_for_exit()
    first, *_, last = read_metrics_log(tmp_path / "run")
    assert (last["update"], last["examples"]) == (100, 6400)
    assert last["loss"] < first["loss"] / 10


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_code_runs_and_trains(page, tmp_path, monkeypatch):
    """The pages take a model, some data and a strategy as given."""
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
    y = np.int32(x[:, 0] > 0)
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(2)])
    before = model.get_weights()[0]
    names = {"keras": keras, "tf": tf, "tfga": tfga, "model": model, "x": x, "y": y}
    names |= {
        "dataset": tf.data.Dataset.from_tensor_slices((x, y)),
        "optimizer": keras.optimizers.SGD(),
    }
    names["strategy"] = tf.distribute.get_strategy()
    script = tmp_path / "page.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    runpy.run_path(script, names)
    assert not np.array_equal(model.get_weights()[0], before)
