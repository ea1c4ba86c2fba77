"""Loading a run's model, and writing its predictions for a file."""

import argparse
import logging
import pathlib
import warnings
import zipfile
from typing import Any

import keras
import tensorflow as tf
from tqdm import tqdm

from tfga.cli.prediction_record import read_prediction_record
from tfga.cli.strategy import check_cuda_is_loaded
from tfga.errors import InputError, RunError
from tfga.storage.directory import Directory
from tfga.storage.selection import open_directory
from tfga.tasks.io.output import check_output_path, write_rows
from tfga.tasks.mnist import MnistPredictor
from tfga.tasks.prediction import PredictionRequest, RowPredictor, check_rows, predict_rows
from tfga.tasks.pretrained.generation import CompletionPredictor
from tfga.tasks.pretrained.image_classifier import ImageClassPredictor
from tfga.tasks.pretrained.presets import import_keras_hub
from tfga.tasks.pretrained.text_classifier import TextClassPredictor
from tfga.tasks.tiny_lm import BytePredictor

# By the "task" in `prediction.json`. These names are stored, and never change.
_PREDICTORS: dict[str, type[RowPredictor]] = {
    "byte_generation": BytePredictor,
    "image_classification": ImageClassPredictor,
    "mnist_classification": MnistPredictor,
    "text_classification": TextClassPredictor,
    "text_generation": CompletionPredictor,
}
_MODEL_NAMES = ["best.keras", "model.keras"]
log = logging.getLogger("tfga")


def run_inference(flags: argparse.Namespace) -> None:
    check_output_path(flags.output)
    if len({pathlib.Path(path).expanduser().resolve() for path in (flags.input, flags.output)}) < 2:
        raise InputError("--output would replace --input. Name another file.")
    check_cuda_is_loaded()
    model_dir = open_directory(flags.model_dir)
    model_name = _select_model_file(model_dir, flags.model_file)
    settings = read_prediction_record(model_dir)
    if settings.get("task") not in _PREDICTORS:
        raise InputError(f"{model_dir} is of the unknown task {settings.get('task')!r}.")
    predictor_class = _PREDICTORS[settings["task"]]
    size = flags.micro_batch_size or settings["micro_batch_size"]
    request = PredictionRequest(flags.input, flags.encoding, settings, size, flags.max_new_tokens)
    next(predictor_class.read_rows(request), None)  # A wrong path or header needs no model.
    predictor = predictor_class(request, _load_model(model_dir, model_name, predictor_class))
    row_count = check_rows(predictor)
    if row_count == 0:
        raise InputError(f"{flags.input} has no rows.")
    for line in dict.fromkeys(request.log_lines):
        log.info("%s", line)
    log.info("Predicting %d rows with %s.", row_count, model_dir.get_location(model_name))
    try:
        write_rows(flags.output, tqdm(predict_rows(predictor), total=row_count, disable=None))
    except tf.errors.ResourceExhaustedError as error:
        raise RunError(f"Out of memory with {size} rows. Lower --micro_batch_size.") from error
    if predictor.truncated_count:
        log.warning(predictor.TRUNCATION_NOTE, predictor.truncated_count)
    log.info("Done. The predictions are in %s.", flags.output)


def _select_model_file(model_dir: Directory, requested: str | None) -> str:
    candidates, names = [requested] if requested else _MODEL_NAMES, model_dir.list_files()
    for name in candidates:
        if name in names:
            return name
    raise InputError(f"There is no {' or '.join(candidates)} in {model_dir}.")


def _load_model(model_dir: Directory, name: str, predictor_class: type[RowPredictor]) -> Any:
    if predictor_class.IS_PRETRAINED:
        import_keras_hub()  # It registers its classes with Keras.
        # Its tasks compile themselves as they load, with an optimizer that was never saved.
        warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
    with model_dir.fetch_file(name) as path:
        try:
            return keras.models.load_model(str(path), compile=False)
        except (TypeError, ValueError, zipfile.BadZipFile) as error:
            cause = " ".join(str(error).split())[:300]
            raise InputError(f"Cannot load {model_dir.get_location(name)}: {cause}") from error
