"""The update with sharded state: each replica steps its own variables, and shares the results."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfga.accumulation.buffer_keys import GradientKey
from tfga.accumulation.buffers import AccumulationBuffers
from tfga.accumulation.numerics import widen_dtype
from tfga.accumulation.sharded_state import (
    is_sharded_optimizer,
    raise_shared_state_error,
    shard_remaining_state,
)
from tfga.accumulation.update import OptimizerUpdater
from tfga.compat import graphs, optimizer_shards, optimizers
from tfga.compat.coordination import get_replica_id
from tfga.compat.devices import Communication
from tfga.compat.optimizers import Optimizer
from tfga.compat.sharded_variable import ShardedVariable
from tfga.compat.variables import (
    create_replica_local_zeros,
    get_replica_component,
    unwrap_variable,
)
from tfga.distribute import collectives
from tfga.distribute.collectives import Transfer


def create_updater(
    buffers: AccumulationBuffers, optimizer: Optimizer, *args: Any, **kwargs: Any
) -> OptimizerUpdater:
    """Takes the arguments of `OptimizerUpdater`."""
    cls = ShardedUpdater if is_sharded_optimizer(optimizer) else OptimizerUpdater
    return cls(buffers, optimizer, *args, **kwargs)


class ShardedUpdater(OptimizerUpdater):
    """Where it can, it reduces each gradient only to its owner.

    The other replicas then give the optimizer that gradient's norm in its place. That is all that
    Keras's global clipping and loss scaling take from it, so they run unchanged.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        strategy = self._buffers.strategy
        self._built_variables = optimizers.get_built_variables(self._optimizer)
        # The user may have built the optimizer since it was marked as sharded.
        self._get_owner = shard_remaining_state(strategy, self._optimizer)
        self._owners = list(map(self._get_owner, self._variables))
        self._norms = create_replica_local_zeros(strategy, [len(self._owners)], tf.float64)

    def _select_owned(self, replica: int, indices: Collection[int]) -> list[int]:
        replica_id = get_replica_id(self._buffers.strategy, replica)
        return [index for index in sorted(indices) if self._owners[index] == replica_id]

    @property
    def _needs_whole_gradients(self) -> bool:
        """The user's code may combine them in any way."""
        return not optimizers.is_built_in(self._optimizer) or self._get_transform() is not None

    def _can_use_ring(self) -> bool:
        """Eager replicas run in turn, and NCCL's all-reduce is faster than a ring over gRPC."""
        is_nccl = self._buffers.get_channel().communication is Communication.NCCL
        return not (is_nccl or tf.executing_eagerly() or graphs.is_inside_xla())

    def _require_ops(self, ops: Sequence[tf.Operation], replica: int) -> None:
        """A send has no effect on its own replica, so the graph would drop it."""
        with tf.control_dependencies(ops):
            count = get_replica_component(self._buffers.micro_batch_count, replica)
            count.assign_add(0, read_value=False)

    def _reduce_buffers(self, replica: int) -> None:
        buffers, channel = self._buffers, self._buffers.get_channel()
        if self._needs_whole_gradients:
            return super()._reduce_buffers(replica)
        transfers = buffers.create_transfers(self._sends_bfloat16)
        if self._can_use_ring():
            gradients = [
                transfers.pop(key)._replace(owner=self._owners[key.index])
                for key in list(transfers)
                if isinstance(key, GradientKey)
            ]
            self._require_ops(collectives.reduce_to_owners(gradients, channel), replica)
        collectives.all_reduce_in_place(list(transfers.values()), channel)
        self._get_function(self._store_owned_norms, replica)()
        norms = get_replica_component(self._norms, replica)
        return collectives.all_reduce_in_place([Transfer(norms, norms.dtype)], channel)

    def _store_owned_norms(self, replica: int) -> None:
        indices = {key.index for key in self._buffers.variables if isinstance(key, GradientKey)}
        owned = self._select_owned(replica, indices)
        rows = tf.constant(owned, tf.int64)[:, None]
        norms = tf.scatter_nd(rows, self._compute_norms(replica, owned), [len(self._owners)])
        get_replica_component(self._norms, replica).assign(norms, read_value=False)

    def _compute_global_norm(self, replica: int) -> tf.Tensor:
        if self._needs_whole_gradients:
            return super()._compute_global_norm(replica)
        return tf.cast(tf.norm(get_replica_component(self._norms, replica)), tf.float32)

    def _select_reduced(self, replica: int, indices: Collection[int]) -> list[int]:
        if self._needs_whole_gradients:
            return super()._select_reduced(replica, indices)
        return self._select_owned(replica, indices)

    def _get_gradient_norms(self, replica: int) -> Sequence[tf.Tensor]:
        return tf.unstack(get_replica_component(self._norms, replica))

    @contextlib.contextmanager
    def _restrict_step(self, replica: int, view: Optimizer) -> Iterator[None]:
        """Variables that were frozen after the build still have their averages advanced."""
        replica_id = get_replica_id(self._buffers.strategy, replica)
        pairs = zip(optimizers.get_built_variables(view), self._built_variables, strict=True)
        owned = [local for local, variable in pairs if self._get_owner(variable) == replica_id]
        with contextlib.ExitStack() as stack:
            stack.enter_context(optimizer_shards.restrict_step(view, owned))
            if not self._needs_whole_gradients:  # A norm can overflow where no entry does.
                norms = get_replica_component(self._norms, replica).value()
                stack.enter_context(optimizer_shards.check_overflow_in(view, norms))
            yield

    def _broadcast_weights(self, replica: int) -> None:
        channel, transfers = self._buffers.get_channel(), []
        for variable in self._built_variables:
            component = get_replica_component(variable, replica)
            transfers.append(Transfer(component, component.dtype, self._get_owner(variable)))
        if self._can_use_ring():
            return self._require_ops(collectives.broadcast_from_owners(transfers, channel), replica)
        for component, _, owner in transfers:
            if owner != get_replica_id(self._buffers.strategy, replica):
                component.assign(tf.zeros_like(component), read_value=False)
        # The sum is now the owner's value.
        widened = [x._replace(dtype=widen_dtype(x.dtype)) for x in transfers]
        return collectives.all_reduce_in_place(widened, channel)

    def _check_variables_are_local(self, graph: tf.Graph) -> None:
        super()._check_variables_are_local(graph)
        captured = {id(handle) for handle, _ in graph.captures}
        for state in optimizers.list_state_variables(self._optimizer):
            if isinstance(value := unwrap_variable(state), ShardedVariable):
                freed = [x for x in value.values if x is not value.stored]
                if any(id(component.handle) in captured for component in freed):
                    raise_shared_state_error(state)
