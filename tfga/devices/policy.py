"""`DevicePolicy`: every decision that depends on the type of the device."""

import contextlib
from collections.abc import Callable
from typing import Any, Protocol

import tensorflow as tf

from tfga.compat.devices import Communication
from tfga.compat.graph_properties import GraphProperties
from tfga.compat.optimizers import Optimizer


class InPlaceUpdate(Protocol):
    """An update without XLA that holds the temporaries of one variable at a time."""

    def supports(self, optimizer: Optimizer) -> bool: ...

    def patch_step(self, optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
        """Makes the optimizer step each variable in place."""

    def multiply(self, buffer: tf.Variable, factor: tf.Tensor, variable: tf.Variable) -> None:
        """Multiplies `variable`'s gradient buffer without allocating. Anything times 0 is 0."""


class DeviceMemory(Protocol):
    """The memory that holds a device's tensors, and whether a process's replicas share it."""

    is_shared: bool

    def get_used_bytes(self) -> int: ...

    def get_budget_bytes(self) -> int:
        """The use that this process can safely grow to."""

    def measure_peak_bytes(self, action: Callable[[], object]) -> int:
        """The highest use while `action` runs, which it may do more than once."""


class DevicePolicy(Protocol):
    """Sizes are in bytes. `buffer_bytes` is the size of one replica's buffers.

    Attributes:
        xla_lengths_per_doubling: how many lengths XLA compiles between two powers of two.
        max_prefetch_bytes: of the examples that a call copies to the device. With None, the device
            reads them where they are.
        message_bytes: the size of one transfer between replicas.
        defers_matmuls: whether low-rank kernel gradients wait to be computed together.
        selects_by_time: whether trials are timed. Otherwise XLA is on, and the largest micro-batch
            that fits is taken.
        allows_host_sync: whether the host can read a micro-batch's result without a stall.
    """

    xla_lengths_per_doubling: int
    max_prefetch_bytes: int | None
    message_bytes: int
    defers_matmuls: bool
    selects_by_time: bool
    allows_host_sync: bool

    @property
    def memory(self) -> DeviceMemory: ...

    def select_communication(self, requested: Communication) -> Communication:
        """The implementation of the all-reduce, given that of the strategy."""

    def release_transfer_memory(self, buffer_bytes: int) -> None:
        """Called on several workers after each call, to return what their transfers have freed."""

    def retain_freed_memory(self, weight_bytes: int) -> contextlib.AbstractContextManager[None]:
        """Surrounds calls into XLA, each of which allocates and frees all its temporaries."""

    def get_max_padded_positions(self, weight_bytes: int) -> int | None:
        """Without XLA, the padding that costs as much as one more micro-batch."""

    def caches_casts(self, byte_count: int) -> bool:
        """Whether half-precision copies of the weights, of this size, last for a window."""

    def uses_tf32(self) -> bool:
        """Whether float32 products are rounded to TensorFloat-32."""

    def allows_xla(self, graph: GraphProperties) -> bool:
        """False if XLA would miss an error that the device's own kernels report."""

    def avoids_xla(
        self, graph: GraphProperties, buffer_bytes: int, is_padded: bool, is_memory_short: bool
    ) -> bool:
        """Whether XLA is off by default, without being timed."""

    def allows_xla_loop(self, graph: GraphProperties) -> bool:
        """Whether several micro-batches may run in one XLA computation."""

    def get_max_lane_count(self, buffer_bytes: int, local_replica_count: int) -> int: ...

    def benefits_from_lanes(self, memory_bound_bytes: int, buffer_bytes: int) -> bool:
        """`memory_bound_bytes` are those of weights that cost more to read than to multiply by."""

    def collect_index_checks(self) -> dict[str, tf.Tensor]:
        """By error message, whether an index in the graph being traced is out of range."""

    def rewrite_op(self, op: tf.Operation, parallel_count: int) -> tf.Tensor | None:
        """A faster form of `op` under XLA, for `parallel_count` lanes and replicas at once."""

    def rewrite_op_without_xla(self, op: tf.Operation) -> Any:
        """A faster form of `op` on TensorFlow's own kernels: a tensor for each output, or None."""

    def get_in_place_update(self, largest_bytes: int, dense_bytes: int) -> InPlaceUpdate | None:
        """The update to use in place of a compiled one, for buffers of these sizes."""

    def assign(self, variable: tf.Variable, value: tf.Tensor) -> None:
        """Assigns a restored value."""
