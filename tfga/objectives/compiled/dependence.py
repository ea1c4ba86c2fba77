"""How the tensors of a traced step depend on its batch, whose size the trace does not know."""

import bisect
import contextlib
import enum
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfga.compat.graphs import ROW_WISE_SCOPE
from tfga.compat.subgraphs import get_op_index, mark_position

_SHAPE_OPS = {"Shape", "ShapeN", "Size"}
# Their results have a number of rows that depends on the values.
_SELECTING_OPS = {"DynamicPartition", "Unique", "UniqueV2", "Where"}
# By op, the index of the input that names the axes along which it combines entries.
_AXIS_INPUTS = {
    **dict.fromkeys(["All", "Any", "ArgMax", "ArgMin", "Max", "Mean", "Min", "Prod", "Sum"], 1),
    **dict.fromkeys(["Cumprod", "Cumsum", "CumulativeLogsumexp", "ReverseV2"], 1),
    "Roll": 2,
    "Split": 0,
}
_LAST_AXIS_OPS = {"LogSoftmax", "Softmax", "TopKV2"}


class Dependence(enum.IntEnum):
    NONE = 0
    SIZE = 1  # On the number of rows alone.
    VALUES = 2


def has_rows(tensor: tf.Tensor) -> bool:
    return not tensor.shape.is_fully_defined()


class BatchDependence:
    """Classifies the tensors of the graph being traced, by their dependence on `inputs`."""

    def __init__(self, inputs: Iterable[tf.Tensor]) -> None:
        self.graph = tf.compat.v1.get_default_graph()
        self._by_op = {tensor.op: Dependence.VALUES for tensor in inputs}
        self._classified_count = 0
        self._after_selection: set[tf.Operation] = set()
        # From each of these op indices on, ops belong to that call of a layer, or to none (0).
        self._scope_starts, self._scopes = [0], [0]
        self._scope_ids = itertools.count(1)

    @contextlib.contextmanager
    def enter_layer(self) -> Iterator[None]:
        """Surrounds each call of a layer."""
        if tf.compat.v1.get_default_graph() is not self.graph:
            yield
            return
        outer = self._scopes[-1]
        self._start_scope(next(self._scope_ids))
        try:
            yield
        finally:
            self._start_scope(outer)

    @property
    def current_scope(self) -> int:
        return self._scopes[-1]

    def _start_scope(self, scope: int) -> None:
        self._scope_starts.append(mark_position())
        self._scopes.append(scope)

    def get_scope(self, op: tf.Operation) -> int:
        """The call of a layer that created `op`, or 0."""
        return self._scopes[bisect.bisect_right(self._scope_starts, get_op_index(op)) - 1]

    def get_dependence(self, tensor: tf.Tensor) -> Dependence:
        if tensor.op not in self._by_op:
            ops = self.graph.get_operations()
            for op in ops[self._classified_count :]:
                self._by_op.setdefault(op, self._classify_op(op))
            self._classified_count = len(ops)
        return self._by_op[tensor.op]

    def _classify_op(self, op: tf.Operation) -> Dependence:
        sources = [tensor.op for tensor in op.inputs]
        if op.type in _SELECTING_OPS or not self._after_selection.isdisjoint(sources):
            self._after_selection.add(op)
        # An op that was given a newer input, as a loop is for its gradient, has its others too.
        dependence = max((self._by_op.get(x, Dependence.NONE) for x in sources), default=0)
        if op.type == "Rank" or _is_inner_length(op):
            return Dependence.NONE
        return Dependence(min(dependence, Dependence.SIZE) if op.type in _SHAPE_OPS else dependence)

    def is_selection(self, tensor: tf.Tensor) -> bool:
        """Whether the number of its rows may depend on the values, as after `tf.boolean_mask`."""
        self.get_dependence(tensor)
        return tensor.op in self._after_selection

    def couples_rows(self, tensor: tf.Tensor) -> bool:
        """Whether an op on the way to `tensor` lets one example's rows depend on another's.

        Only the ops of its own scope count, so a loss is not blamed for BatchNormalization.
        """
        scope, pending = self.get_scope(tensor.op), [tensor.op]
        visited = set()
        while pending:
            op = pending.pop()
            if op in visited or self.get_scope(op) != scope:
                continue
            visited.add(op)
            inputs = [x for x in op.inputs if self.get_dependence(x)]
            if op.type == "PlaceholderWithDefault" and not has_rows(op.inputs[0]):
                continue  # It hides the batch size, which is static in a trace for XLA.
            if ROW_WISE_SCOPE in op.name:
                pending += [x.op for x in inputs]
                continue
            if has_rows(op.outputs[0]) and self._combines_rows(op, inputs):
                return True
            pending += [x.op for x in inputs if has_rows(x)]
        return False

    def _combines_rows(self, op: tf.Operation, inputs: list[tf.Tensor]) -> bool:
        values = [x for x in inputs if self.get_dependence(x) is Dependence.VALUES]
        # An integer that is no more than a size is how ops get their shapes.
        if any(
            not has_rows(x) and (x.dtype.is_floating or _contains_tensor(values, x)) for x in inputs
        ):
            return True
        counts = [_count_unknown_axes(x) for x in (op.outputs[0], *inputs) if has_rows(x)]
        if len(counts) > 2 and None not in counts and counts[0] > max(counts[1:]):
            return True  # Pairs of examples.
        return bool(values) and values[0].shape.rank is not None and _acts_on_rows(op, values[0])


def _contains_tensor(tensors: list[tf.Tensor], tensor: tf.Tensor) -> bool:
    return any(candidate is tensor for candidate in tensors)


def _count_unknown_axes(tensor: tf.Tensor) -> Any:
    return None if tensor.shape.rank is None else tensor.shape.as_list().count(None)


def get_row_axis(tensor: tf.Tensor) -> int:
    return tensor.shape.as_list().index(None)


def _is_inner_length(op: tf.Operation) -> bool:
    """Whether it is `tf.shape(x)[axis]`, for another axis than that of the rows."""
    is_element = op.type == "StridedSlice" and op.outputs[0].shape.rank == 0
    if not is_element or op.inputs[0].op.type != "Shape":
        return False
    source, begin = op.inputs[0].op.inputs[0], tf.get_static_value(op.inputs[1])
    if begin is None or source.shape.rank is None or not has_rows(source):
        return False
    return begin[0] % source.shape.rank != get_row_axis(source)


def _acts_on_rows(op: tf.Operation, source: tf.Tensor) -> bool:
    rank, row_axis = source.shape.rank, get_row_axis(source)
    if op.type in _AXIS_INPUTS:
        axes = tf.get_static_value(op.inputs[_AXIS_INPUTS[op.type]])
        return axes is not None and row_axis in np.ravel(axes) % rank
    if op.type == "StridedSlice" and row_axis == 0:
        is_untouched = (op.get_attr("ellipsis_mask") | op.get_attr("new_axis_mask")) & 1
        is_whole = op.get_attr("begin_mask") & op.get_attr("end_mask") & 1
        strides = tf.get_static_value(op.inputs[3], partial=True)
        return not is_untouched and not (is_whole and strides is not None and strides[0] == 1)
    return op.type in _LAST_AXIS_OPS and row_axis == rank - 1
