"""The gradients of 3 x 3 convolutions as matrix products, by Winograd's method.

They take a third of the multiplications: as in a product of polynomials, tiles are evaluated at
five points along each axis, multiplied point by point, and interpolated. A forward pass never does
that. It must keep its exact zeros, since ReLU's gradient jumps there.
"""

import itertools
import math

import numpy as np
import tensorflow as tf

from tfga.compat.graphs import add_barrier

# An output tile has the size of the kernel. Larger tiles have more rounding error.
_KERNEL_SIZE, _INPUT_TILE_SIZE = 3, 5
_POINTS = [0, 1, -1, 2]  # And infinity, where a polynomial's last coefficient alone counts.

# Below these thresholds, moving the tiles and the kernel takes longer than the products save.
_MIN_CHANNELS, _MIN_TILES = 32, 8
_MIN_MULTICORE_CHANNELS = 96  # XLA's convolution parallelizes better over more than two cores.
_CACHE_BYTES, _MAX_IMAGE_BYTES = 4 << 20, 32 << 20


def _create_evaluation_matrix(size: int) -> np.ndarray:
    """The matrix that takes `size` x `size` coefficients to their values at the points."""
    axis_matrix = np.vstack([np.vander(_POINTS, size, increasing=True), np.eye(size)[-1]])
    return np.kron(axis_matrix, axis_matrix)


_EVALUATION_MATRIX = _create_evaluation_matrix(_KERNEL_SIZE)
_INTERPOLATION_MATRIX = np.linalg.inv(_create_evaluation_matrix(_INPUT_TILE_SIZE))


