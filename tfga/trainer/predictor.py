"""A model's outputs for a dataset of single examples, in their order."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfga.autotune.prediction import create_predict_runner
from tfga.compat import layers
from tfga.compat.layers import Model
from tfga.data.examples import ExampleBatch
from tfga.data.reader import Source, open_reader
from tfga.engine.eval_runner import EVALUATION_WINDOW_SIZE
from tfga.engine.predict_runner import PredictRunner
from tfga.engine.spec import TrainingSpec
from tfga.errors import InputError


class Predictor:
    """Nothing is padded, since no loss could show whether that changes an output."""

    def __init__(self, spec: TrainingSpec) -> None:
        self._spec = spec
        self._runners: dict[str, tuple[Any, PredictRunner]] = {}

    def predict_dataset(self, dataset: Source, size: int) -> Any:
        """Each output as an array or, if its shape differs between examples, a list of arrays."""
        groups = list(self._predict_groups(dataset, size))
        if not groups:
            raise InputError("The dataset is empty.")
        positions, outputs = zip(*groups, strict=True)
        order = np.argsort(np.concatenate(positions))

        def merge_groups(*parts: np.ndarray) -> Any:
            if len({part.shape[1:] for part in parts}) == 1:
                return np.concatenate(parts)[order]
            rows = [row for part in parts for row in part]
            return [rows[index] for index in order]

        return tf.nest.map_structure(merge_groups, *outputs)

    def _predict_groups(self, dataset: Source, size: int) -> Iterator[tuple[np.ndarray, Any]]:
        """The positions and the outputs of each group of examples that have equal shapes."""
        cluster, model = self._spec.cluster, self._spec.model
        dataset = dataset(tf.distribute.InputContext()) if callable(dataset) else dataset
        reader, start = open_reader(cluster, dataset, 0, EVALUATION_WINDOW_SIZE), 0
        if reader.is_infinite:
            raise InputError("The dataset to predict never ends. Remove its `.repeat()`.")
        key, settings = repr(reader.spec.structure), layers.get_settings(model)
        if self._runners.get(key, [None])[0] != settings:
            call = functools.partial(_call_model, model)
            runner = create_predict_runner(cluster, reader.spec, call, self._spec.tuning)
            self._runners[key] = settings, runner
        runner, may_retry = self._runners[key][1], self._spec.micro_batch_size is None
        while len(examples := reader.read_chunk()):
            for rows in _group_by_shape(runner, examples):
                outputs, size = runner.predict_rows(examples, rows, size, may_retry)
                if any(output.shape[0] != len(rows) for output in tf.nest.flatten(outputs)):
                    raise InputError("Each output of the model must have one row per example.")
                yield start + rows, tf.nest.map_structure(np.asarray, outputs)
            start += len(examples)


def _call_model(model: Model, batch: Any) -> Any:
    if hasattr(model, "predict_step"):
        return model.predict_step(batch)
    return model(batch, training=False)


def _group_by_shape(runner: PredictRunner, examples: ExampleBatch) -> list[np.ndarray]:
    if not (shapes := runner.spec.measure_shapes(examples)):
        return [np.arange(len(examples))]
    groups = np.unique(shapes.axis_sizes, return_inverse=True, axis=0)[1].ravel()
    return [np.flatnonzero(groups == group) for group in range(groups.max() + 1)]
