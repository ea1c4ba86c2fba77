"""Giving a built optimizer state for more variables, which Keras itself cannot."""

import copy
from collections.abc import Sequence
from typing import Any

from tfga.compat.keras2 import keras_adapter
from tfga.compat.optimizers import (
    Optimizer,
    build_optimizer,
    get_built_variables,
    get_inner_optimizers,
    get_learning_rate_variable,
)
from tfga.compat.private_api import get_private_attribute
from tfga.compat.variables import Variable


def extend_optimizer(
    optimizer: Optimizer, variables: Sequence[Variable], order: Sequence[Variable]
) -> None:
    """Creates state for those of `variables` that lack it, as after unfreezing a layer.

    Args:
        order: all variables, in the order that a new optimizer would be built in.
    """
    built = {id(variable): variable for variable in get_built_variables(optimizer)}
    if not built:
        build_optimizer(optimizer, variables)
    elif any(id(variable) not in built for variable in variables):
        needed = built | {id(variable): variable for variable in variables}
        ordered = [needed.pop(id(variable)) for variable in order if id(variable) in needed]
        _rebuild(optimizer, [*ordered, *needed.values()])


def _rebuild(optimizer: Optimizer, variables: Sequence[Variable]) -> None:
    """Builds the optimizer again for more variables, and keeps the state that it has."""
    keras_adapter.check_rebuild_is_supported()
    parts = get_inner_optimizers(optimizer)
    previous = [
        {name: copy.copy(x) if isinstance(x, list | dict) else x for name, x in vars(part).items()}
        for part in parts
    ]
    for part in parts:
        kept = [get_private_attribute(part, "_iterations"), get_learning_rate_variable(part)]
        tracker = get_private_attribute(part, "_tracker")
        tracker.unlock()
        for variable in list(get_private_attribute(part, "_variables")):
            if not any(variable is each for each in kept):
                tracker.untrack(variable)
        part.built = False
    build_optimizer(optimizer, variables)
    for part, attributes in zip(parts, previous, strict=True):
        _copy_state(attributes, part)


def _copy_state(previous: dict[str, Any], optimizer: Optimizer) -> None:
    """Optimizers keep state in lists by variable index, dicts by variable, or single variables."""
    variables = get_private_attribute(optimizer, "_trainable_variables")
    if not variables:  # A `MultiOptimizer` gives it none.
        return
    if getattr(optimizer, "use_ema", False):  # A variable that never changed is its own average.
        averages = get_private_attribute(optimizer, "_model_variables_moving_average")
        for average, variable in zip(averages, variables, strict=True):
            average.assign(variable)
    indices = [
        get_private_attribute(optimizer, "_get_variable_index")(v)
        for v in previous["_trainable_variables"]
    ]
    for name, old in previous.items():
        new = vars(optimizer)[name]
        if name in ("_variables", "_trainable_variables"):
            continue
        if isinstance(old, dict):
            pairs = [(value, new.get(key)) for key, value in old.items()]
        elif isinstance(old, list) and (len(old), len(new)) == (len(indices), len(variables)):
            pairs = [(value, new[index]) for value, index in zip(old, indices, strict=True)]
        else:
            pairs = [(old, new)]
        for source, target in pairs:
            if keras_adapter.is_variable(source) and source is not target:
                target.assign(source)
