"""The policy for GPUs: keep the device's queue full, and compile."""

import contextlib

import tensorflow as tf

from tfga.compat.devices import Communication
from tfga.compat.graph_properties import GraphProperties
from tfga.devices.gpu.memory import GpuMemory
from tfga.devices.policy import InPlaceUpdate

_MAX_CAST_FRACTION = 0.1  # Of the free memory, within what the budget for micro-batches leaves.


class GpuPolicy:
    xla_lengths_per_doubling = 2  # Compiling a length costs as much as thousands of micro-batches.
    max_prefetch_bytes: int | None = 128 << 20
    message_bytes = 32 << 20
    defers_matmuls = selects_by_time = allows_host_sync = False

    def __init__(self, device: str) -> None:
        self.memory = GpuMemory(device)

    def select_communication(self, requested: Communication) -> Communication:
        """TensorFlow's own default between workers is a ring over gRPC."""
        if requested is not Communication.AUTO:
            return requested
        # NCCL needs a physical GPU for each replica.
        physical, logical = tf.config.get_visible_devices, tf.config.list_logical_devices
        is_shared = len(logical("GPU")) > len(physical("GPU"))
        return Communication.RING if is_shared else Communication.NCCL

    def release_transfer_memory(self, buffer_bytes: int) -> None:
        pass

    def retain_freed_memory(self, weight_bytes: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # TensorFlow's allocator is a pool.

    def get_max_padded_positions(self, weight_bytes: int) -> int | None:
        return None

    def caches_casts(self, byte_count: int) -> bool:
        return byte_count <= _MAX_CAST_FRACTION * self.memory.get_free_bytes()

    def uses_tf32(self) -> bool:
        return tf.config.experimental.tensor_float_32_execution_enabled()

    def allows_xla(self, graph: GraphProperties) -> bool:
        return True

    def avoids_xla(
        self, graph: GraphProperties, buffer_bytes: int, is_padded: bool, is_memory_short: bool
    ) -> bool:
        return False

    def allows_xla_loop(self, graph: GraphProperties) -> bool:
        return False  # The host would read the loop's condition after each micro-batch.

    def get_max_lane_count(self, buffer_bytes: int, local_replica_count: int) -> int:
        return 1

    def benefits_from_lanes(self, memory_bound_bytes: int, buffer_bytes: int) -> bool:
        return False

    def collect_index_checks(self) -> dict[str, tf.Tensor]:
        """TensorFlow's GPU kernels do not check indices either."""
        return {}

    def rewrite_op(self, op: tf.Operation, parallel_count: int) -> tf.Tensor | None:
        return None

    def rewrite_op_without_xla(self, op: tf.Operation) -> None:
        return None

    def get_in_place_update(self, largest_bytes: int, dense_bytes: int) -> InPlaceUpdate | None:
        return None

    def assign(self, variable: tf.Variable, value: tf.Tensor) -> None:
        variable.assign(value, read_value=False)
