"""The package's boundaries. Each private name is pinned by the tests of what needs it."""

import re
import subprocess
import sys

import keras
import pytest

import tfga
from tests import reference
from tests.processes import ROOT


def test_private_framework_names_appear_only_in_the_compat_layer():
    private_pattern = re.compile(
        r"tensorflow\.python|keras\.src|__internal__|(?<!self)(?<!super\(\))(?<![\"'])\._[a-z]\w+"
    )
    sources = [path for path in ROOT.glob("tfga/**/*.py") if path.parent.name != "compat"]
    private_names = {name for path in sources for name in private_pattern.findall(path.read_text())}
    assert private_names <= {"._asdict", "._replace", "._fields", "._exit"}  # Python's own.


def test_only_the_adapter_knows_keras_2_and_only_the_selection_the_device_type():
    sources = {path.name: path.read_text() for path in ROOT.glob("tfga/**/*.py")}
    assert {name for name, text in sources.items() if "Keras 2" in text} == {"keras2.py"}
    assert {name for name, text in sources.items() if "device_type" in text} == {"selection.py"}


def test_a_private_name_that_is_missing_raises_a_clear_error(monkeypatch):
    monkeypatch.delattr(keras.layers.BatchNormalization, "_moments")
    model = reference.build_scalar_model()
    model.add(keras.layers.BatchNormalization())
    with pytest.raises(RuntimeError, match="tfga relies on `_moments`"):
        tfga.Trainer(model, keras.optimizers.SGD(), reference.compute_scalar_loss, 2, 1).train(
            reference.create_scalars(1, 2)
        )


def test_importing_loads_neither_gin_nor_the_tasks_but_registers_the_optimizer(tmp_path):
    model = reference.build_scalar_model()
    model.compile(tfga.AccumulationOptimizer("adam", 3), "mse")
    model.save(tmp_path / "model.keras")
    script = (
        "import sys, tfga, keras; assert not {'gin', 'tfga.tasks'} & set(sys.modules);"
        "assert keras.models.load_model(sys.argv[1]).optimizer.accumulate_steps == 3"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, tmp_path / "model.keras", "--odd"]).returncode
        == 0
    )
