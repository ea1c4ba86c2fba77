"""The policy for CPUs. docs/speed.md has the measurement behind each optimization."""

import contextlib
import os
from typing import Any

import tensorflow as tf

from tfga.compat.devices import Communication
from tfga.compat.graph_properties import GraphProperties
from tfga.devices.cpu import index_checks, malloc
from tfga.devices.cpu.in_place_adam import InPlaceAdam
from tfga.devices.cpu.memory import HostMemory
from tfga.devices.cpu.rewrites.dispatch import find_replacement, find_replacement_without_xla
from tfga.devices.policy import InPlaceUpdate

# About what compiling takes. A model with more weights than this counts as large.
LARGE_MODEL_BYTES = 256 << 20
# A lane has buffers of its own, and moves every weight through its core's cache.
_MAX_LANE_BYTES, _CACHE_BYTES = 64 << 20, 4 << 20
# A position costs in proportion to the weights. A micro-batch costs the dispatch of its ops, which
# is constant, and a few passes over the weights, which set the minimum.
_MIN_PADDED_POSITIONS, _MAX_PADDED_POSITIONS, _DISPATCH_COST_BYTES = 64, 256, 256 << 20


def _get_core_count() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return count or 1


class CpuPolicy:
    xla_lengths_per_doubling = 4
    max_prefetch_bytes: int | None = None
    message_bytes = 4 << 20
    defers_matmuls = selects_by_time = allows_host_sync = True
    memory = HostMemory()

    def select_communication(self, requested: Communication) -> Communication:
        return Communication.RING

    def release_transfer_memory(self, buffer_bytes: int) -> None:
        """Each of gRPC's threads would keep the most that it has held."""
        if buffer_bytes > LARGE_MODEL_BYTES:
            malloc.release_free_pages()

    def retain_freed_memory(self, weight_bytes: int) -> contextlib.AbstractContextManager[None]:
        is_large = weight_bytes > LARGE_MODEL_BYTES
        return contextlib.nullcontext() if is_large else malloc.retain_free_pages()

    def get_max_padded_positions(self, weight_bytes: int) -> int | None:
        positions = _DISPATCH_COST_BYTES // max(1, weight_bytes)
        return min(max(positions, _MIN_PADDED_POSITIONS), _MAX_PADDED_POSITIONS)

    def caches_casts(self, byte_count: int) -> bool:
        return False

    def uses_tf32(self) -> bool:
        return False

    def allows_xla(self, graph: GraphProperties) -> bool:
        return not graph.has_nested_lookup  # XLA would clamp a wrong index, unnoticed.

    def avoids_xla(
        self, graph: GraphProperties, buffer_bytes: int, is_padded: bool, is_memory_short: bool
    ) -> bool:
        # A random graph is not timed, and these may be slower under XLA: depthwise ones 4 times.
        is_large_cnn = graph.has_convolution and buffer_bytes > _MAX_LANE_BYTES
        may_be_slower = graph.is_random and (
            graph.has_special_convolution or is_large_cnn or is_padded
        )
        # How much host memory compiling takes shows only once it has.
        return may_be_slower or is_memory_short or buffer_bytes > 2 * LARGE_MODEL_BYTES

    def allows_xla_loop(self, graph: GraphProperties) -> bool:
        return not graph.has_convolution  # Inside a loop it takes a slow path.

    def get_max_lane_count(self, buffer_bytes: int, local_replica_count: int) -> int:
        """Two cores are faster on half a micro-batch each than together on small ops."""
        has_spare_core = _get_core_count() >= 2 * local_replica_count
        return 2 if has_spare_core and buffer_bytes <= _MAX_LANE_BYTES else 1

    def benefits_from_lanes(self, memory_bound_bytes: int, buffer_bytes: int) -> bool:
        return memory_bound_bytes <= max(_CACHE_BYTES, buffer_bytes // 2)

    def collect_index_checks(self) -> dict[str, tf.Tensor]:
        return index_checks.collect_index_checks()

    def rewrite_op(self, op: tf.Operation, parallel_count: int) -> tf.Tensor | None:
        return find_replacement(op, _get_core_count() // parallel_count)

    def rewrite_op_without_xla(self, op: tf.Operation) -> Any:
        return find_replacement_without_xla(op)

    def get_in_place_update(self, largest_bytes: int, dense_bytes: int) -> InPlaceUpdate | None:
        """Used where compiling would take more memory than the largest buffer's temporary does."""
        return InPlaceAdam() if largest_bytes <= LARGE_MODEL_BYTES < dense_bytes else None

    def assign(self, variable: tf.Variable, value: tf.Tensor) -> None:
        """Keeps its address. Moving every variable would leave holes in oneDNN's memory pool."""
        variable.assign(value, read_value=False)  # This frees its memory, which the copy takes.
        variable.assign(tf.raw_ops.DeepCopy(x=value), read_value=False)
