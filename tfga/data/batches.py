"""Examples that arrive in batches, as Keras's `fit`, `evaluate` and `predict` give them."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfga.compat import datasets
from tfga.compat.devices import place_on_host
from tfga.data.examples import (
    ExampleBatch,
    ExampleSpec,
    TrimmedBatch,
    concatenate_batches,
    concatenate_rows,
)
from tfga.data.padding import Padding
from tfga.errors import InputError


class Batch(NamedTuple):
    """A batch, or the part of one that a distributed dataset gives to one replica.

    Attributes:
        leaves: the tensors of `data`, which may be sparse or ragged.
        size: the number of examples, or None if the leaves differ in it.
        signature: the dtype and the shape of each leaf, without its first axis.
    """

    data: Any
    leaves: list[Any]
    size: int | None
    signature: Hashable

    @property
    def example_count(self) -> int:
        if self.size is None:
            raise InputError(
                "Each tensor of a batch must have one row per example, but their shapes are "
                f"{[tuple(leaf.shape) for leaf in self.leaves]}."
            )
        return self.size


def create_batch(data: Any) -> Batch:
    if not all(leaf is None or tf.is_tensor(leaf) for leaf in tf.nest.flatten(data)):
        with place_on_host():
            data = tf.nest.map_structure(_convert_leaf, data)
    leaves = [leaf for leaf in tf.nest.flatten(data) if leaf is not None]
    shapes = [tuple(leaf.shape) for leaf in leaves]
    sizes = {shape[0] if shape else None for shape in shapes}
    signature = tuple((x.dtype, shape[1:]) for x, shape in zip(leaves, shapes, strict=True))
    return Batch(data, leaves, sizes.pop() if len(sizes) == 1 else None, signature)


def _convert_leaf(leaf: Any) -> Any:
    if leaf is None or isinstance(leaf, tf.experimental.Optional):
        return None
    return leaf if tf.is_tensor(leaf) else tf.convert_to_tensor(leaf)


def merge_specs(batches: Sequence[Batch], known: Any = None) -> Any:
    """The most specific specs that fit `batches` of any size and, if it can be, `known` too."""
    distinct = {batch.signature: batch for batch in batches}.values()
    specs = [tf.nest.map_structure(_get_leaf_spec, batch.data) for batch in distinct]
    for candidates in ([known, *specs], specs) if known is not None else (specs,):
        try:
            return tf.nest.map_structure(_merge_leaf_specs, *candidates)
        except (TypeError, ValueError):
            continue
    raise InputError(f"The batches differ in their structure, ranks or dtypes: {specs}.")


def list_shapes(specs: Any) -> list[Any]:
    """The shape of each dense leaf, and None for any other."""
    return [
        spec.shape.as_list() if isinstance(spec, tf.TensorSpec) and spec.shape.rank else None
        for spec in tf.nest.flatten(specs)
    ]


def relax_specs(specs: Any, shapes: list[Any]) -> Any:
    """Makes `specs` fit the result of another `list_shapes` too."""
    relaxed = [
        tf.TensorSpec(spec.shape.most_specific_compatible_shape(shape), spec.dtype)
        if shape
        else spec
        for spec, shape in zip(tf.nest.flatten(specs), shapes, strict=True)
    ]
    return tf.nest.pack_sequence_as(specs, relaxed)


def _get_leaf_spec(leaf: Any) -> Any:
    return None if leaf is None else datasets.forget_batch_size(tf.type_spec_from_value(leaf))


def _merge_leaf_specs(first: Any, *others: Any) -> Any:
    if all(spec is None for spec in (first, *others)):
        return None
    merged = (
        None if first is None or None in others else first.most_specific_common_supertype(others)
    )
    if merged is None or merged.shape.rank is None:
        raise ValueError
    return merged


class BatchSpec(ExampleSpec):
    """The examples of batches that fit `batch_specs`.

    A sparse or ragged tensor is held as an opaque value per example, so it never becomes dense.

    Args:
        padding: if given, it is trimmed, and a last leaf holds each example's length with it.
    """

    def __init__(self, batch_specs: Any, padding: Padding | None = None) -> None:
        self.batch_specs, self.padding = batch_specs, padding
        self._specs = [spec for spec in tf.nest.flatten(batch_specs) if spec is not None]
        encoded = [datasets.get_encoded_row_spec(spec) for spec in self._specs]
        if padding:
            for index in padding.values:
                encoded[index] = tf.TensorSpec(
                    [None, *encoded[index].shape[1:]], encoded[index].dtype
                )
            encoded.append(tf.TensorSpec([], tf.float32))
        super().__init__(encoded)

    def _pack_tensors(self, tensors: Sequence[Any]) -> Any:
        remaining = iter(tensors)
        return tf.nest.map_structure(
            lambda spec: None if spec is None else next(remaining), self.batch_specs
        )

    def get_batch_structure(self) -> Any:
        return self.batch_specs

    def pack_leaves(self, leaves: Sequence[tf.Tensor]) -> Any:
        data = self._pack_tensors(list(map(datasets.decode_rows, self._specs, leaves)))
        if not self.padding:
            return data
        length = tf.cast(tf.shape(leaves[self.padding.first_leaf])[1], tf.float32)
        return TrimmedBatch(data, length / tf.maximum(length, tf.reduce_max(leaves[-1])))

    def stack_examples(self, batches: Sequence[Batch], trims: bool = True) -> ExampleBatch:
        with place_on_host():
            leaves = [list(map(datasets.encode_rows, self._specs, x.leaves)) for x in batches]
            if not self.is_padded:
                return ExampleBatch(list(map(concatenate_rows, zip(*leaves, strict=True))), [])
            return concatenate_batches([self._measure_examples(x, trims) for x in leaves])

    def _measure_examples(self, leaves: list[tf.Tensor], trims: bool) -> ExampleBatch:
        count = leaves[0].shape[0]
        shapes = {i: np.tile(leaves[i].shape[1:].as_list(), (count, 1)) for i in self.padded_leaves}
        if self.padding:
            if trims and (lengths := self.padding.measure_lengths(leaves)) is not None:
                for index in self.padding.values:
                    shapes[index][:, 0] = lengths
            padded_length = leaves[self.padding.first_leaf].shape[1]
            leaves = [*leaves, tf.constant(np.full(count, padded_length, np.float32))]
        return ExampleBatch(leaves, [tf.constant(x, tf.int32) for x in shapes.values()])
