"""What a traced function contains, as far as that decides how it can run."""

import dataclasses
import re
from typing import Any

import tensorflow as tf

from tfga.compat import graphs

PYTHON_OPS = frozenset({"EagerPyFunc", "PyFunc", "PyFuncStateless"})
GATHER_ND_OPS = frozenset({"GatherNd", "ResourceGatherNd"})

_CONVOLUTION_OPS = {
    "Conv",
    "Conv2D",
    "Conv2DBackpropInput",
    "Conv3D",
    "Conv3DBackpropInputV2",
    "DepthwiseConv2dNative",
}
# Stateful draws have been replaced by these before a graph is inspected.
_RANDOM_OP = re.compile("Stateless(Random|.*Normal|Multinomial|Shuffle|SampleDistorted).*")
_LOOKUP_OPS = {"ResourceGather", "SparseSoftmaxCrossEntropyWithLogits", *GATHER_ND_OPS}
# XLA lacks these, drops them silently, or has to guess the shapes of their results.
_OPS_WITHOUT_XLA = {*PYTHON_OPS, "CheckNumerics", "CheckNumericsV2", "PrintV2", "Unique", "Where"}


@dataclasses.dataclass(frozen=True)
class GraphProperties:
    """The ops of a graph and of the functions that it calls.

    Attributes:
        has_nested_lookup: whether it takes indices inside a loop, a branch or a function.
        has_special_convolution: whether any is other than a plain 1-D or 2-D one at the top level.
        has_half_precision: whether it casts to float16 or bfloat16.
        suits_xla: whether XLA would run it with every check that it has.
    """

    op_types: frozenset[str]
    op_count: int
    has_nested_lookup: bool
    has_special_convolution: bool
    has_half_precision: bool
    suits_xla: bool

    @property
    def has_collective(self) -> bool:
        return any(op_type.startswith("Collective") for op_type in self.op_types)

    @property
    def has_convolution(self) -> bool:
        return not self.op_types.isdisjoint(_CONVOLUTION_OPS)

    @property
    def is_random(self) -> bool:
        return any(map(_RANDOM_OP.fullmatch, self.op_types))

    @property
    def runs_python(self) -> bool:
        return not self.op_types.isdisjoint(PYTHON_OPS)


def inspect_graph(graph: tf.Graph) -> GraphProperties:
    op_types, nested_nodes = graphs.list_graph_contents(graph)
    ops = graph.get_operations()
    nested_assertion_count = sum(node.op == "Assert" for node in nested_nodes)
    has_nested_assertion = nested_assertion_count > sum(map(is_assertion_guard, ops))
    suits_xla = (
        op_types.isdisjoint(_OPS_WITHOUT_XLA)
        and not has_nested_assertion
        and graphs.is_on_one_device(graph)
    )
    has_nested_lookup = any(map(_is_lookup, nested_nodes))
    has_special_convolution = any(map(_is_special_convolution, ops)) or any(
        node.op in _CONVOLUTION_OPS for node in nested_nodes
    )
    casts = [op.node_def for op in ops if op.type == "Cast"]
    casts += [node for node in nested_nodes if node.op == "Cast"]
    has_half_precision = any(node.attr["DstT"].type in (tf.float16, tf.bfloat16) for node in casts)
    return GraphProperties(
        frozenset(op_types),
        len(ops),
        has_nested_lookup,
        has_special_convolution,
        has_half_precision,
        suits_xla,
    )


def _is_special_convolution(op: tf.Operation) -> bool:
    """Depthwise, grouped, dilated, transposed or 3-D."""
    if op.type == "Conv2D":
        images, kernel = op.inputs
        is_grouped = images.shape[-1:] != kernel.shape[-2:-1]
        return is_grouped or set(op.get_attr("dilations")) != {1}
    return op.type in _CONVOLUTION_OPS and not graphs.is_in_backward_pass(op)


def is_assertion_guard(op: tf.Operation) -> bool:
    """Whether it is the `tf.cond` that TensorFlow puts around most assertions."""
    return op.type == "If" and op.name.rpartition("/")[2].startswith("AssertGuard")


def _is_lookup(node: Any) -> bool:
    if graphs.ROW_WISE_SCOPE in node.name:
        return False
    if node.op == "GatherV2":  # Gathering from integers is how TensorFlow computes shapes.
        return tf.as_dtype(node.attr["Tparams"].type).is_floating
    return node.op in _LOOKUP_OPS
