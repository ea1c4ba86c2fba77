"""Finding a model's strategy, and undoing what a forward pass does to its variables."""

import contextlib
from collections.abc import Iterable, Iterator

import tensorflow as tf

from tfga.compat.keras2 import keras_adapter
from tfga.compat.layers import Model
from tfga.compat.variables import Variable, get_components, get_variable_strategy


def get_model_strategy(model: Model) -> tf.distribute.Strategy:
    """The strategy that the model was created under."""
    variables = keras_adapter.list_variables(model)
    strategy = get_variable_strategy(variables[0]) if variables else None
    return strategy or getattr(model, "distribute_strategy", tf.distribute.get_strategy())


@contextlib.contextmanager
def restore_variables_on_exit(
    variables: Iterable[Variable], only_on_error: bool = False
) -> Iterator[None]:
    """The saved values share the variables' memory, so an unchanged one is not copied."""
    components = [component for variable in variables for component in get_components(variable)]
    saved = [(component, component.value()) for component in components]
    try:
        yield
        if only_on_error:
            saved = []
    finally:
        for component, value in saved:
            component.assign(value)
