"""Keras's Adam on TensorFlow's own kernel, which works in place and needs no compiler."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfga.compat import optimizers
from tfga.compat.keras2 import keras_adapter
from tfga.compat.optimizers import Optimizer
from tfga.compat.patching import patch_method


class InPlaceAdam:
    def supports(self, optimizer: Optimizer) -> bool:
        return keras_adapter.is_stock_adam(optimizer)

    def multiply(self, buffer: tf.Variable, factor: tf.Tensor, variable: tf.Variable) -> None:
        value, factor = buffer.value(), tf.cast(factor, buffer.dtype)
        # An op overwrites its input only if nothing else refers to it, so the buffer first refers
        # to another tensor of the same shape.
        released = buffer.assign(tf.cast(variable.value(), buffer.dtype), read_value=False)
        with tf.control_dependencies([released]):
            factor = tf.identity(factor)
        buffer.assign(tf.math.multiply_no_nan(value, factor), read_value=False)

    @contextlib.contextmanager
    def patch_step(self, optimizer: Optimizer) -> Iterator[None]:
        """Replaces each variable's arithmetic. Keras still clips, decays and averages."""

        @functools.cache
        def get_hyperparameters(dtype: tf.DType) -> dict[str, tf.Tensor]:
            values = optimizer.beta_1, optimizer.beta_2, optimizer.epsilon
            beta1, beta2, epsilon = (tf.convert_to_tensor(value, dtype) for value in values)
            count = tf.cast(optimizer.iterations + 1, dtype)
            powers = {"beta1_power": beta1**count, "beta2_power": beta2**count}
            return {"beta1": beta1, "beta2": beta2, "epsilon": epsilon, **powers}

        def update_step(original: Any, gradient: tf.Tensor, variable: Any, rate: Any) -> None:
            if variable.dtype.size < 4:  # The kernel would compute 1 - beta in half precision.
                original(gradient, variable, rate)
                return
            momentum, velocity = optimizers.get_adam_slots(optimizer, variable)
            tf.raw_ops.ResourceApplyAdam(
                var=variable.handle,
                m=momentum.handle,
                v=velocity.handle,
                lr=tf.cast(rate, variable.dtype),
                grad=gradient,
                **get_hyperparameters(variable.dtype),
            )

        with (
            optimizers.skip_reduction(optimizer),
            patch_method(optimizer, "update_step", update_step),
        ):
            yield
