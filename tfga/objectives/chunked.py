"""`chunked_cross_entropy`: a softmax loss that holds one chunk of the logits at a time."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from tfga.arguments import validate_integer
from tfga.compat import graphs
from tfga.devices.softmax import compute_cross_entropy
from tfga.errors import InputError

_MIN_CHUNK_LOGITS = 1 << 20  # With fewer, the loop's own cost shows.
_MAX_WHOLE_PRODUCT_BYTES, _PRODUCT_PART_COUNT = 32 << 20, 8


class _Projection(NamedTuple):
    kernel: tf.Tensor
    bias: tf.Tensor | None
    is_transposed: bool


class _Sums(NamedTuple):
    """What the chunks have computed so far. A gradient that nothing needs is a scalar."""

    losses: tf.Tensor  # By position, as are the next two.
    is_correct: tf.Tensor
    hidden_gradient: tf.Tensor
    kernel_gradient: tf.Tensor
    bias_gradient: tf.Tensor


@tf.autograph.experimental.do_not_convert
def chunked_cross_entropy(
    hidden: Any,
    kernel: Any,
    labels: Any,
    mask: Any = None,
    bias: Any = None,
    *,
    transpose_kernel: bool = False,
    count_correct: bool = False,
    chunk_size: int | None = None,
) -> tuple[tf.Tensor, ...]:
    """The cross-entropy of the logits `hidden @ kernel + bias`, summed over the unmasked positions.

    >>> loss_sum, weight = chunked_cross_entropy(tf.ones([3, 2]), tf.zeros([2, 4]), [0, 1, 2])
    >>> round(float(tf.exp(loss_sum / weight)))
    4

    Args:
        hidden: `[..., width]`. The products are in its dtype, and the softmax in at least float32.
        kernel: `[width, vocabulary]` or, with `transpose_kernel`, an embedding table.
        labels: `[...]` integers. Those of masked positions may have any value.
        mask: `[...]` booleans, or a weight per position.
        chunk_size: the positions whose logits exist together. By default a third of `width`, or
            as many as have a million logits.

    Returns:
        `loss_sum` and `weight` and, with `count_correct`, the weight of the positions whose largest
        logit is the label's.
    """
    hidden, kernel, labels = map(tf.convert_to_tensor, (hidden, kernel, labels))
    bias = None if bias is None else tf.convert_to_tensor(bias)
    dtype = tf.float64 if hidden.dtype == tf.float64 else tf.float32
    weights = tf.ones_like(labels, dtype) if mask is None else tf.cast(mask, dtype)
    projection = _Projection(kernel, bias, transpose_kernel)
    width, vocabulary_size = _check_shapes(hidden, projection, labels, weights)
    if chunk_size is None:  # Each chunk also costs a pass over the kernel's gradient.
        chunk_size = max(1, width // 3, _MIN_CHUNK_LOGITS // vocabulary_size)
    chunk_size = validate_integer("chunk_size", chunk_size)
    hidden, labels = tf.reshape(hidden, [-1, width]), tf.reshape(tf.cast(labels, tf.int64), [-1])
    weights = tf.stop_gradient(tf.reshape(weights, [-1]))
    is_invalid = tf.not_equal(weights, 0) & ((labels < 0) | (labels >= vocabulary_size))
    message = f"chunked_cross_entropy needs 0 <= label < {vocabulary_size} where it is not masked."
    tf.raw_ops.Assert(condition=~tf.reduce_any(is_invalid), data=[message])
    with tf.name_scope(graphs.ROW_WISE_SCOPE):
        losses, is_correct = _compute_losses(hidden, projection, labels, weights, chunk_size)
    # XLA drops the assertion, outside tfga's own loops.
    loss_sum = tf.reduce_sum(losses + tf.where(is_invalid, tf.constant(float("nan"), dtype), 0))
    counts = [tf.reduce_sum(is_correct * weights)] if count_correct else []
    return loss_sum, tf.reduce_sum(weights), *counts


def _check_shapes(
    hidden: tf.Tensor, projection: _Projection, labels: tf.Tensor, weights: tf.Tensor
) -> tuple[int, int]:
    """Returns the width and the vocabulary's size."""
    kernel, bias, is_transposed = projection
    if kernel.shape.rank != 2 or not kernel.shape.is_fully_defined():
        raise InputError(f"kernel must have a known shape of two axes, not {kernel.shape}.")
    width, vocabulary_size = kernel.shape[::-1] if is_transposed else kernel.shape
    expected = {
        "hidden": (hidden, labels.shape.concatenate([width])),
        "mask": (weights, labels.shape),
        "bias": (bias, tf.TensorShape([vocabulary_size])),
    }
    for name, (tensor, shape) in expected.items():
        if tensor is not None and not tensor.shape.is_compatible_with(shape):
            raise InputError(
                f"{name} must have shape {shape}, not {tensor.shape}, for labels of shape "
                f"{labels.shape} and a kernel of width {width}. A kernel of shape "
                "[vocabulary, width] needs transpose_kernel=True."
            )
    if not labels.dtype.is_integer:
        raise InputError(f"labels must be integers, not {labels.dtype.name}.")
    return width, vocabulary_size


