"""Classifying images, from a directory per class, with a pretrained backbone."""

import concurrent.futures
import dataclasses
import functools
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash

from tfga.arguments import validate_integer
from tfga.compat.layers import list_batch_norms
from tfga.errors import InputError
from tfga.tasks import classes
from tfga.tasks.corpus import Corpus, load_corpus
from tfga.tasks.io.images import list_images, read_image, read_image_rows, read_row_image
from tfga.tasks.io.labels import Labels
from tfga.tasks.io.rows import Row
from tfga.tasks.prediction import PredictionRequest, RowPredictor, split_into_chunks
from tfga.tasks.pretrained import presets
from tfga.tasks.records import RecordEncoder

_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}
_IMAGES_PER_CHUNK = 256
_IMAGE_SPEC = tf.TensorSpec([None, None, 3], tf.uint8)


def _load_converter(preset: str, image_size: int | None) -> Any:
    """The layer that resizes and scales, which the exported model has too."""
    converter = presets.import_keras_hub().layers.ImageConverter.from_preset(preset)
    if converter is None:
        raise InputError(f"{preset} does not say how to resize and scale its images.")
    # Without antialiasing, a photo that shrinks tenfold is mostly noise.
    config = converter.get_config() | {"antialias": True, "dtype": "float32"}
    if image_size is not None:
        config["image_size"] = (validate_integer("IMAGE_SIZE", image_size),) * 2
    if config["image_size"] is None:
        raise InputError(f"{preset} has no image size of its own. Set IMAGE_SIZE.")
    return type(converter).from_config(config)


def _list_labelled_images(directory: str, log_lines: list[str]) -> list[Row]:
    rows = []
    for name in list_images(directory, log_lines):
        label, _, rest = name.partition("/")
        path = pathlib.Path(directory, name).expanduser()
        if not rest:
            raise InputError(f"{path} has no class. Move it to a directory named after its class.")
        if label.lower() in _SPLIT_NAMES and "/" in rest:
            raise InputError(
                f"{directory} has a directory per split, not per class. Name those that contain "
                f"the classes, as in DATA_DIR='{pathlib.Path(directory, 'train')}'."
            )
        rows.append(Row(str(path), {"label": label}))
    return rows


def _find_classes(directory: str) -> Labels:
    rows = _list_labelled_images(directory, [])
    labels = Labels(rows, "label", is_literal=True)
    if merged_names := {row.fields["label"].strip() for row in rows} - set(labels.names):
        raise InputError(
            f"{directory} has class directories whose names differ only in spelling, such as "
            f"{min(merged_names)!r}. Merge them, or give them distinct names."
        )
    classes.check_class_count(labels, directory)
    return labels


def _hash_image(row: Row) -> np.ndarray:
    """It decodes the whole image, so that a damaged one is reported before training."""
    pixels = read_image(pathlib.Path(row.location))
    return np.frombuffer(xxhash.xxh32_digest(pixels.tobytes()), np.int32)


