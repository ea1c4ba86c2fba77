"""Inspecting `tf.data` pipelines."""

import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfga.compat import graphs
from tfga.compat.graph_properties import PYTHON_OPS
from tfga.compat.private_api import get_private_attribute

_STATEFUL_PYTHON_OPS = PYTHON_OPS - {"PyFuncStateless"}
# A seed generator or a `tf.random.Generator` shows as the op that advances it.
_RANDOM_OP = re.compile(
    "Random.*|Multinomial|.*TruncatedNormal|SampleDistorted.*|RngReadAndSkip|Assign.*VariableOp"
)


def is_batched(dataset: tf.data.Dataset) -> bool:
    """Whether it has been batched, and not unbatched since."""
    class_name = type(dataset).__name__
    if "Unbatch" in class_name:
        return False
    return "Batch" in class_name or any(
        map(is_batched, get_private_attribute(dataset, "_inputs")())
    )


def _list_stages(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    yield dataset
    for source in get_private_attribute(dataset, "_inputs")():
        yield from _list_stages(source)


def _list_op_types(dataset: tf.data.Dataset) -> set[str]:
    functions = [
        f for stage in _list_stages(dataset) for f in get_private_attribute(stage, "_functions")()
    ]
    return {
        op_type
        for each in functions
        for op_type in graphs.list_graph_contents(each.function.graph)[0]
    }


def may_augment_randomly(dataset: tf.data.Dataset, count_python: bool = True) -> bool:
    """Whether a function in the pipeline draws random numbers, or runs Python that might."""
    op_types = _list_op_types(dataset)
    return bool(count_python and op_types & _STATEFUL_PYTHON_OPS) or any(
        map(_RANDOM_OP.fullmatch, op_types)
    )


def _list_shuffles(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    return [x for x in _list_stages(dataset) if type(x).__name__.endswith("ShuffleDataset")]


def has_shuffle(dataset: tf.data.Dataset) -> bool:
    return bool(_list_shuffles(dataset))


def has_unseeded_shuffle(dataset: tf.data.Dataset) -> bool:
    return any(
        all(get_private_attribute(stage, name) == 0 for name in ("_seed", "_seed2"))
        for stage in _list_shuffles(dataset)
    )


def may_reorder_randomly(dataset: tf.data.Dataset) -> bool:
    return has_unseeded_shuffle(dataset) or bool(_list_op_types(dataset) & _STATEFUL_PYTHON_OPS)


def forget_batch_size(spec: tf.TypeSpec) -> tf.TypeSpec:
    return get_private_attribute(get_private_attribute(spec, "_unbatch")(), "_batch")(None)


def get_encoded_row_spec(spec: tf.TypeSpec) -> tf.TensorSpec:
    """That of one row of `encode_rows`."""
    if isinstance(spec, tf.TensorSpec):
        return tf.TensorSpec(spec.shape[1:], spec.dtype)
    return tf.TensorSpec([3] if isinstance(spec, tf.SparseTensorSpec) else [], tf.variant)


def encode_rows(spec: tf.TypeSpec, value: Any) -> tf.Tensor:
    """A sparse or ragged tensor as `tf.data` batches it, with an opaque value for each row."""
    if isinstance(spec, tf.TensorSpec):
        return value
    return get_private_attribute(spec, "_to_batched_tensor_list")(value)[0]


def decode_rows(spec: tf.TypeSpec, rows: tf.Tensor) -> Any:
    if isinstance(spec, tf.TensorSpec):
        return rows
    return get_private_attribute(spec, "_from_compatible_tensor_list")([rows])
