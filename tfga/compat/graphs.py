"""Inspecting and editing traced graphs."""

import itertools
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import record
from tensorflow.python.framework import auto_control_deps_utils, config, op_def_registry

from tfga.compat.private_api import get_private_attribute

# Name scopes. The ops of the first check their own indices, and combine no two examples.
ROW_WISE_SCOPE, RECOMPUTED_SCOPE = "tfga_row_wise", "gradients_recomputed"
_BACKWARD_SCOPE = re.compile(r"(^|/)gradients(_\w+)?/")

# All that the usual optimizers use, and that is known to compile.
_ARITHMETIC = set(
    """Abs AddN AddV2 AssignAddVariableOp AssignSubVariableOp AssignVariableOp Cast Const Cos Fill
    Greater Identity IdentityN L2Loss Less Maximum Minimum Mul Neg NoOp NotEqual Pack Placeholder
    Pow ReadVariableOp RealDiv Rsqrt SelectV2 Sign Sqrt Square Sub Sum Unpack""".split()  # noqa: SIM905
)


def convert_with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as `tf.function` would convert it, for use where AutoGraph is off.

    One that is a `tf.function` already is opened up, or its ops would be out of sight.
    """
    if tf.executing_eagerly():
        return function
    function = getattr(function, "python_function", function)
    return get_private_attribute(autograph, "convert")(recursive=True)(function)


def is_inside_xla() -> bool:
    return get_private_attribute(tf.__internal__, "get_enclosing_xla_context")() is not None


def can_compile_with_xla(function: Any, device: str) -> bool:
    """Whether a `tf.function` of no arguments lowers to XLA."""
    graph = function.get_concrete_function().graph
    op_types = list_graph_contents(graph)[0]
    if not is_on_one_device(graph) or "Assert" in op_types:  # XLA would drop the assertion.
        return False
    if op_types <= _ARITHMETIC:
        return True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "device_name is being deprecated")
            function.experimental_get_compiler_ir()("hlo_serialized", device_name=device)
    except (ValueError, tf.errors.OpError):
        return False
    return True


def call_with_variables(traced: Any, arguments: Any, swaps: Iterable[tuple[Any, Any]]) -> None:
    """Calls a concrete function with other variables in place of some, with no new compilation."""
    handles = {id(old.handle): new.handle for old, new in swaps}
    captured = [handles.get(id(each), each) for each in traced.captured_inputs]
    get_private_attribute(traced, "_call_flat")(tf.nest.flatten(arguments), captured)


def trace_sequentially(function: Callable[[], Any]) -> Callable[[], Any]:
    """`function`, traced to run one op at a time, and each only once its result is needed.

    Left to itself, TensorFlow may hold the temporaries of all variables at once.
    """

    def ordered() -> Any:
        result = function()
        ops = tf.compat.v1.get_default_graph().get_operations()
        effects = [op for op in ops if any(each.dtype == tf.resource for each in op.inputs)]
        # Depth first: from each use of a variable in its turn, and then from the results.
        pending, order = [*ops, *reversed(effects)], dict[tf.Operation, None]()
        while pending:
            op = pending[-1]
            needed = [*(each.op for each in op.inputs), *op.control_inputs]
            if missing := [each for each in needed if each not in order]:
                pending += reversed(missing)
            else:
                order[pending.pop()] = None
        for earlier, later in itertools.pairwise(op for op in order if op.inputs):
            get_private_attribute(later, "_add_control_input")(earlier)
        return result

    return tf.function(ordered, autograph=False).get_concrete_function()


def add_barrier(tensor: tf.Tensor) -> tf.Tensor:
    """`tensor`, which XLA must compute as written and not merge with what follows."""
    return tf.ensure_shape(
        get_private_attribute(xla, "optimization_barrier")(tensor)[0], tensor.shape
    )


def delay_until(tensors: list[tf.Tensor], prerequisites: list[tf.Tensor]) -> list[tf.Tensor]:
    """The same values, which no optimizer computes with before `prerequisites` exist."""
    if is_inside_xla():
        # The barrier is gone by the time that XLA schedules ops, so they need a data dependency.
        outputs = get_private_attribute(xla, "optimization_barrier")(*tensors, *prerequisites)
        first_elements = [tf.reshape(tensor, [-1])[:1] for tensor in outputs[len(tensors) :]]
        always_false = tf.reduce_any([tf.reduce_any(tf.abs(first) < 0) for first in first_elements])
        delayed = [
            x
            if original.op.type == "ReadVariableOp"
            else tf.where(always_false, tf.zeros((), x.dtype), x)
            for x, original in zip(outputs, tensors, strict=False)
        ]
    else:
        with tf.control_dependencies(prerequisites):
            delayed = [tf.raw_ops.Identity(input=tensor) for tensor in tensors]
    for result, tensor in zip(delayed, tensors, strict=True):
        result.set_shape(tensor.shape)
    return delayed


def write_rows(tensor: tf.Tensor, start: int, rows: tf.Tensor) -> tf.Tensor:
    """In place, if nothing else uses `tensor`."""
    return tf.raw_ops.TensorStridedSliceUpdate(
        input=tensor, begin=[start], end=[start + rows.shape[0]], strides=[1], value=rows
    )


def scatter_add(tensor: tf.Tensor, indices: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """`tf.tensor_scatter_nd_add`, but in place if nothing else uses `tensor`."""
    if is_inside_xla():
        return tf.tensor_scatter_nd_add(tensor, indices, values)
    return tf.raw_ops.ScatterNdNonAliasingAdd(input=tensor, indices=indices, updates=values)


def is_in_backward_pass(op: tf.Operation) -> bool:
    return bool(_BACKWARD_SCOPE.search(op.name))


def may_need_gradient(tensor: tf.Tensor | None) -> bool:
    """False if no tape records an eager tensor. A graph drops what it does not use."""
    if tensor is None or not tf.executing_eagerly():
        return tensor is not None
    return bool(get_private_attribute(record, "should_record_backprop")([tensor]))


def replace_input(op: tf.Operation, old: tf.Tensor, new: tf.Tensor) -> None:
    for index, tensor in enumerate(op.inputs):
        if tensor is old:
            get_private_attribute(op, "_update_input")(index, new)


def rewrite_ops(replace: Callable[[tf.Operation], Any]) -> None:
    """Lets `replace(op)` stand in for the results of each op in the graph being traced.

    It returns a tensor, one for each output, or None to keep the op.
    """
    for op in tf.compat.v1.get_default_graph().get_operations():
        if (replacements := replace(op)) is not None:
            for output, replacement in zip(op.outputs, tf.nest.flatten(replacements), strict=True):
                for user in output.consumers():
                    replace_input(user, output, replacement)


def recompute_for_each_consumer(tensor: tf.Tensor, again: Callable[[], tf.Tensor]) -> None:
    """Gives each further use of `tensor` its own from `again`, so that none is held in between."""
    for user in tensor.consumers()[1:]:
        replace_input(user, tensor, again())


def is_determinism_enabled() -> bool:
    return get_private_attribute(config, "is_op_determinism_enabled")()


def get_outermost_graph(graph: tf.Graph) -> tf.Graph:
    """The graph of the outermost `tf.function` that `graph` was traced in."""
    while get_private_attribute(graph, "outer_graph").building_function:
        graph = graph.outer_graph
    return graph


def list_graph_contents(graph: tf.Graph) -> tuple[set[str], list[Any]]:
    """All the kinds of op that a graph runs, and the `NodeDef`s of the functions that it calls."""
    whole = graph.as_graph_def()
    nested = [node for each in whole.library.function for node in each.node_def]
    return {node.op for node in (*whole.node, *nested)}, nested


def multiplies_by(graph: tf.Graph, constant: float) -> bool:
    products = [op for op in graph.get_operations() if op.type == "Mul"]
    factors = [tf.get_static_value(x) for op in products for x in op.inputs if x.shape.rank == 0]
    return constant in factors


def depends_on(tensor: Any, sources: Iterable[Any]) -> bool:
    """Whether `tensor` is computed from any of `sources`. An eager one may be, so it counts."""
    if tf.executing_eagerly():
        return True
    source_ops = {source.op for source in sources if tf.is_symbolic_tensor(source)}
    return not source_ops.isdisjoint(find_ancestors(tensor))


def find_ancestors(*tensors: Any) -> set[tf.Operation]:
    """The ops that `tensors` are computed from, their own included."""
    pending, ancestors = [tensor.op for tensor in tensors if tf.is_symbolic_tensor(tensor)], set()
    while pending:
        op = pending.pop()
        if op not in ancestors:
            ancestors.add(op)
            pending += [each.op for each in op.inputs]
    return ancestors


def is_same_expression(tensor: Any, op: tf.Operation) -> bool:
    """Whether `op` computes `tensor`: the same ops on the same constants and placeholders."""
    pending = [(tensor.op, op)] if tf.is_symbolic_tensor(tensor) else []
    compared = set()
    while pending:
        left, right = pair = pending.pop()
        if left is right or pair in compared:
            continue
        compared.add(pair)
        if left.type != right.type or left.type == "Placeholder":
            return False
        if len(left.inputs) != len(right.inputs) or left.node_def.attr != right.node_def.attr:
            return False
        pending += [(a.op, b.op) for a, b in zip(left.inputs, right.inputs, strict=True)]
    return tf.is_symbolic_tensor(tensor)


def list_string_constants(op: tf.Operation) -> list[str]:
    """The constant strings among an op's inputs and, for a `tf.cond`, in its false branch."""
    values = [tf.get_static_value(tensor) for tensor in op.inputs if tensor.dtype == tf.string]
    if op.type == "If":
        branch = get_private_attribute(op.graph, "_functions")[op.get_attr("else_branch").name]
        constants = [node for node in branch.cached_definition.node_def if node.op == "Const"]
        values += [value for node in constants for value in node.attr["value"].tensor.string_val]
    return [value.decode() for value in values if isinstance(value, bytes)]