@functools.cache
def hub_image_corpus(
    path: str,
    preset: str,
    image_size: int | None = None,
    held_out: float = 0.1,
    validation_path: str | None = None,
) -> Corpus:
    """The images below each subdirectory of `path`, whose name is their class."""
    labels = _find_classes(path)

    def encode_directory(directory: str, log_lines: list[str]) -> Iterator[list[int]]:
        """A record is the class, the image's hash, and the bytes of its path."""
        rows = _list_labelled_images(directory, log_lines)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            for chunk in split_into_chunks(rows, _IMAGES_PER_CHUNK):
                for row, digest in zip(chunk, pool.map(_hash_image, chunk), strict=True):
                    yield [labels.get_index(row), *digest, *os.fsencode(row.location)]
        summary = f"{directory}: {len(rows)} images"
        log_lines.append(f"{summary}, {labels}." if directory == path else f"{summary}.")

    encoder = RecordEncoder(encode_directory, labels.names, hashed_part=(1, 2))
    corpus = load_corpus(encoder, tf.identity, path, validation_path, held_out)
    converter = _load_converter(preset, image_size)

    def read_pixels(path_bytes: np.ndarray) -> np.ndarray:
        return read_image(pathlib.Path(os.fsdecode(bytes(path_bytes.tolist()))))

    def load_example(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        pixels = tf.numpy_function(read_pixels, [record[2:]], tf.uint8, stateful=False)
        return converter(tf.ensure_shape(pixels, _IMAGE_SPEC.shape)), record[0]

    return dataclasses.replace(
        corpus,
        fetch=lambda indices: corpus.fetch(indices).map(load_example, tf.data.AUTOTUNE),
        labels=labels.names,
        prediction={"task": "image_classification", "labels": labels.values},
    )


def augment_hub_image(
    example: tuple[tf.Tensor, tf.Tensor], seed: tf.Tensor, min_side: float = 0.8, flip: bool = True
) -> tuple[tf.Tensor, tf.Tensor]:
    """Enlarges a random crop to the image's size and, with `flip`, mirrors half of the images.

    Args:
        min_side: the crop's smallest height and width, as a fraction of the image's.
    """
    if not 0 < min_side <= 1:
        raise InputError(f"min_side must be above 0 and at most 1, not {min_side!r}.")
    image, label = example
    samples = tf.random.stateless_uniform([5], seed)
    sides = 1 - (1 - min_side) * samples[:2]
    corner = (1 - sides) * samples[2:4]
    box = tf.concat([corner, tf.minimum(corner + sides, 1 - 1e-6)], 0)
    crop = tf.image.crop_and_resize(image[None], box[None], [0], image.shape[:2])[0]
    return (tf.where(samples[4] < 0.5, crop[:, ::-1], crop) if flip else crop), label


def hub_image_classifier(
    preset: str, corpus: Corpus, image_size: int | None = None, train_batch_norm: bool = False
) -> Any:
    """The backbone of `preset` with a new head.

    Args:
        train_batch_norm: if False, BatchNormalization keeps its pretrained statistics, so that the
            update does not depend on the micro-batch size.
    """
    converter = _load_converter(preset, image_size)
    model = presets.import_keras_hub().models.ImageClassifier.from_preset(
        preset, num_classes=len(corpus.labels), activation=None, compile=False
    )
    fixed_size = model.input.shape[1:3]
    if fixed_size not in ((None, None), converter.image_size):
        raise InputError(f"IMAGE_SIZE is {image_size}, but {preset} takes {fixed_size} pixels.")
    model.preprocessor.image_converter = converter
    for layer in () if train_batch_norm else list_batch_norms(model):
        layer.trainable = False
    return model


class ImageClassPredictor(RowPredictor):
    OUTPUT_COLUMNS = ("prediction", "probability")
    IS_PRETRAINED = True

    def __init__(self, request: PredictionRequest, model: Any) -> None:
        super().__init__(request, model)
        converter = model.preprocessor.image_converter
        self._convert_image = tf.function(lambda pixels: converter(pixels), [_IMAGE_SPEC])
        batch_spec = tf.TensorSpec([None, *converter.image_size, 3], tf.float32)
        self._compute_logits = tf.function(lambda x: model(x, training=False), [batch_spec])

    @staticmethod
    def read_rows(request: PredictionRequest) -> Iterator[Row]:
        return read_image_rows(request.path, request.encoding, request.log_lines)

    def encode_rows(self, rows: Sequence[Row]) -> list[tf.Tensor]:
        return [self._convert_image(read_row_image(row, self.request.path)) for row in rows]

    def predict_batch(self, examples: Sequence[tf.Tensor]) -> list[dict[str, Any]]:
        logits = self._compute_logits(tf.stack(examples))
        return classes.decode_logits(logits, self.settings["labels"])
