"""Dividing an optimizer's state among the replicas, by whole variables.

Whole variables suit every optimizer, including those that take a norm or a factorization of one.
"""

import collections
import contextlib
import functools
import heapq
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from tfga.compat import optimizer_shards, optimizers
from tfga.compat.coordination import get_worker_index
from tfga.compat.keras2 import keras_adapter
from tfga.compat.optimizers import Optimizer
from tfga.compat.sharded_variable import ShardedVariable, replace_value
from tfga.compat.variables import (
    Variable,
    get_byte_count,
    get_variable_name,
    get_variable_strategy,
    run_outside_graph_and_strategy,
    unwrap_variable,
)
from tfga.distribute.ring import WorkerBroadcast
from tfga.errors import InputError


def assign_owners(variables: Sequence[Variable], replica_count: int) -> Callable[[Variable], int]:
    """Returns the lookup of the replica that steps a variable. They are assigned largest first."""
    loads, owners = [(0, replica) for replica in range(replica_count)], {}
    for variable in sorted(map(unwrap_variable, variables), key=get_byte_count, reverse=True):
        load, owners[id(variable)] = loads[0]
        heapq.heapreplace(loads, (load + get_byte_count(variable), owners[id(variable)]))
    return lambda variable: owners[id(unwrap_variable(variable))]


def shard_optimizer(optimizer: Optimizer, strategy: tf.distribute.Strategy) -> None:
    """Shards the state that it has, and any that it creates from now on. It cannot be undone."""
    if strategy.num_replicas_in_sync == 1 or is_sharded_optimizer(optimizer):
        return
    keras_adapter.check_fit_is_supported("shard_optimizer")
    optimizers.set_build_scope(optimizer, functools.partial(_shard_while_building, strategy))
    if optimizer.built:
        shard_remaining_state(strategy, optimizer)


def is_sharded_optimizer(optimizer: Optimizer) -> bool:
    return optimizers.get_build_scope(optimizer) is not None


@contextlib.contextmanager
def _shard_while_building(
    strategy: tf.distribute.Strategy, optimizer: Optimizer, variables: Sequence[Variable]
) -> Iterator[None]:
    """Each slot is freed before the next is created."""
    get_owner = assign_owners(variables, strategy.num_replicas_in_sync)
    known = {id(variable) for variable in variables}

    def shard_slot(slot: Variable, variable: Variable) -> None:
        if id(variable) in known:
            _shard_variable(strategy, slot, get_owner(variable))

    with optimizer_shards.observe_new_slots(shard_slot):
        yield
    shard_remaining_state(strategy, optimizer)


def shard_remaining_state(
    strategy: tf.distribute.Strategy, optimizer: Optimizer
) -> Callable[[Variable], int]:
    """Assigns state without a reference variable, such as Adafactor's factors, to its writer.

    Returns the lookup of each variable's owner.
    """
    variables = optimizers.get_built_variables(optimizer)
    get_owner = assign_owners(variables, strategy.num_replicas_in_sync)
    for average, variable in optimizer_shards.list_averages(optimizer):
        _shard_variable(strategy, average, get_owner(variable))
    shards = collections.defaultdict(list)
    for variable in variables:
        shards[get_owner(variable)].append(variable)
    for owner, shard in shards.items():
        find_state = functools.partial(optimizer_shards.find_written_state, optimizer, shard)
        for state in run_outside_graph_and_strategy(find_state):
            _shard_variable(strategy, state, owner)
    return get_owner


def _shard_variable(strategy: tf.distribute.Strategy, state: Variable, owner: int) -> None:
    value = unwrap_variable(state)
    if isinstance(value, ShardedVariable):
        if value.owner != owner:
            raise_shared_state_error(state)
        return
    worker, local_index = divmod(owner, len(strategy.extended.worker_devices))
    if get_variable_strategy(state) is not strategy:
        return  # The update rejects it.
    local_owner = local_index if worker == get_worker_index(strategy) else None
    broadcast_value = WorkerBroadcast(strategy, value.shape, value.dtype)
    with tf.init_scope():
        replace_value(
            state, lambda value: ShardedVariable(value, owner, local_owner, broadcast_value)
        )


def raise_shared_state_error(state: Variable) -> None:
    raise InputError(
        f"The optimizer uses {get_variable_name(state)} in the steps of several variables, or "
        "outside `update_step`, so its state cannot be sharded. Set shard_optimizer=False."
    )
