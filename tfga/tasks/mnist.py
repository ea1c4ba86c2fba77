"""MNIST and Fashion-MNIST."""

import functools
import gzip
import pathlib
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from tfga.api import InputError, RunError
from tfga.errors import classify_read_error
from tfga.tasks.classes import decode_logits
from tfga.tasks.corpus import Corpus
from tfga.tasks.io.images import read_image_rows, read_row_image
from tfga.tasks.io.rows import Row
from tfga.tasks.prediction import PredictionRequest, RowPredictor

Images = dict[str, np.ndarray]

_IDX_NAME_PATTERNS = {
    "x_train": "train.images",
    "y_train": "train.labels",
    "x_test": "(t10k|test).images",
    "y_test": "(t10k|test).labels",
}


@functools.cache
def image_corpus(source: str = "fashion_mnist") -> Corpus:
    """The training and test images.

    Args:
        source: "mnist" or "fashion_mnist" to download, a `.npz` file, or a directory that
            contains one `.npz` file or IDX files.
    """
    arrays = _load_arrays(source)
    x = tf.concat([arrays[name].reshape(-1, 28, 28) for name in ("x_train", "x_test")], 0)
    y = tf.concat([arrays[name].ravel().astype(np.int32) for name in ("y_train", "y_test")], 0)

    def fetch_examples(indices: tf.data.Dataset) -> tf.data.Dataset:
        return indices.batch(256).map(lambda i: (tf.gather(x, i), tf.gather(y, i))).unbatch()

    train, test = np.split(np.arange(len(y)), [arrays["y_train"].size])
    return Corpus(fetch_examples, train, test, prediction={"task": "mnist_classification"})


def _load_arrays(source: str) -> Images:
    path = pathlib.Path(source).expanduser()
    if source in ("mnist", "fashion_mnist") and not path.exists():
        try:
            train, test = getattr(keras.datasets, source).load_data()
        except Exception as error:  # Keras raises a bare Exception.
            raise RunError(
                f"Cannot download {source} ({error}). Set DATA to a local directory."
            ) from error
        return dict(zip(_IDX_NAME_PATTERNS, (*train, *test), strict=True))
    if not path.exists():
        raise InputError(f"{source} does not exist.")
    files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    archives = [file for file in files if file.suffix.lower() == ".npz"]
    if len(archives) > 1:
        raise InputError(f"{source} has several .npz files. Name one.")
    arrays = (
        _read_npz(archives[0])
        if archives
        else {name: _read_idx(source, files, name) for name in _IDX_NAME_PATTERNS}
    )
    for split in ("train", "test"):
        x, y = arrays[f"x_{split}"], arrays[f"y_{split}"]
        if (
            x.size != y.size * 28 * 28
            or not y.size
            or not np.isin(y, range(10)).all()
            or x.max() <= 1
        ):
            raise InputError(
                f"{source}: expected 28 x 28 {split} images of 0 to 255 with labels of 0 to 9, "
                f"but found shapes {x.shape} and {y.shape}."
            )
    return arrays


def _read_npz(path: pathlib.Path) -> Images:
    try:
        with np.load(path) as archive:
            arrays = {name.lower(): archive[name] for name in archive}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise classify_read_error(error)(f"Cannot read {path} as .npz: {error}") from error
    if not set(_IDX_NAME_PATTERNS) <= set(arrays):
        raise InputError(
            f"{path} must hold {', '.join(_IDX_NAME_PATTERNS)}, but holds {', '.join(arrays)}."
        )
    return arrays


def _read_idx(source: str, files: list[pathlib.Path], name: str) -> np.ndarray:
    path = next(
        (file for file in files if re.match(_IDX_NAME_PATTERNS[name], file.name.lower())), None
    )
    if path is None:
        raise InputError(
            f"{source} has no .npz file, and no IDX file named like {_IDX_NAME_PATTERNS[name]}."
        )
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw
        shape = np.frombuffer(raw, ">i4", count=raw[3], offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(shape)
    except (OSError, ValueError, EOFError, IndexError, zlib.error) as error:
        raise classify_read_error(error)(f"Cannot read {path} as IDX: {error}") from error


def _build_classifier(*hidden_layers: keras.layers.Layer) -> keras.Model:
    scale = keras.layers.Rescaling(1 / 127.5, offset=-1)
    return keras.Sequential([keras.Input([28, 28]), scale, *hidden_layers, keras.layers.Dense(10)])


def image_mlp(widths: tuple[int, ...] = (256, 128)) -> keras.Model:
    return _build_classifier(
        keras.layers.Flatten(), *(keras.layers.Dense(width, "gelu") for width in widths)
    )


def image_cnn(filters: tuple[int, ...] = (32, 64)) -> keras.Model:
    layers = keras.layers
    blocks = [
        (layers.Conv2D(filter_count, 3, activation="relu"), layers.MaxPooling2D())
        for filter_count in filters
    ]
    return _build_classifier(layers.Reshape([28, 28, 1]), *sum(blocks, ()), layers.Flatten())


class MnistPredictor(RowPredictor):
    """Labels image files with 0 to 9, as 28 x 28 pixels of gray."""

    OUTPUT_COLUMNS = ("prediction", "probability")

    @staticmethod
    def read_rows(request: PredictionRequest) -> Iterator[Row]:
        return read_image_rows(request.path, request.encoding, request.log_lines)

    def encode_rows(self, rows: Sequence[Row]) -> list[np.ndarray]:
        images = (Image.fromarray(read_row_image(row, self.request.path)) for row in rows)
        return [np.asarray(image.convert("L").resize((28, 28))) for image in images]

    def predict_batch(self, examples: Sequence[np.ndarray]) -> list[dict[str, Any]]:
        return decode_logits(self.model.predict_on_batch(np.stack(examples)), range(10))