def _compute_losses(
    hidden: tf.Tensor,
    projection: _Projection,
    labels: tf.Tensor,
    weights: tf.Tensor,
    chunk_size: int,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each position's weighted loss, which may only be summed, and whether it is correct.

    A sum's gradient is known up to a factor. So it is computed while a chunk's logits exist, and
    the backward pass need not compute them again.
    """
    inputs = [hidden, projection.kernel, *([] if projection.bias is None else [projection.bias])]
    needs_gradient = list(map(graphs.may_need_gradient, (hidden, *projection[:2])))
    # The unmasked positions move to the front, so that the loop can end after them.
    is_kept = tf.cast(tf.not_equal(weights, 0), tf.int32)
    kept_count, size = tf.reduce_sum(is_kept), tf.size(weights)
    ranks = tf.cumsum(is_kept, exclusive=True)
    destinations = tf.where(is_kept > 0, ranks, kept_count + tf.range(size) - ranks)
    order = tf.scatter_nd(destinations[:, None], tf.range(size), [size])

    @tf.custom_gradient
    def compute_with_gradient(hidden: tf.Tensor, kernel: tf.Tensor, bias: Any = None) -> Any:
        hidden, kernel = tf.stop_gradient(hidden), tf.stop_gradient(kernel)
        bias = None if bias is None else tf.cast(tf.stop_gradient(bias), weights.dtype)
        rows = [tf.gather(tensor, order) for tensor in (hidden, labels, weights)]
        cast = _Projection(tf.cast(kernel, hidden.dtype), bias, projection.is_transposed)
        sums = _run_chunks(rows, cast, kept_count, chunk_size, needs_gradient)

        def scale_gradients(upstream: tf.Tensor, _: Any) -> list[tf.Tensor | None]:
            factor = tf.reduce_sum(upstream[:1])
            gradients = [factor * gradient for gradient in sums[2:]]
            if needs_gradient[0]:
                gradients[0] = tf.gather(gradients[0], destinations)
            return [
                tf.cast(gradient, tensor.dtype) if is_needed else None
                for tensor, gradient, is_needed in zip(
                    inputs, gradients, needs_gradient, strict=False
                )
            ]

        return tuple(tf.gather(values, destinations) for values in sums[:2]), scale_gradients

    losses, is_correct = compute_with_gradient(*inputs)
    return losses, tf.stop_gradient(is_correct)


def _run_chunks(
    rows: list[tf.Tensor],
    projection: _Projection,
    kept_count: tf.Tensor,
    chunk_size: int,
    needs_gradient: list[bool],
) -> _Sums:
    """`rows` are the hidden states, the labels and the weights, with the unmasked ones first."""
    all_hidden, _, all_weights = rows
    kernel, bias, is_transposed = projection
    size, dtype = tf.size(all_weights), all_weights.dtype
    vocabulary_size = kernel.shape[0 if is_transposed else 1]
    has_static_shapes = graphs.is_inside_xla()
    max_count = tf.minimum(chunk_size, size)
    # No loss scale applies yet, so the gradients would leave the range of float16.
    product_dtype = tf.float32 if kernel.dtype == tf.float16 else kernel.dtype
    backward_kernel = tf.cast(kernel, product_dtype)

    def add_chunk(start: tf.Tensor, sums: _Sums) -> tuple[tf.Tensor, _Sums]:
        # XLA's chunks have one size, so the last may overlap the one before it.
        count = max_count if has_static_shapes else tf.minimum(max_count, kept_count - start)
        first = tf.minimum(start, size - count)
        hidden, labels, weights = (_slice_rows(tensor, first, count) for tensor in rows)
        positions = first + tf.range(count)
        weights = tf.where(positions >= start, weights, 0)
        hidden = tf.where(tf.not_equal(weights, 0)[:, None], hidden, 0)  # It may be NaN if masked.
        labels = tf.clip_by_value(labels, 0, vocabulary_size - 1)
        logits = tf.cast(_compute_logits(hidden, projection), dtype)
        logits = logits if bias is None else logits + bias
        is_correct = tf.cast(tf.argmax(logits, 1) == labels, dtype)
        # An op overwrites its input only if the other ops that use it have finished.
        with tf.control_dependencies([is_correct]):
            losses, upstream = compute_cross_entropy(logits, labels, weights)

        def add_rows(table: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
            return graphs.scatter_add(table, positions[:, None], tf.cast(values, dtype))

        sums = sums._replace(
            losses=add_rows(sums.losses, losses),
            is_correct=add_rows(sums.is_correct, tf.where(positions >= start, is_correct, 0)),
        )
        if not any(needs_gradient):
            return start + chunk_size, sums
        if needs_gradient[2]:
            sums = sums._replace(bias_gradient=sums.bias_gradient + tf.reduce_sum(upstream, 0))
        upstream, hidden = tf.cast(upstream, product_dtype), tf.cast(hidden, product_dtype)
        if needs_gradient[0]:
            gradient = tf.matmul(upstream, backward_kernel, transpose_b=not is_transposed)
            sums = sums._replace(hidden_gradient=add_rows(sums.hidden_gradient, gradient))
        if needs_gradient[1]:
            factors = (upstream, hidden) if is_transposed else (hidden, upstream)
            total = _add_product(sums.kernel_gradient, *factors, is_first=start == 0)
            sums = sums._replace(kernel_gradient=total)
        return start + chunk_size, sums

    # Without XLA, the first chunk's product replaces the kernel's zeros, so they can be empty.
    keeps_zeros = True if has_static_shapes else kept_count == 0
    kernel_shape = tf.shape(kernel) * tf.cast(keeps_zeros, tf.int32)
    shapes = [tf.shape(all_hidden), kernel_shape, [vocabulary_size]]
    gradients = [
        tf.zeros(shape if is_needed else [], dtype)
        for shape, is_needed in zip(shapes, needs_gradient, strict=True)
    ]
    initial = _Sums(tf.zeros_like(all_weights), tf.zeros_like(all_weights), *gradients)
    invariants = _Sums(*(tensor.shape for tensor in initial))
    if not has_static_shapes:
        invariants = invariants._replace(kernel_gradient=tf.TensorShape(None))
    _, sums = tf.while_loop(
        lambda start, _: start < kept_count,
        add_chunk,
        (0, initial),
        shape_invariants=(tf.TensorShape([]), invariants),
        parallel_iterations=1,
    )
    if needs_gradient[1]:
        sums.kernel_gradient.set_shape(kernel.shape)
    return sums


def _compute_logits(hidden: tf.Tensor, projection: _Projection) -> tf.Tensor:
    if not projection.is_transposed:
        return tf.matmul(hidden, projection.kernel)
    # Transposing the result is cheaper than having each chunk's product transpose the kernel.
    return tf.transpose(tf.matmul(projection.kernel, hidden, transpose_b=True))


def _add_product(total: tf.Tensor, left: tf.Tensor, right: tf.Tensor, is_first: Any) -> tf.Tensor:
    """`total + left.T @ right`. If `is_first`, `total` is zero or, without XLA, empty."""
    row_count, byte_count = left.shape[1], left.shape[1] * right.shape[1] * total.dtype.size

    def compute_product(columns: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.matmul(columns, right, transpose_a=True), total.dtype)

    def add_in_parts() -> tf.Tensor:
        """In place, to hold no second copy of a large total."""
        result, step = total, math.ceil(row_count / _PRODUCT_PART_COUNT)
        for start in range(0, row_count, step):
            with tf.control_dependencies([result]):
                product = compute_product(left[:, start : start + step])
            rows = tf.range(start, min(start + step, row_count))
            result = graphs.scatter_add(result, rows[:, None], product)
        return result

    def add_whole() -> tf.Tensor:
        return total + compute_product(left)

    if graphs.is_inside_xla():
        return add_whole()
    add = add_whole if byte_count <= _MAX_WHOLE_PRODUCT_BYTES else add_in_parts
    return tf.cond(is_first, lambda: compute_product(left), add)


def _slice_rows(tensor: tf.Tensor, first: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    rest = tensor.shape[1:].as_list()
    return tf.slice(tensor, [first, *[0] * len(rest)], [count, *rest])
