"""Max pooling's gradient. On a CPU, XLA's kernel takes longer than the convolutions around it."""

import math

import numpy as np
import tensorflow as tf

from tfga.compat.graphs import add_barrier

_MAX_WINDOW_SIZE = 16  # In elements. Each is a term of the compiled sum.


def rewrite_gradient(op: tf.Operation) -> tf.Tensor | None:
    """The replacement for a `MaxPoolGrad` op, or None if it is unsupported.

    The input is divided into tiles of one stride. Each pixel reads the windows that contain it.
    """
    inputs, outputs, upstream = op.inputs
    window, stride = (np.array(op.get_attr(name)) for name in ("ksize", "strides"))
    is_supported_layout = (
        op.get_attr("data_format") == b"NHWC" and op.get_attr("padding") != b"EXPLICIT"
    )
    is_supported_window = {*window[::3], *stride[::3]} == {1} and window.prod() <= _MAX_WINDOW_SIZE
    if not (is_supported_layout and is_supported_window and inputs.shape[1:].is_fully_defined()):
        return None
    window, stride = window[1:3], stride[1:3]
    input_size, output_size = np.array(inputs.shape[1:3]), np.array(outputs.shape[1:3])
    tiles_per_window = -(-window // stride)  # Rounded up.
    tile_counts = output_size + tiles_per_window - 1
    padding_before = ((output_size - 1) * stride + window - input_size).clip(0) // 2
    padding_after = tile_counts * stride - padding_before - input_size
    padded_inputs = _pad_or_crop(inputs, padding_before, padding_after, -math.inf)
    tiles = tf.reshape(
        padded_inputs, [-1, tile_counts[0], stride[0], tile_counts[1], stride[1], inputs.shape[-1]]
    )
    argmax, terms = _compute_argmax(tiles, outputs, window, stride), []
    for shift in map(np.array, np.ndindex(*tiles_per_window)):
        y, x = np.ix_(*map(np.arange, shift * stride, (shift + 1) * stride))
        window_indices = np.where((y < window[0]) & (x < window[1]), y * window[1] + x, -1)
        shifted_argmax, value = (
            _pad_or_crop(tensor, shift, tiles_per_window - 1 - shift, 0)[:, :, None, :, None]
            for tensor in (argmax, upstream)
        )
        is_maximum = tf.equal(shifted_argmax, window_indices[:, None, :, None].astype(np.int32))
        terms.append(tf.where(is_maximum, value, tf.zeros((), value.dtype)))
    total = add_barrier(tf.add_n(terms)) if len(terms) > 1 else terms[0]
    return _pad_or_crop(
        tf.reshape(total, tf.shape(padded_inputs)), -padding_before, -padding_after, 0
    )


def _compute_argmax(
    tiles: tf.Tensor, outputs: tf.Tensor, window: np.ndarray, stride: np.ndarray
) -> tf.Tensor:
    """The index of each window's maximum. A tie selects the first, as in TensorFlow."""
    argmax, (rows, columns) = tf.zeros_like(outputs, tf.int32), outputs.shape[1:3]
    for index, offset in reversed(list(enumerate(np.ndindex(*window)))):
        (top, left), (y, x) = np.divmod(offset, stride)
        values = tiles[:, top : top + rows, y, left : left + columns, x]
        argmax = tf.where(tf.equal(values, outputs), index, argmax)
    return add_barrier(argmax)


def _pad_or_crop(
    images: tf.Tensor, padding_before: np.ndarray, padding_after: np.ndarray, value: float
) -> tf.Tensor:
    """`images` with margins along their height and width. A negative margin crops."""
    margins = np.array([[0, 0], *zip(padding_before, padding_after, strict=True), [0, 0]])
    top, left = (-padding_before).clip(0)
    bottom, right = np.add(images.shape[1:3], padding_after.clip(max=0))
    return tf.pad(images[:, top:bottom, left:right], margins.clip(0), constant_values=value)