def rewrite_kernel_gradient(op: tf.Operation, core_count: int) -> tf.Tensor | None:
    """The replacement for a `Conv2DBackpropFilter` op, or None to keep it."""
    (images, _, upstream), kernel = op.inputs, op.outputs[0]
    if not _is_supported(op, images, kernel):
        return None
    if not (tiling := _select_tiling(images.shape, upstream.shape, core_count)):
        return None

    def accumulate_group(total: tf.Tensor, group: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        inputs = _apply_transform(
            _INTERPOLATION_MATRIX.T, _gather_rows(group[0], tiling.input_indices)
        )
        outputs = _apply_transform(
            _EVALUATION_MATRIX, _gather_rows(group[1], tiling.output_indices)
        )
        return total + _matmul_unfused(inputs, outputs, transpose_a=True)

    groups = tiling.split_into_groups(images), tiling.split_into_groups(upstream)
    total = tf.foldl(accumulate_group, groups, tf.zeros([_INPUT_TILE_SIZE**2, *kernel.shape[2:]]))
    return tf.reshape(_apply_transform(_EVALUATION_MATRIX.T, total), kernel.shape)


def rewrite_input_gradient(op: tf.Operation, core_count: int) -> tf.Tensor | None:
    """The replacement for a `Conv2DBackpropInput` op, or None to keep it."""
    (_, kernel, upstream), images = op.inputs, op.outputs[0]
    # Outside a gradient, it is the forward pass of a transposed convolution.
    if "_grad/" not in op.name or not _is_supported(op, images, kernel):
        return None
    if not (tiling := _select_tiling(images.shape, upstream.shape, core_count)):
        return None
    kernel_rows = tf.transpose(tf.reshape(kernel, [-1, *kernel.shape[2:]]), [0, 2, 1])
    transformed_kernel = _apply_transform(_EVALUATION_MATRIX, kernel_rows)

    def compute_group_gradient(group: tf.Tensor) -> tf.Tensor:
        outputs = _apply_transform(_EVALUATION_MATRIX, _gather_rows(group, tiling.output_indices))
        return tiling.sum_overlapping_tiles(
            _apply_transform(_INTERPOLATION_MATRIX, _matmul_unfused(outputs, transformed_kernel))
        )

    gradients = tf.map_fn(compute_group_gradient, tiling.split_into_groups(upstream))
    return add_barrier(tf.reshape(gradients, images.shape))


def _is_supported(op: tf.Operation, images: tf.Tensor, kernel: tf.Tensor) -> bool:
    return (
        all(tensor.shape.is_fully_defined() for tensor in (*op.inputs, *op.outputs))
        and kernel.shape[:3] == [_KERNEL_SIZE, _KERNEL_SIZE, images.shape[-1]]
        and kernel.dtype == tf.float32
        and {*op.get_attr("strides"), *op.get_attr("dilations")} == {1}
        and op.get_attr("data_format") == b"NHWC"
        and op.get_attr("padding") != b"EXPLICIT"
    )


def _get_padding(inputs: tf.TensorShape, outputs: tf.TensorShape) -> int:
    return 1 if inputs[1] == outputs[1] else 0


def _count_tiles(outputs: tf.TensorShape) -> list[int]:
    return [math.ceil(side / _KERNEL_SIZE) for side in outputs[1:3]]


class _Tiling:
    """Maps each position of each tile to a pixel index in a group of images, or -1 for padding."""

    def __init__(self, inputs: tf.TensorShape, outputs: tf.TensorShape, group_size: int) -> None:
        self._group_size, self._pixel_count = group_size, group_size * inputs[1] * inputs[2]
        self._tile_counts = _count_tiles(outputs)
        self.input_indices = self._create_index_table(
            inputs, _INPUT_TILE_SIZE, _get_padding(inputs, outputs)
        )
        self.output_indices = self._create_index_table(outputs, _KERNEL_SIZE, 0)

    def _create_index_table(
        self, shape: tf.TensorShape, tile_size: int, padding: int
    ) -> np.ndarray:
        _, height, width, _ = shape
        sizes = tile_size, tile_size, self._group_size, *self._tile_counts
        y_offset, x_offset, image, row, column = np.ix_(*map(range, sizes))
        y, x = row * _KERNEL_SIZE + y_offset - padding, column * _KERNEL_SIZE + x_offset - padding
        is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        return np.where(is_inside, (image * height + y) * width + x, -1).reshape(tile_size**2, -1)

    def split_into_groups(self, images: tf.Tensor) -> tf.Tensor:
        return tf.reshape(images, [-1, self._group_size, *images.shape[1:]])

    def sum_overlapping_tiles(self, tiles: tf.Tensor) -> tf.Tensor:
        """Each pixel's sum over the tiles that it is in. XLA gathers faster than it scatters."""
        indices = np.arange(self.input_indices.size).reshape(_INPUT_TILE_SIZE, _INPUT_TILE_SIZE, -1)
        terms = []
        for top, left in itertools.product([0, _KERNEL_SIZE], repeat=2):
            # No two of these positions map to the same pixel.
            disjoint_indices = indices[top : top + _KERNEL_SIZE, left : left + _KERNEL_SIZE]
            sources = np.full(self._pixel_count + 1, -1)  # Padding maps to the last element.
            sources[self.input_indices.flat[disjoint_indices]] = disjoint_indices
            terms.append(_gather_rows(tiles, sources[:-1]))
        return tf.add_n(terms)


def _select_tiling(
    inputs: tf.TensorShape, outputs: tf.TensorShape, core_count: int
) -> _Tiling | None:
    """The tiling, or None if XLA's convolution is faster."""
    batch_size, tile_count = inputs[0], math.prod(_count_tiles(outputs))
    fewer_channels, more_channels = sorted([inputs[-1], outputs[-1]])
    min_channels = _MIN_MULTICORE_CHANNELS if core_count > 2 else _MIN_CHANNELS
    tile_bytes = 4 * _INPUT_TILE_SIZE**2 * more_channels
    if (
        fewer_channels < min_channels
        or batch_size * tile_count < _MIN_TILES
        or tile_count * tile_bytes > _MAX_IMAGE_BYTES
    ):
        return None
    # A group should fit in the cache, but be larger than the kernel, which every group reads.
    max_group_size = max(1, max(_CACHE_BYTES // tile_bytes, 4 * fewer_channels) // tile_count)
    return _Tiling(
        inputs, outputs, max(n for n in range(1, max_group_size + 1) if batch_size % n == 0)
    )


def _gather_rows(tensor: tf.Tensor, indices: np.ndarray) -> tf.Tensor:
    """The vectors along the last axis at `indices`, and zeros for -1."""
    rows = add_barrier(tf.reshape(tensor, [-1, tensor.shape[-1]]))
    gathered = tf.gather(rows, indices.clip(0).ravel().astype(np.int32))
    return tf.reshape(tf.where(indices.reshape(-1, 1) < 0, 0.0, gathered), [*indices.shape, -1])


def _apply_transform(matrix: np.ndarray, planes: tf.Tensor) -> tf.Tensor:
    """`matrix` times `planes`, along their first axis."""
    flat = _matmul_unfused(
        tf.constant(matrix, planes.dtype), tf.reshape(planes, [planes.shape[0], -1])
    )
    return tf.reshape(flat, [-1, *planes.shape[1:]])


def _matmul_unfused(left: tf.Tensor, right: tf.Tensor, transpose_a: bool = False) -> tf.Tensor:
    return add_barrier(tf.matmul(add_barrier(left), add_barrier(right), transpose_a))
