"""Copying parts of a traced graph, and following the order in which its ops were created."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfga.compat import graphs
from tfga.compat.patching import patch_method
from tfga.compat.private_api import get_private_attribute


def get_op_index(op: tf.Operation) -> int:
    """Grows with each op that a graph gets."""
    return get_private_attribute(op, "_id")


def mark_position() -> int:
    """An index between those of the ops traced so far and those of later ones."""
    return get_op_index(tf.no_op())


def is_copyable(op: tf.Operation) -> bool:
    """Whether the op is a pure function of its inputs, and calls no function of its graph."""
    calls_function = any(attr.func.name or attr.list.func for attr in op.node_def.attr.values())
    return not (calls_function or op.type == "Placeholder" or graphs.is_stateful(op.type))


def copy_op(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
    """Applies `op` to other inputs, in the graph being traced."""
    attrs = {name: attr for name, attr in op.node_def.attr.items() if not name.startswith("_")}
    dtypes = [output.dtype for output in op.outputs]
    graph = tf.compat.v1.get_default_graph()
    return graph.create_op(op.type, list(inputs), dtypes, attrs=attrs).outputs


def copy_expressions(outputs: Sequence[tf.Tensor], leaves: Mapping[Any, tf.Tensor]) -> list[Any]:
    """Computes `outputs` anew from `leaves`, which replace tensors by their `ref()`."""
    copies, pending = dict(leaves), list(outputs)
    while pending:
        op = pending[-1].op
        if pending[-1].ref() in copies:
            pending.pop()
        elif missing := [tensor for tensor in op.inputs if tensor.ref() not in copies]:
            pending += missing
        else:
            results = copy_op(op, [copies[tensor.ref()] for tensor in op.inputs])
            copies |= {old.ref(): new for old, new in zip(op.outputs, results, strict=True)}
    return [copies[output.ref()] for output in outputs]


def infer_shapes(
    ops: Sequence[tf.Operation], input_shapes: Mapping[Any, tf.TensorShape], unknown_size: int
) -> dict[Any, list[int]]:
    """By `ref()`, the shape of each result of `ops` when the placeholders have known sizes.

    Args:
        input_shapes: by `ref()`. Any axis that stays unknown takes `unknown_size` or, if it is the
            first, 1.
    """
    copies: dict[Any, tf.Tensor] = {}

    def complete_shape(shape: tf.TensorShape) -> list[int]:
        sizes = enumerate(shape.as_list() if shape.rank is not None else [])
        return [(unknown_size if i else 1) if size is None else size for i, size in sizes]

    def create_placeholder(tensor: tf.Tensor) -> tf.Tensor:
        shape = complete_shape(input_shapes.get(tensor.ref(), tensor.shape))
        return tf.raw_ops.Placeholder(dtype=tensor.dtype, shape=shape)

    with tf.Graph().as_default():
        for op in ops:
            results = None
            if is_copyable(op):
                with contextlib.suppress(ValueError):  # The sizes may not suit the model.
                    results = copy_op(op, [copies[tensor.ref()] for tensor in op.inputs])
            for index, tensor in enumerate(op.outputs):
                copies[tensor.ref()] = results[index] if results else create_placeholder(tensor)
    return {ref: complete_shape(copy.shape) for ref, copy in copies.items()}


def find_descendants(tensors: Iterable[tf.Tensor]) -> set[tf.Operation]:
    """The ops that are computed from any of `tensors`."""
    pending, descendants = [op for tensor in tensors for op in tensor.consumers()], set()
    while pending:
        op = pending.pop()
        if op not in descendants:
            descendants.add(op)
            pending += [consumer for output in op.outputs for consumer in output.consumers()]
    return descendants


def hide_batch_size(tensor: tf.Tensor) -> tf.Tensor:
    """`tensor` with an unknown first axis, so that no code can take its size as a constant."""
    return tf.raw_ops.PlaceholderWithDefault(input=tensor, shape=[None, *tensor.shape[1:]])


@contextlib.contextmanager
def observe_tapes(on_toggle: Callable[[tf.GradientTape], None]) -> Iterator[None]:
    """Calls `on_toggle(tape)` whenever a tape starts or stops recording."""

    def toggle_recording(original: Any, tape: tf.GradientTape) -> None:
        on_toggle(tape)
        original(tape)

    with (
        patch_method(tf.GradientTape, "_push_tape", toggle_recording),
        patch_method(tf.GradientTape, "_pop_tape", toggle_recording),
    ):
        yield
