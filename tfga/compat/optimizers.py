"""Stepping any Keras optimizer on one replica, with no reduction of its own."""

import contextlib
import numbers
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfga.compat.coordination import skip_initial_broadcast
from tfga.compat.keras2 import keras_adapter
from tfga.compat.object_graph import map_variables
from tfga.compat.patching import patch_method
from tfga.compat.private_api import get_private_attribute
from tfga.compat.variables import Variable, get_replica_component, unwrap_variable

Optimizer = Any
BuildScope = Callable[[Optimizer, Sequence[Variable]], contextlib.AbstractContextManager[None]]

# Not an attribute, which Keras would copy and pickle with the optimizer.
_build_scopes: weakref.WeakKeyDictionary[Optimizer, BuildScope] = weakref.WeakKeyDictionary()


def scales_loss(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, keras.mixed_precision.LossScaleOptimizer)


def add_loss_scaling(optimizer: Optimizer) -> Optimizer:
    if scales_loss(optimizer) or getattr(optimizer, "loss_scale_factor", None):
        return optimizer
    return keras.mixed_precision.LossScaleOptimizer(optimizer)


def unwrap_loss_scaling(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside a `LossScaleOptimizer`, or `optimizer` itself."""
    return optimizer.inner_optimizer if scales_loss(optimizer) else optimizer


def clips_by_norm(optimizer: Optimizer) -> bool:
    inner = unwrap_loss_scaling(optimizer)
    return any(getattr(inner, name, None) for name in ("clipnorm", "global_clipnorm"))


def get_loss_scale(optimizer: Optimizer) -> tf.Tensor | None:
    """What the optimizer will divide gradients by, if anything."""
    if not scales_loss(optimizer) and not getattr(optimizer, "loss_scale_factor", None):
        return None
    return keras_adapter.scale_loss(optimizer, tf.ones(()))


def build_optimizer(optimizer: Optimizer, variables: Sequence[Variable]) -> None:
    """Creates the optimizer's state, unless it exists."""
    with tf.init_scope(), contextlib.ExitStack() as stack:
        if (scope := get_build_scope(optimizer)) and not unwrap_loss_scaling(optimizer).built:
            stack.enter_context(scope(optimizer, variables))
        if is_built_in(optimizer):  # Its state starts from constants.
            stack.enter_context(skip_initial_broadcast(tf.distribute.get_strategy()))
        keras_adapter.build_optimizer(optimizer, variables)


def set_build_scope(optimizer: Optimizer, scope: BuildScope) -> None:
    """Has `build_optimizer` create its state inside `scope(optimizer, variables)`."""
    _build_scopes[unwrap_loss_scaling(optimizer)] = scope


def get_build_scope(optimizer: Optimizer) -> BuildScope | None:
    return _build_scopes.get(unwrap_loss_scaling(optimizer))


def get_inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """`optimizer`, and every optimizer that it wraps."""
    wrapped = [vars(optimizer).get(name) for name in ("inner_optimizer", "_optimizer")]
    wrapped += vars(optimizer).get("_inner_optimizers", [])
    return [
        optimizer,
        *(part for inner in wrapped if inner for part in get_inner_optimizers(inner)),
    ]


def is_built_in(optimizer: Optimizer) -> bool:
    return all(
        type(part).__module__.startswith("keras.") for part in get_inner_optimizers(optimizer)
    )


def get_built_variables(optimizer: Optimizer) -> list[Variable]:
    """The variables that the optimizer has state for, if it records them."""
    return list(getattr(unwrap_loss_scaling(optimizer), "_trainable_variables", ()))


def get_learning_rate_variable(optimizer: Optimizer) -> Variable | None:
    """None for a schedule."""
    rate = vars(optimizer).get("_learning_rate")
    return rate if isinstance(rate, tf.Variable) or keras_adapter.is_variable(rate) else None


def get_learning_rate_variables(optimizer: Optimizer) -> list[Variable | None]:
    """The optimizer's own rate, then those of any that it wraps."""
    parts = get_inner_optimizers(unwrap_loss_scaling(optimizer))
    return [get_learning_rate_variable(part) for part in parts]


def _is_multi_optimizer(optimizer: Optimizer) -> bool:
    return hasattr(unwrap_loss_scaling(optimizer), "optimizers")


def get_learning_rate(optimizer: Optimizer) -> tf.Tensor | None:
    """The rate of the next step, or None for an optimizer with several."""
    if _is_multi_optimizer(optimizer):
        return None
    rate = keras_adapter.get_learning_rate(unwrap_loss_scaling(optimizer))
    return None if rate is None or callable(rate) else tf.cast(tf.identity(rate), tf.float32)


def list_state_variables(optimizer: Optimizer) -> list[Variable]:
    """Every variable of a built optimizer, in a fixed order."""
    return keras_adapter.list_optimizer_state(optimizer)


def get_settings(optimizer: Optimizer) -> tuple[Any, ...]:
    """Changes whenever an attribute that a trace would take as a constant is assigned."""
    values = [
        value
        for part in get_inner_optimizers(optimizer)
        for name, value in vars(part).items()
        if not name.startswith(("_self_", "apply"))  # TensorFlow's tracking, and tfga's patches.
    ]
    schedule_class = keras.optimizers.schedules.LearningRateSchedule
    schedules = [value for value in values if isinstance(value, schedule_class)]
    values += [value for schedule in schedules for value in vars(schedule).values()]
    return tuple(value if isinstance(value, numbers.Real | str) else id(value) for value in values)


def create_replica_view(
    optimizer: Optimizer, variables: Sequence[Variable], replica: int
) -> tuple[Optimizer, list[Variable]]:
    """Single-device copies of a distributed optimizer and its variables, sharing their storage.

    A view neither reduces nor calls `merge_call`, so its step fits in `tf.cond` and under XLA.
    Call this, and use the view, under no strategy.
    """
    optimizer_view, variable_views = map_variables(
        [optimizer, list(variables)],
        lambda variable: get_replica_component(variable, replica),
        keras_adapter.is_seed_generator,
    )
    return optimizer_view, variable_views


def apply_gradients(
    optimizer: Optimizer, gradients: Sequence[Any], variables: Sequence[Variable]
) -> None:
    """Unscales, clips, decays and steps the variables whose gradient is not None."""
    pairs = [pair for pair in zip(gradients, variables, strict=True) if pair[0] is not None]
    if _is_multi_optimizer(optimizer):  # It needs every variable that it was built for.
        by_variable = {id(variable): gradient for gradient, variable in pairs}
        pairs = [(by_variable.get(id(v)), v) for v in get_built_variables(optimizer)]
    if not pairs:
        raise ValueError("No gradients provided for any variable.")
    keras_adapter.apply_gradients(optimizer, pairs)


def assign_averages(optimizer: Optimizer, variables: Sequence[Variable]) -> None:
    """Overwrites the variables with their moving averages, if the optimizer keeps any."""
    keras_adapter.assign_averages(unwrap_loss_scaling(optimizer), variables)


def get_adam_slots(optimizer: Optimizer, variable: Variable) -> tuple[tf.Variable, tf.Variable]:
    """The first and the second moment of `variable`."""
    index = get_private_attribute(optimizer, "_get_variable_index")(variable)
    momentums = get_private_attribute(optimizer, "_momentums")
    velocities = get_private_attribute(optimizer, "_velocities")
    return unwrap_variable(momentums[index]), unwrap_variable(velocities[index])


def skip_reduction(optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
    """Even on one replica, Keras's all-reduce would need all the gradients at once."""
    return patch_method(optimizer, "_all_reduce_sum_gradients", lambda _, pairs: pairs)
