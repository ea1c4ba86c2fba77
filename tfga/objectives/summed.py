"""A `loss_fn` that returns a sum over independent examples."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tfga.compat import graphs
from tfga.compat.layers import Model
from tfga.errors import InputError
from tfga.objectives.base import LossFn, LossResult, Objective
from tfga.objectives.metrics import Ratio

_LOGGED_FIELDS = {
    "loss",
    "update",
    "examples",
    "examples_per_second",
    "gradient_norm",
    "learning_rate",
    "memory_mb",
    "skipped",
    "time",
}


class SummedObjective(Objective):
    def __init__(self, loss_fn: LossFn, model: Model, training: bool) -> None:
        self._loss_fn, self._model, self._training = loss_fn, model, training

    def call_model(self, batch: Any) -> Any:
        return graphs.convert_with_autograph(self._loss_fn)(self._model, batch, self._training)

    def compute_loss(self, batch: Any, ids: tf.Tensor) -> LossResult:
        """Validates the result, and converts it to at least float32."""
        result = self.call_model(batch)
        is_tuple = isinstance(result, tuple | list) and len(result) in (2, 3)
        if not is_tuple or not all(isinstance(metrics, Mapping) for metrics in result[2:]):
            raise InputError(
                "`loss_fn` must return `(loss_sum, weight)` or `(loss_sum, weight, {name: metric})`"
                ", where the weight is the number of examples or tokens in the sum."
            )
        total = _convert_to_scalar("the loss", result[0])
        weight = tf.stop_gradient(tf.cast(_convert_to_scalar("the weight", result[1]), total.dtype))
        metrics = result[2] if len(result) == 3 else {}
        ratios = {name: _convert_to_ratio(name, value, weight) for name, value in metrics.items()}
        self.transforms = {name: ratio.then for name, ratio in ratios.items()}
        return LossResult(total, weight, ratios)


def _convert_to_ratio(name: Any, value: Any, weight: tf.Tensor) -> Ratio:
    if not isinstance(name, str):
        raise InputError(f"A metric's name must be a string, not {name!r}.")
    if name in _LOGGED_FIELDS or name.startswith("eval_"):
        raise InputError(
            f"tfga logs {name!r} itself, and every name that starts with 'eval_'. "
            "Give the metric another name."
        )
    total, count, then = Ratio(*value) if isinstance(value, tuple) else Ratio(value)
    count = weight if count is None else _convert_to_scalar(f"the count of {name!r}", count)
    total = tf.convert_to_tensor(total)
    if then and total.shape.rank == 1 and total.shape.is_fully_defined():
        return Ratio(total, count, then)
    return Ratio(_convert_to_scalar(f"the metric {name!r}", total), count, then)


def _convert_to_scalar(description: str, value: Any) -> tf.Tensor:
    value = tf.convert_to_tensor(value)
    if value.shape.rank not in (0, None):
        raise InputError(
            f"`loss_fn` returned {description} with shape {value.shape}. "
            "Sum it with `tf.reduce_sum`."
        )
    value = value if value.dtype == tf.float64 else tf.cast(value, tf.float32)
    return value if value.shape.rank == 0 else tf.reshape(value, [])
