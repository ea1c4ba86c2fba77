"""Stacked and padded examples, and how micro-batches are gathered from them."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfga.compat.devices import place_on_host
from tfga.errors import InputError


@dataclasses.dataclass(frozen=True)
class ExampleBatch:
    """Each leaf of the examples' structure, and the true shapes of the padded leaves."""

    leaves: list[tf.Tensor]
    shapes: list[tf.Tensor]

    def __len__(self) -> int:
        return self.leaves[0].shape[0]

    @property
    def bytes_per_example(self) -> int:
        return sum(math.prod(leaf.shape[1:]) * leaf.dtype.size for leaf in self.leaves)

    def __getitem__(self, rows: slice) -> "ExampleBatch":
        if rows.indices(len(self)) == (0, len(self), 1):
            return self
        with place_on_host():
            return ExampleBatch([x[rows] for x in self.leaves], [x[rows] for x in self.shapes])


def concatenate_batches(parts: Sequence[ExampleBatch]) -> ExampleBatch:
    if len(parts) == 1:
        return parts[0]
    leaves = zip(*(part.leaves for part in parts), strict=True)
    shapes = zip(*(part.shapes for part in parts), strict=True)
    with place_on_host():
        return ExampleBatch(
            list(map(_pad_and_concatenate, leaves)), [tf.concat(x, 0) for x in shapes]
        )


