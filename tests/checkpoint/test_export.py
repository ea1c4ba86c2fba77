"""Exporting files in the user's own format."""

import keras
import numpy as np
import pytest

import tfga
from tests import reference
from tests.helpers import NO_XLA


def test_exported_files_have_averaged_weights_and_replace_only_once_complete(tmp_path):
    def write_files(model, directory):
        (directory / "nested").mkdir()
        np.save(directory / "nested/kernel.npy", model.get_weights()[0])

    def fail_while_writing(model, directory):
        (directory / "nested").mkdir()
        (directory / "nested/kernel.npy").write_text("incomplete")
        raise OSError(28, "No space left on device")

    model = reference.build_scalar_model()
    optimizer = keras.optimizers.SGD(1.0, use_ema=True, ema_momentum=0.5)
    trainer = tfga.Trainer(model, optimizer, reference.compute_scalar_loss, 1, 1, tuning=NO_XLA)
    trainer.train(reference.create_scalars(1, 2, 4))
    trainer.export(tmp_path / "model.keras")
    trainer.export_files(tmp_path / "files", write_files)
    with pytest.raises(tfga.RunError, match="No space left"):
        trainer.export_files(tmp_path / "files", fail_while_writing)
    averaged = keras.models.load_model(tmp_path / "model.keras").get_weights()[0]
    assert np.load(tmp_path / "files/nested/kernel.npy") == averaged != model.get_weights()[0]
    assert [path.name for path in (tmp_path / "files").rglob("*")] == ["nested", "kernel.npy"]
