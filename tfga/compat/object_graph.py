"""Copying a graph of trackable objects, with other variables in it."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def map_variables(
    root: Any,
    convert: Callable[[tf.Variable], Any],
    holds_variables: Callable[[Any], bool] = lambda _: False,
) -> Any:
    """A copy of `root` and of the objects in it, with each variable converted and no strategy.

    Args:
        holds_variables: selects further objects to copy, besides containers and trackables.
    """
    copies: dict[int, Any] = {}

    def copy_value(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, tf.Variable):
            return copies.setdefault(id(value), convert(value))
        if isinstance(value, tf.distribute.Strategy):
            return tf.distribute.get_strategy()
        if isinstance(value, dict):
            return {key: copy_value(item) for key, item in value.items()}
        if isinstance(value, list) or type(value) is tuple:
            return [copy_value(item) for item in value]
        is_trackable = isinstance(value, tf.__internal__.tracking.Trackable)
        if (is_trackable and not isinstance(value, tuple)) or holds_variables(value):
            clone = copies[id(value)] = object.__new__(type(value))
            for name, item in vars(value).items():
                is_tracking_state = name.startswith("_self_")
                vars(clone)[name] = item if is_tracking_state else copy_value(item)
            return clone
        return value

    return copy_value(root)