def _pad_and_concatenate(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    max_shape = np.max([tensor.shape for tensor in tensors], axis=0)
    padded = []
    for tensor in tensors:
        missing = [0, *(max_shape - tensor.shape.as_list())[1:]]
        zero = tf.zeros((), tensor.dtype)
        padding = [[0, size] for size in missing]
        padded.append(tf.pad(tensor, padding, constant_values=zero) if any(missing) else tensor)
    return concatenate_rows(padded)


def concatenate_rows(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    if tensors[0].dtype == tf.variant:  # `concat` has no kernel for it.
        return tf.stack([row for tensor in tensors for row in tf.unstack(tensor)])
    return tensors[0] if len(tensors) == 1 else tf.concat(tensors, 0)


class TrimmedBatch(NamedTuple):
    """A micro-batch without some of its batch's padding, and the share of the length it keeps."""

    data: Any
    kept_fraction: tf.Tensor


class Shapes(NamedTuple):
    """The sizes of some examples along their axes of unknown length.

    Attributes:
        axis_sizes: a row per example, and a column per such axis in any leaf.
        lengths: for each example, the largest product of one leaf's sizes.
        has_one_length: whether that number gives all its shapes, as for tokens with their labels.
    """

    axis_sizes: np.ndarray
    lengths: np.ndarray
    has_one_length: bool


class ExampleSpec:
    """The structure, shapes and dtypes of a dataset's examples.

    Attributes:
        padded_leaves: the indices of the leaves that have an axis of unknown length.
    """

    def __init__(self, element_spec: Any) -> None:
        self.structure = element_spec
        self._is_tensor = [hasattr(spec, "dtype") for spec in tf.nest.flatten(element_spec)]
        specs = self._list_leaves(element_spec)
        if not specs or any(spec.shape.rank is None for spec in specs):
            raise InputError(
                f"Each tensor of an example needs a known rank, but they are {element_spec}. "
                "Give the dataset an `output_signature`, or map `tf.ensure_shape` over it."
            )
        self._has_composite = not all(isinstance(spec, tf.TensorSpec) for spec in specs)
        self.leaf_specs = [tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in specs]
        self.padded_leaves = [
            i for i, spec in enumerate(specs) if not spec.shape.is_fully_defined()
        ]
        self.shape_specs = [
            tf.TensorSpec([None, specs[index].shape.rank], tf.int32) for index in self.padded_leaves
        ]
        self.min_byte_count = sum(
            math.prod(size or 1 for size in spec.shape) * spec.dtype.size for spec in specs
        )

    @property
    def is_padded(self) -> bool:
        return bool(self.padded_leaves)

    def _list_leaves(self, example: Any) -> list[Any]:
        return list(itertools.compress(tf.nest.flatten(example), self._is_tensor))

    def pack_leaves(self, leaves: Sequence[tf.Tensor]) -> Any:
        """Gives leaves the examples' structure."""
        remaining = iter(leaves)
        flat = [next(remaining) if is_tensor else None for is_tensor in self._is_tensor]
        return tf.nest.pack_sequence_as(self.structure, flat)

    def get_batch_structure(self) -> Any:
        """A batch, with a `tf.TensorSpec` for each tensor."""
        return self.pack_leaves(self.leaf_specs)

    def batch_dataset(self, dataset: tf.data.Dataset, size: int) -> tf.data.Dataset:
        """Turns single examples into the fields of `ExampleBatch`, `size` at a time."""

        @tf.autograph.experimental.do_not_convert
        def flatten_example(*example: Any) -> tuple[Any, Any]:
            leaves = [_convert_to_dense(leaf) for leaf in self._list_leaves(example)]
            return tuple(leaves), tuple(tf.shape(leaves[index]) for index in self.padded_leaves)

        if self.is_padded or self._has_composite:
            return dataset.map(flatten_example).padded_batch(size)
        return dataset.batch(size).map(flatten_example)

    def create_zero_batch(self, count: int) -> ExampleBatch:
        """For a worker that has no examples."""
        leaves = [
            tf.zeros([count, *(size or 1 for size in spec.shape[1:])], spec.dtype)
            for spec in self.leaf_specs
        ]
        shapes = [tf.tile([leaves[i].shape[1:].as_list()], [count, 1]) for i in self.padded_leaves]
        return ExampleBatch(leaves, shapes)

    def measure_shapes(self, examples: ExampleBatch) -> Shapes | None:
        """None if the examples have a fixed shape."""
        sizes = [
            shapes.numpy()[:, [size is None for size in self.leaf_specs[index].shape[1:]]]
            for index, shapes in zip(self.padded_leaves, examples.shapes, strict=True)
        ]
        if not sizes:
            return None
        return Shapes(
            np.concatenate(sizes, 1),
            np.max([leaf.prod(axis=1) for leaf in sizes], axis=0),
            all(leaf.shape[1] == 1 and np.array_equal(leaf, sizes[0]) for leaf in sizes),
        )

    def gather_at_length(
        self, leaves: list[tf.Tensor], rows: tf.Tensor, length: tf.Tensor
    ) -> list[tf.Tensor]:
        """The leaves of a table of rows, with each axis of unknown length padded to `length`."""
        gathered = [tf.gather(leaf, rows) for leaf in leaves]
        for index in self.padded_leaves:
            sizes = self.leaf_specs[index].shape[1:]
            axes = [slice(length if size is None else None) for size in sizes]
            gathered[index] = gathered[index][(..., *axes)]
        return gathered

    def gather_micro_batch(self, examples: ExampleBatch, rows: Any) -> list[tf.Tensor]:
        return self.trim_leaves(
            [tf.gather(leaf, rows) for leaf in examples.leaves],
            [tf.gather(shapes, rows) for shapes in examples.shapes],
        )

    def trim_leaves(self, leaves: list[tf.Tensor], shapes: list[tf.Tensor]) -> list[tf.Tensor]:
        """The leaves of one micro-batch, padded no further than its own longest example."""
        leaves = list(leaves)
        for index, leaf_shapes in zip(self.padded_leaves, shapes, strict=True):
            static_shape = self.leaf_specs[index].shape
            shape = tf.maximum(tf.reduce_max(leaf_shapes, axis=0), -1)  # With no rows, all of it.
            trimmed = tf.slice(leaves[index], [0] * static_shape.rank, tf.concat([[-1], shape], 0))
            leaves[index] = tf.ensure_shape(trimmed, static_shape)
        return leaves

    def restore_dtypes(self, leaves: list[tf.Tensor]) -> list[tf.Tensor]:
        """For leaves that were widened on their way to a device."""
        return [
            leaf if leaf.dtype == spec.dtype else tf.cast(leaf, spec.dtype)
            for leaf, spec in zip(leaves, self.leaf_specs, strict=True)
        ]


def _convert_to_dense(leaf: Any) -> tf.Tensor:
    if isinstance(leaf, tf.SparseTensor):
        return tf.sparse.to_dense(tf.sparse.reorder(leaf))
    return leaf.to_tensor() if isinstance(leaf, tf.RaggedTensor) else leaf
