"""Saving and restoring a partial window, on any number of replicas."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfga.accumulation.buffer_keys import parse_stored_name
from tfga.accumulation.buffers import AccumulationBuffers
from tfga.accumulation.numerics import widen_bfloat16
from tfga.compat.coordination import get_worker_index
from tfga.compat.tracking import CheckpointNode
from tfga.compat.variables import get_components, run_outside_graph_and_strategy

# Stored names. `tf.train.Checkpoint` has `window/calls` and `window/sums/BUFFER`.
CHECKPOINT_ROOT = "window"
_MICRO_BATCH_COUNT = "calls"
_BUFFERS = "sums"


def export_buffers(buffers: AccumulationBuffers) -> Iterator[tuple[str, np.ndarray]]:
    """The sums over all replicas, one at a time. All workers must join each collective."""
    yield _MICRO_BATCH_COUNT, buffers.get_micro_batch_count().numpy()
    for key in buffers.list_keys():
        total = buffers.variables[key]
        if buffers.strategy.num_replicas_in_sync > 1:
            with buffers.strategy.scope():
                total = total.read_value()
        yield key.stored_name, widen_bfloat16(total).numpy()


def restore_buffers(buffers: AccumulationBuffers, arrays: Mapping[str, Any]) -> None:
    """Restores what `export_buffers` gave, if anything. The chief's first replica gets it all."""
    buffers.reset()
    for name in arrays if _MICRO_BATCH_COUNT in arrays else ():
        value = tf.convert_to_tensor(np.asarray(arrays[name]))
        if name == _MICRO_BATCH_COUNT:
            for component in get_components(buffers.micro_batch_count):
                component.assign(value)
            continue
        component = buffers.get_or_create(parse_stored_name(name), value.shape, value.dtype)
        if get_worker_index(buffers.strategy) == 0:
            buffers.policy.assign(component, tf.cast(value, component.dtype))


def create_checkpoint_node(buffers: AccumulationBuffers) -> CheckpointNode:
    """The buffers as `tf.train.Checkpoint` stores them. A restore replaces all of them."""

    def create_buffer(name: str, shape: tf.TensorShape, dtype: tf.DType) -> tf.Variable:
        key = parse_stored_name(name)
        buffers.get_or_create(key, shape, dtype)
        return buffers.variables[key]

    def clear_before_restore(name: str) -> None:
        if name == _MICRO_BATCH_COUNT:  # Every checkpoint has it, but not every buffer.
            run_outside_graph_and_strategy(buffers.reset)

    node = CheckpointNode(
        lambda: {key.stored_name: variable for key, variable in buffers.variables.items()},
        create_variable=create_buffer,
    )
    return CheckpointNode(
        lambda: {_MICRO_BATCH_COUNT: buffers.micro_batch_count, _BUFFERS: node},
        on_restore=clear_before_restore,
    )
