"""The `tf.Variable`s behind Keras's and tf.distribute's wrappers."""

import concurrent.futures
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python.distribute import distribute_utils
from tensorflow.python.distribute import values as distributed_values

from tfga.compat.keras2 import keras_adapter
from tfga.compat.private_api import get_private_attribute
from tfga.compat.sharded_variable import ShardedVariable

T = TypeVar("T")
Variable = Any  # A `keras.Variable` or a `tf.Variable`, distributed or not.


def unwrap_variable(variable: Variable) -> tf.Variable:
    return variable.value if keras_adapter.is_variable(variable) else variable


def get_components(variable: Variable) -> tuple[tf.Variable, ...]:
    """One `tf.Variable` per replica of this process."""
    variable = unwrap_variable(variable)
    if isinstance(variable, tf.distribute.DistributedValues | ShardedVariable):
        return tuple(get_private_attribute(variable, "values"))
    return (variable,)


def is_sharded_variable(variable: Variable) -> bool:
    return isinstance(unwrap_variable(variable), ShardedVariable)


def list_stored_components(variable: Variable) -> list[tf.Variable]:
    """Those that hold its value: of a sharded variable, one or none."""
    if not is_sharded_variable(variable):
        return list(get_components(variable))
    stored = unwrap_variable(variable).stored
    return [] if stored is None else [stored]


def get_replica_component(variable: Variable, replica: int | None = None) -> tf.Variable:
    """The component of `replica`, by default of the calling one."""
    components = get_components(variable)
    if len(components) == 1:
        return components[0]
    return components[get_replica_index() if replica is None else replica]


def get_distributed_variable(component: tf.Variable) -> tf.Variable:
    """The distributed variable that `component` belongs to, or itself."""
    return get_private_attribute(distribute_utils, "value_container")(component)


def list_captured_components(function: Any) -> list[tf.Variable]:
    """The components that a concrete function uses, in the order of their first use.

    The order of `function.variables` differs between processes, so workers would not agree on it.
    """
    components = {
        id(c.handle): c for variable in function.variables for c in get_components(variable)
    }
    handles = (id(handle) for handle, _ in function.graph.captures)
    return [components[handle] for handle in handles if handle in components]


def is_sync_on_read(variable: Variable) -> bool:
    """Whether reading it is a collective op."""
    return unwrap_variable(variable).synchronization == tf.VariableSynchronization.ON_READ


def is_summed_on_read(variable: Variable) -> bool:
    """Whether its value is the sum of its components, as for a Keras metric."""
    is_sum = unwrap_variable(variable).aggregation == tf.VariableAggregation.SUM
    return is_sum and is_sync_on_read(variable)


def get_variable_name(variable: Variable) -> str:
    return getattr(variable, "path", variable.name)


def get_byte_count(value: tf.Variable | tf.Tensor) -> int:
    return (value.shape.num_elements() or 0) * value.dtype.size


def get_device(variable: Variable) -> str:
    """The device of its first component."""
    return get_components(variable)[0].device


def get_variable_strategy(variable: Variable) -> tf.distribute.Strategy | None:
    return getattr(unwrap_variable(variable), "distribute_strategy", None)


def get_replica_index() -> int:
    """The index of the calling replica among those of this process."""
    context = tf.distribute.get_replica_context()
    if context and tf.distribute.has_strategy():
        return get_private_attribute(context, "_replica_id")
    return 0


def run_outside_graph_and_strategy(function: Callable[[], T]) -> T:
    """Calls `function` eagerly and under no strategy, which is how a new thread starts."""
    if tf.executing_eagerly() and not tf.distribute.has_strategy() and not tf.inside_function():
        return function()
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


def clone_variable(component: tf.Variable) -> tf.Variable:
    """A new variable like `component`, from any context."""

    def create_variable() -> tf.Variable:
        with tf.device(component.device):
            return tf.Variable(component.read_value(), shape=component.shape, trainable=False)

    return run_outside_graph_and_strategy(create_variable)


def create_replica_local_zeros(
    strategy: tf.distribute.Strategy,
    shape: Any,
    dtype: tf.DType,
    device: str | None = None,
    aggregation: tf.VariableAggregation = tf.VariableAggregation.SUM,
) -> tf.Variable:
    """An ON_READ variable, from any context. Axes of unknown length start empty.

    `strategy.scope()` would broadcast the zeros, so that all workers had to create it together.
    `device` applies only under the default strategy.
    """
    shape = tf.TensorShape(shape)

    def create_component(device: str | None) -> tf.Variable:
        with tf.device(device):
            value = tf.zeros([size or 0 for size in shape], dtype)
            return tf.Variable(value, shape=shape, trainable=False, name="accumulated")

    def create_variable() -> tf.Variable:
        if strategy is tf.distribute.get_strategy():
            return create_component(device)
        components = list(map(create_component, strategy.extended.worker_devices))
        if strategy.num_replicas_in_sync == 1:
            return components[0]
        cls = get_private_attribute(distributed_values, "SyncOnReadVariable")
        return cls(strategy, components, aggregation)

    return run_outside_graph_and_strategy(create_variable)
