"""Where a traced graph's ops would run on a GPU, from TensorFlow's kernel registry."""

import functools

import tensorflow as tf
from tensorflow.python.framework import kernels, op_def_registry

CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
LOOPS = {"While", "StatelessWhile"}
CONTROL_FLOW = {*CALLS, *LOOPS, "If", "StatelessIf"}


@functools.cache
def list_kernels(op_type):
    return kernels.get_registered_kernels_for_op(op_type).kernel


def find_kernel(op, device_types=("GPU", "DEFAULT")):
    """The kernel for the op's dtypes, or None."""

    def matches_constraint(constraint):
        attr = op.node_def.attr[constraint.name]
        dtypes = attr.list.type if attr.HasField("list") else [attr.type]
        return set(dtypes) <= set(constraint.allowed_values.list.type)

    candidates = (
        k for name in device_types for k in list_kernels(op.type) if k.device_type == name
    )
    return next(
        (kernel for kernel in candidates if all(map(matches_constraint, kernel.constraint))), None
    )


def get_called_graphs(op):
    names = [attr.func.name for attr in op.node_def.attr.values() if attr.func.name]
    graphs, graph = [], op.graph
    while graph.building_function:  # A function may be registered in any enclosing graph.
        graphs.append(graph)
        graph = graph.outer_graph
    functions = [next(filter(None, (g._get_function(name) for g in graphs))) for name in names]
    return [function.graph for function in functions]


def is_xla_call(op):
    return op.type in CALLS and op.node_def.attr["_XlaMustCompile"].b


def walk_ops(graph, is_compiled=False):
    """Yields each op at any depth, and whether XLA compiles it."""
    for op in graph.get_operations():
        yield op, is_compiled
        for called in get_called_graphs(op):
            yield from walk_ops(called, is_compiled or is_xla_call(op))


def list_loops(graph):
    """The loops that TensorFlow runs, outermost first."""
    return [op for op, is_compiled in walk_ops(graph) if op.type in LOOPS and not is_compiled]


def list_ops_without_kernel(loop):
    return {
        (op.type, *(tensor.dtype.name for tensor in op.outputs))
        for graph in get_called_graphs(loop)
        for op, is_compiled in walk_ops(graph)
        if op.type not in {"Placeholder", *CONTROL_FLOW}
        if not (find_kernel(op, ["XLA_GPU_JIT"]) if is_compiled else find_kernel(op))
    }


def is_in_host_memory(op, arguments, index, dtype):
    """For input or output `index`, where `arguments` is "input_arg" or "output_arg"."""
    if is_xla_call(op):
        return False
    if op.type == "Placeholder":
        return dtype == tf.int32
    names = []
    for argument in getattr(op_def_registry.get(op.type), arguments):
        count = op.get_attr(argument.number_attr) if argument.number_attr else 1
        names += [argument.name] * count
    return names[index] in find_kernel(op).host_memory_arg


def list_transfers(loop):
    """The tensors that each iteration copies between the host and the device, and so waits for."""
    transfers = []
    for graph in get_called_graphs(loop):
        is_condition = graph.name == loop.get_attr("cond").name
        for op in graph.get_operations():
            for index, tensor in enumerate(op.inputs):
                if tensor.dtype == tf.resource:
                    continue
                source = is_in_host_memory(
                    tensor.op, "output_arg", tensor.value_index, tensor.dtype
                )
                target = is_in_host_memory(op, "input_arg", index, tensor.dtype)
                if is_condition and op.outputs[0] is graph.outputs[0]:
                    target = True  # The executor reads it.
                if source != target:
                    transfers.append(f"{tensor.name} to {op.name}")
    return transfers
