"""BatchNormalization's moving statistics, aggregated over a window and advanced once."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfga.accumulation.buffer_keys import MomentsKey
from tfga.accumulation.buffers import AccumulationBuffers
from tfga.compat import layers
from tfga.compat.layers import Model
from tfga.compat.variables import get_replica_component

BATCH_NORM_NOTE = (
    "BatchNormalization normalises each micro-batch by itself, so the update depends on the "
    "micro-batch size."
)


def aggregate_batch_norm_statistics(
    model: Model,
    buffers: AccumulationBuffers | None,
    uses_moving_statistics: Callable[[], tf.Tensor] | None = None,
) -> contextlib.AbstractContextManager[None]:
    """Advances the moving averages once per update, by the whole window's statistics.

    Args:
        buffers: take the statistics. With None, the averages do not change.
        uses_moving_statistics: whether layers normalize as in inference, decided at run time.
    """
    uses = itertools.count()  # A shared layer takes a step for each use, as in the full batch.

    def record_moments(layer: Any, count: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor) -> Any:
        moving_mean, moving_variance = (
            get_replica_component(average).value()
            for average in (layer.moving_mean, layer.moving_variance)
        )
        if buffers is not None:
            key = MomentsKey(next(uses))
            # Measured from the moving mean, which all replicas share, squares lose fewer digits.
            shift = _reshape_like(mean, moving_mean) - moving_mean
            square = _reshape_like(variance, moving_mean) + shift * shift
            moments = tf.stack([tf.ones_like(shift), shift, square, moving_mean])
            buffers.add(key, tf.stop_gradient(moments), factor=count)
            buffers.set_update_hook(key, functools.partial(_update_moving_averages, layer))
        if uses_moving_statistics is None:
            return mean, variance
        return tuple(
            tf.where(uses_moving_statistics(), _reshape_like(moving, batch), batch)
            for moving, batch in ((moving_mean, mean), (moving_variance, variance))
        )

    return layers.capture_batch_norm_moments(model, record_moments)


def _reshape_like(value: tf.Tensor, template: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.cast(value, template.dtype), tf.shape(template))


def _update_moving_averages(layer: Any, sums: tf.Tensor, replica: int) -> None:
    _, shift, square, origin = tf.unstack(sums / sums[0])
    is_finite = tf.reduce_all(tf.math.is_finite(square))  # Not after overflow, or with no examples.
    statistics = origin + shift, tf.maximum(square - shift * shift, 0)
    for average, value in zip((layer.moving_mean, layer.moving_variance), statistics, strict=True):
        local = get_replica_component(average, replica)
        updated = local * layer.momentum + tf.cast(value, local.dtype) * (1 - layer.momentum)
        local.assign(tf.where(is_finite, updated, local), read_value=False)
