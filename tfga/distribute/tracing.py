"""Tracing a function for each replica, and control flow that has only side effects."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfga.compat import graphs
from tfga.compat.variables import get_replica_index, run_outside_graph_and_strategy
from tfga.distribute.cluster import Cluster


def trace_per_replica(
    cluster: Cluster, function: Callable[..., Any], *specs: Any, jit_compile: bool | None = None
) -> list[Any]:
    """A concrete function for each local replica, bound to its components of the variables."""
    traced = {}

    def trace_replica() -> None:
        compiled = tf.function(function, autograph=False, jit_compile=jit_compile)
        traced[get_replica_index()] = compiled.get_concrete_function(*specs)

    outer = tf.function(lambda: cluster.run_on_replicas(trace_replica), autograph=False)
    outer.get_concrete_function()
    return [traced[replica] for replica in sorted(traced)]


def is_merge_call_error(error: RuntimeError) -> bool:
    """Whether replicas tried to communicate inside a nested graph. It has no class of its own."""
    return "merge_call" in str(error)


def run_if(
    condition: tf.Tensor, true_fn: Callable[[], Any], false_fn: Callable[[], Any] = lambda: None
) -> None:
    def discard_result(branch: Callable[[], Any]) -> None:
        branch()

    tf.cond(condition, lambda: discard_result(true_fn), lambda: discard_result(false_fn))


def run_range_loop(start: Any, end: Any, body: Callable[[tf.Tensor], Any]) -> None:
    def run_iteration(index: tf.Tensor) -> list[tf.Tensor]:
        body(index)
        return [index + 1]

    # One iteration at a time, or several micro-batches would be in memory at once.
    tf.while_loop(lambda index: index < end, run_iteration, [start], parallel_iterations=1)


def trace_on_device(function: Callable[[], Any], device: str, is_sequential: bool) -> Any:
    """A concrete function of one replica's variables, traced under no strategy.

    It runs under XLA where XLA can compile it or, with `is_sequential`, one op at a time.
    """

    def trace_function() -> Any:
        with tf.device(device):
            if is_sequential:
                return graphs.trace_sequentially(function)
            compiled = tf.function(function, jit_compile=True, autograph=False)
            if not graphs.can_compile_with_xla(compiled, device):
                compiled = tf.function(function, autograph=False)
            return compiled.get_concrete_function()

    return run_outside_graph_and_strategy(trace_function)
