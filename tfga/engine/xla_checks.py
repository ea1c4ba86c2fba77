"""Run-time checks under XLA, which drops assertions. They are returned as flags instead."""

import tensorflow as tf

from tfga.compat import graphs
from tfga.compat.graph_properties import is_assertion_guard
from tfga.devices.policy import DevicePolicy


def collect_checks(policy: DevicePolicy) -> tuple[list[str], tf.Tensor]:
    """The error messages of the graph being traced, and a vector of whether each applies.

    The vector has a last entry of False, so that it is never empty.
    """
    failures = {}
    for op in tf.compat.v1.get_default_graph().get_operations():
        if op.type == "Assert" or is_assertion_guard(op):
            message = " ".join(graphs.list_string_constants(op))
            failures[f"Assertion failed in op `{op.name}`: {message}"] = ~op.inputs[0]
    failures |= policy.collect_index_checks()
    return list(failures), tf.stack([*failures.values(), False])


def forbid_constant_inputs(leaves: list[tf.Tensor]) -> list[tf.Tensor]:
    """Makes a shape that depends on their values fail to compile.

    XLA would otherwise take the leaf as a constant, and compile again for every micro-batch.
    """
    return list(map(graphs.add_barrier, leaves))


def raise_on_failure(messages: list[str], has_failed: tf.Tensor) -> None:
    """Takes the results of `collect_checks`."""
    if messages:
        message = tf.gather(messages, tf.argmax(tf.cast(has_failed, tf.int32)))
        tf.raw_ops.Assert(condition=~tf.reduce_any(has_failed), data=[message])
