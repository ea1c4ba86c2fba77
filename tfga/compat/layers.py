"""Inspecting a model's layers, and capturing their batch statistics."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfga.compat.keras2 import keras_adapter
from tfga.compat.patching import patch_method
from tfga.compat.private_api import get_private_attribute

Model = Any  # A Keras model or layer, or a `tf.Module`.

_STOP_FLAGS = ("stop_evaluating", "stop_predicting", "stop_training")
_ARCHITECTURE_SETTINGS = ("activation", "dilation_rate", "padding", "pool_size", "strides")


def list_layers(model: Model) -> list[Any]:
    """`model` and every layer in it, at any depth."""
    return (
        get_private_attribute(model, "_flatten_layers")()
        if isinstance(model, keras.layers.Layer)
        else []
    )


def list_batch_norms(model: Model) -> list[Any]:
    """The layers that normalise by the statistics of their batch when training."""
    cls = keras.layers.BatchNormalization
    return [layer for layer in list_layers(model) if isinstance(layer, cls) and layer.trainable]


def get_settings(model: Model) -> tuple[Any, ...]:
    """Changes whenever a layer setting that a trace would take as a constant is assigned."""
    return tuple(
        (
            layer.trainable,
            *(value for name, value in vars(layer).items() if _is_setting(name, value)),
        )
        for layer in list_layers(model)
    )


def _is_setting(name: str, value: Any) -> bool:
    is_private = name.startswith("_") or name in _STOP_FLAGS
    return not is_private and isinstance(value, float | int | str)


def is_built_in(layer: Any) -> bool:
    return type(layer).__module__.startswith("keras.")


def describe_architecture(model: Model) -> list[str]:
    """Each layer's class, with the settings that change its function but no variable's shape."""
    is_model = isinstance(model, keras.Model)
    if isinstance(model, keras.layers.InputLayer):
        return []
    name = "Model" if is_model and is_built_in(model) else None
    settings = {key: getattr(model, key, None) for key in _ARCHITECTURE_SETTINGS}
    described = [
        f"{key}={getattr(value, '__name__', value)}"
        for key, value in settings.items()
        if isinstance(value, str | int | tuple | types.FunctionType)
    ]
    description = [f"{name or type(model).__name__}({', '.join(described)})"]
    # What a built-in layer consists of may change with the release of Keras.
    if is_model or not is_built_in(model):
        flatten: Callable[..., Any] = getattr(model, "_flatten_layers", lambda **_: [])
        children = flatten(include_self=False, recursive=False)
        description += [entry for child in children for entry in describe_architecture(child)]
    return description


@contextlib.contextmanager
def capture_batch_norm_moments(model: Model, record: Callable[..., Any]) -> Iterator[None]:
    """Sends batch statistics to `record(layer, count, mean, variance)`, not the moving averages.

    The layer normalizes by the mean and the variance that `record` returns.
    """

    def compute_moments(layer: Any, original: Any, inputs: tf.Tensor, mask: Any) -> tuple[Any, Any]:
        mean, variance = original(inputs, mask)
        if mask is None:
            count = tf.size(inputs, tf.int64) // layer.moving_mean.shape[0]
        else:
            count = tf.math.count_nonzero(mask)
        # The moments of nothing are NaN, which would reach the gradient of gamma.
        mean, variance = (
            tf.where((count > 0) | tf.math.is_finite(x), x, 0) for x in (mean, variance)
        )
        return record(layer, count, mean, variance)

    with contextlib.ExitStack() as stack:
        for layer in list_batch_norms(model):
            if keras_adapter.can_capture_moments(layer):
                stack.enter_context(
                    patch_method(layer, "_moments", functools.partial(compute_moments, layer))
                )
                for average in (layer.moving_mean, layer.moving_variance):
                    stack.enter_context(patch_method(average, "assign", lambda _, value: value))
        yield
