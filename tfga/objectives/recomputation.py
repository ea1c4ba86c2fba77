"""Recomputing activations block by block in the backward pass, by editing the traced graph.

The copies take the seeds of the forward pass as inputs, so they draw the same random numbers. No
op with an effect is copied, so state advances once. It needs nothing of the model's layers.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfga.compat import graphs, subgraphs
from tfga.compat.subgraphs import get_op_index

_TYPICAL_LENGTH = 256  # For unknown axes. It affects only where the blocks end.
_MAX_BLOCK_COUNT = 64
_SAVED_FRACTION = 0.5  # Of a block's tensors, about what its backward pass needs.

Block = list[tf.Operation]


def compute_gradients(
    loss: tf.Tensor, sources: list[Any], stop_gradients: list[tf.Tensor], recomputes: bool
) -> list[Any]:
    """`tf.gradients`. With `recomputes`, it keeps only the tensors that pass between blocks."""
    blocks = _find_blocks(loss)[:-1] if recomputes else []  # The last is needed at once.
    outputs = [_list_outputs(block, get_op_index(loss.op)) for block in blocks]
    boundaries = [tensor for tensors in outputs for tensor in tensors if tensor.dtype.is_floating]
    boundaries = _select_differentiable(boundaries, sources) if boundaries else []
    gradients = tf.gradients(loss, [*sources, *boundaries], stop_gradients=stop_gradients)
    values = [x.values if isinstance(x, tf.IndexedSlices) else x for x in gradients]
    by_output = dict(zip((x.ref() for x in boundaries), values[len(sources) :], strict=True))
    pending = [gradient for gradient in values[: len(sources)] if gradient is not None]
    for block, tensors in reversed(list(zip(blocks, outputs, strict=True))):
        upstream = [g for x in tensors if (g := by_output.get(x.ref())) is not None]
        if upstream:
            # The variables' gradients of later blocks come first, since they free those blocks.
            start = get_op_index(upstream[-1].op)
            preceding = [gradient for gradient in pending if get_op_index(gradient.op) < start]
            pending = [gradient for gradient in pending if get_op_index(gradient.op) >= start]
            _recompute_block(block, tensors, [*preceding, upstream[-1]])
    return gradients[: len(sources)]


def _is_activation(tensor: tf.Tensor) -> bool:
    """Integers and scalars are kept: they are small, and XLA needs shapes to stay constants."""
    has_large_dtype = tensor.dtype.is_floating or tensor.dtype.is_bool
    is_stored = tensor.op.type in ("Const", "Placeholder", "ReadVariableOp")
    return has_large_dtype and tensor.shape.rank != 0 and not is_stored


def _get_bytes(tensor: tf.Tensor, shapes: Mapping[Any, list[int]]) -> int:
    return math.prod(shapes[tensor.ref()]) * tensor.dtype.size if _is_activation(tensor) else 0


def _find_blocks(loss: tf.Tensor) -> list[Block]:
    """Cuts the forward pass where little is live, for the lowest estimated peak of memory."""
    ops = sorted(graphs.find_ancestors(loss), key=get_op_index)
    positions = {op: position for position, op in enumerate(ops)}
    shapes = subgraphs.infer_shapes(ops, {}, _TYPICAL_LENGTH)
    created, released = np.zeros((2, len(ops)))
    for position, op in enumerate(ops):
        for tensor in op.outputs:
            last_use = max((positions.get(x, 0) for x in tensor.consumers()), default=0)
            created[position] += _get_bytes(tensor, shapes)
            released[max(position, last_use)] += _get_bytes(tensor, shapes)
    total, live = created.cumsum(), (created - released).cumsum()

    def find_cuts(block_bytes: float) -> list[int]:
        """After which ops the blocks end, each with half to all of `block_bytes`."""
        cuts, start = list[int](), 0.0
        while total[-1] - start > block_bytes:
            low, high = np.searchsorted(total, [start + block_bytes / 2, start + block_bytes])
            cuts.append(int(max(low, high - 1) - live[low : max(high, low + 1)][::-1].argmin()))
            start = total[cuts[-1]]
        return cuts

    def estimate_peak(cuts: list[int]) -> float:
        sizes = np.diff([0, *total[cuts], total[-1]])
        return live[cuts].sum() + _SAVED_FRACTION * sizes.max()

    candidates = [find_cuts(total[-1] / count) for count in range(1, _MAX_BLOCK_COUNT)]
    ends = [cut + 1 for cut in min(candidates, key=estimate_peak)]
    return [ops[start:end] for start, end in zip([0, *ends], [*ends, len(ops)], strict=True)]


def _list_outputs(block: Block, forward_end: int) -> list[tf.Tensor]:
    """Its activations that a later op of the forward pass takes the values of."""
    end = get_op_index(block[-1])
    return [
        tensor
        for op in block
        for tensor in filter(_is_activation, op.outputs)
        if any(end < get_op_index(consumer) <= forward_end for consumer in tensor.consumers())
    ]


def _select_differentiable(tensors: list[tf.Tensor], sources: Sequence[Any]) -> list[tf.Tensor]:
    """Those on a path from a variable, so that asking for their gradients adds no op."""
    handles = {id(source.handle) for source in sources}
    pending = [x for handle, x in tensors[0].graph.captures if id(handle) in handles]
    reached = set()
    while pending:
        for op in pending.pop().consumers():
            if op not in reached and op.type != "StopGradient":
                reached.add(op)
                pending += [x for x in op.outputs if x.dtype.is_floating or x.dtype == tf.variant]
    return [tensor for tensor in tensors if tensor.op in reached]


def _recompute_block(
    block: Block, outputs: list[tf.Tensor], prerequisites: list[tf.Tensor]
) -> None:
    """Makes the ops after `prerequisites` use copies of the activations that wait for them."""
    kept, start = {tensor.ref() for tensor in outputs}, get_op_index(prerequisites[-1].op)
    recomputable = {
        tensor.ref()
        for op in block
        if subgraphs.is_copyable(op)
        for tensor in op.outputs
        if _is_activation(tensor) and tensor.ref() not in kept
    }
    # None of these is an ancestor of a prerequisite, so the edit creates no cycle.
    uses = [
        (consumer, tensor)
        for op in block
        for tensor in op.outputs
        if tensor.ref() in recomputable
        for consumer in tensor.consumers()
        if get_op_index(consumer) > start
    ]
    needed = {tensor.op for _, tensor in uses}
    for op in reversed(block):
        if op in needed:
            needed.update(tensor.op for tensor in op.inputs if tensor.ref() in recomputable)
    ops = [op for op in block if op in needed]
    inputs = {x.ref(): x for op in ops for x in op.inputs if x.ref() not in recomputable}
    # The key of a random op counts too, or its result would be shared with the forward pass.
    delayed = [x for x in inputs.values() if _is_activation(x) or _is_weight_or_key(x)]
    with tf.name_scope(graphs.RECOMPUTED_SCOPE):
        copies = inputs | dict(
            zip((x.ref() for x in delayed), graphs.delay_until(delayed, prerequisites), strict=True)
        )
        for op in ops:
            results = subgraphs.copy_op(op, [copies[tensor.ref()] for tensor in op.inputs])
            for original, result in zip(op.outputs, results, strict=True):
                result.set_shape(original.shape)
                copies.setdefault(original.ref(), result)
    for consumer, tensor in uses:
        graphs.replace_input(consumer, tensor, copies[tensor.ref()])


def _is_weight_or_key(tensor: tf.Tensor) -> bool:
    is_input = tensor.op.type in ("Placeholder", "ReadVariableOp") and tensor.dtype.is_floating
    return is_input or tensor.dtype == tf.uint64


def estimate_saved_bytes(graph: tf.Graph, input_shapes: Sequence[tf.TensorShape]) -> int:
    """The activations that a traced backward pass takes from the forward pass, for these inputs."""
    saved = [
        tensor
        for op in graph.get_operations()
        if not graphs.is_in_backward_pass(op)
        for tensor in filter(_is_activation, op.outputs)
        if any(
            graphs.is_in_backward_pass(consumer) and consumer.type not in ("Shape", "ShapeN")
            for consumer in tensor.consumers()
        )
    ]
    ops = sorted(graphs.find_ancestors(*saved), key=get_op_index)
    inputs = {x.ref(): shape for x, shape in zip(graph.inputs, input_shapes, strict=False)}
    shapes = subgraphs.infer_shapes(ops, inputs, 1)
    return sum(_get_bytes(tensor, shapes) for tensor in saved)