def is_stateful(op_type: str) -> bool:
    definition = get_private_attribute(op_def_registry, "get")(
        op_type
    )  # A function's name has none.
    return definition is not None and definition.is_stateful


def find_written_handles(graph: tf.Graph) -> dict[int, tf.Tensor]:
    """By the `id` of its eager handle, the placeholder of each resource that a function writes."""
    get_accesses = get_private_attribute(auto_control_deps_utils, "get_read_write_resource_inputs")
    return {
        id(handle): placeholder
        for handle, placeholder in graph.captures
        if placeholder.dtype == tf.resource
        and any(placeholder in get_accesses(op)[1] for op in placeholder.consumers())
    }


def find_variable_casts(graph: tf.Graph) -> dict[tf.Operation, tf.Tensor]:
    """The ops that cast a read-only variable to half precision, with its eager handle."""
    written, casts = find_written_handles(graph), {}
    for handle, placeholder in graph.captures:
        if placeholder.dtype != tf.resource or id(handle) in written:
            continue
        pending = [op for op in placeholder.consumers() if op.type == "ReadVariableOp"]
        while pending:
            op = pending.pop()
            if op.type in ("Identity", "ReadVariableOp"):
                pending += op.outputs[0].consumers()
            elif op.type == "Cast" and op.outputs[0].dtype in (tf.float16, tf.bfloat16):
                casts[op] = handle
    return {
        op: handle
        for op, handle in casts.items()
        if op.inputs[0].dtype.is_floating and op.inputs[0].shape.is_fully_defined()
    }


def is_on_one_device(graph: tf.Graph) -> bool:
    """Whether all variables of a function are on one device, as XLA requires."""
    return len({handle.device for handle, _ in graph.captures if handle.dtype == tf.resource}) <= 1


def is_mean_over(tensor: tf.Tensor, sources: Iterable[Any]) -> bool:
    """Whether the last thing done to `tensor` is to divide by a count taken from `sources`."""
    op = tensor.op
    while op.type in ("Cast", "Identity", "Reshape"):
        op = op.inputs[0].op
    if op.type in ("RealDiv", "DivNoNan"):
        return depends_on(op.inputs[1], sources)
    return op.type == "Mean" and not op.inputs[0].shape.is_fully_defined()
