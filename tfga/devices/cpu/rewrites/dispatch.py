"""Selecting the rewrite for an op."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tfga.devices.cpu.rewrites import (
    convolution,
    cross_entropy,
    matmul,
    pooling,
    random_ops,
    sparse_sum,
)


def find_replacement(op: tf.Operation, core_count: int) -> tf.Tensor | None:
    """The tensor that replaces the output of `op` under XLA on `core_count` cores, or None."""
    rewrites: dict[str, Callable[[tf.Operation], tf.Tensor | None]] = {
        "MatMul": matmul.rewrite_matmul,
        "MaxPoolGrad": pooling.rewrite_gradient,
        "StatelessRandomUniformV2": random_ops.rewrite_random_op,
        "StatelessRandomNormalV2": random_ops.rewrite_random_op,
        "StatelessTruncatedNormalV2": random_ops.rewrite_random_op,
        "Conv2DBackpropFilter": lambda op: convolution.rewrite_kernel_gradient(op, core_count),
        "Conv2DBackpropInput": lambda op: convolution.rewrite_input_gradient(op, core_count),
    }
    return _apply_rewrite(rewrites, op)


def find_replacement_without_xla(op: tf.Operation) -> Any:
    """The tensors that replace the outputs of `op`, or None to keep it."""
    rewrites = {
        "AddN": sparse_sum.rewrite_sum,
        "SparseSoftmaxCrossEntropyWithLogits": cross_entropy.rewrite_cross_entropy,
    }
    return _apply_rewrite(rewrites, op)


def _apply_rewrite(rewrites: Mapping[str, Callable[[tf.Operation], Any]], op: tf.Operation) -> Any:
    if op.type not in rewrites or any(tensor.shape.rank is None for tensor in op.inputs):
        return None
    with tf.name_scope(f"{op.name}/"):  # The name tells whether an op is in the backward pass.
        return rewrites[op.type](op)
