"""Stepping a Keras optimizer for some of its variables, and finding the state of those."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfga.compat import graphs, optimizers
from tfga.compat.optimizers import Optimizer
from tfga.compat.patching import patch_attribute, patch_method
from tfga.compat.private_api import get_private_attribute
from tfga.compat.variables import Variable, get_components, unwrap_variable

_AVERAGES = "_model_variables_moving_average"


def _list_stepping_parts(optimizer: Optimizer) -> list[Optimizer]:
    parts = optimizers.get_inner_optimizers(optimizer)
    return [part for part in parts if len(optimizers.get_inner_optimizers(part)) == 1]


def observe_new_slots(on_slot: Callable[[Variable, Variable], None]) -> Any:
    """Calls `on_slot(slot, variable)` as soon as an optimizer has created one."""

    def add_slot(
        original: Any, self: Any, reference_variable: Any, *args: Any, **kwargs: Any
    ) -> Any:
        slot = original(self, reference_variable, *args, **kwargs)
        on_slot(slot, reference_variable)
        return slot

    name = "add_variable_from_reference"
    cls = next(cls for cls in keras.optimizers.Optimizer.__mro__ if name in vars(cls))
    return patch_method(cls, name, add_slot)


def list_averages(optimizer: Optimizer) -> list[tuple[Variable, Variable]]:
    """Each moving average with its variable."""
    return [
        pair
        for part in _list_stepping_parts(optimizer)
        if part.use_ema
        for pair in zip(vars(part)[_AVERAGES], optimizers.get_built_variables(part), strict=True)
    ]


def find_written_state(optimizer: Optimizer, variables: Sequence[Variable]) -> list[Variable]:
    """The state that `update_step` writes for `variables`. Call it under no strategy."""
    view, variable_views = optimizers.create_replica_view(optimizer, variables, 0)
    selected = {id(unwrap_variable(variable)) for variable in variable_views}

    def step_variables() -> None:
        for part in _list_stepping_parts(view):
            for variable in map(unwrap_variable, optimizers.get_built_variables(part)):
                if id(variable) in selected:
                    part.update_step(tf.identity(variable), variable, part.learning_rate)

    graph = tf.function(step_variables, autograph=False).get_concrete_function().graph
    written = graphs.find_written_handles(graph)
    state = optimizers.list_state_variables(optimizer)
    return [variable for variable in state if id(get_components(variable)[0].handle) in written]


@contextlib.contextmanager
def restrict_step(view: Optimizer, variables: Sequence[Variable]) -> Iterator[None]:
    """Steps, decays and averages only `variables`. Clipping and loss scaling see every gradient."""
    selected = {id(unwrap_variable(variable)) for variable in variables}

    def select_items(items: Sequence[Any], keys: Sequence[Variable]) -> list[Any]:
        pairs = zip(items, keys, strict=True)
        return [item for item, key in pairs if id(unwrap_variable(key)) in selected]

    def step_selected(original: Any, gradients: Any, variables: Any, rate: Any) -> None:
        original(select_items(gradients, variables), select_items(variables, variables), rate)

    def call_with_selected(original: Any, variables: Any) -> None:
        original(select_items(variables, variables))

    with contextlib.ExitStack() as stack:
        for part in _list_stepping_parts(view):
            names = ["_apply_weight_decay"]
            if part.use_ema:
                built = optimizers.get_built_variables(part)
                averages = select_items(get_private_attribute(part, _AVERAGES), built)
                stack.enter_context(patch_attribute(part, _AVERAGES, averages))
                names += ["_update_model_variables_moving_average"]
                names += ["_overwrite_model_variables_with_average_value"]
            for name in names:
                stack.enter_context(patch_method(part, name, call_with_selected))
            stack.enter_context(patch_method(part, "_backend_update_step", step_selected))
        yield


def check_overflow_in(view: Optimizer, values: tf.Tensor) -> Any:
    """Has a loss scale look for overflow in `values`, instead of in the gradients."""
    if not optimizers.scales_loss(view):
        return contextlib.nullcontext()
    return patch_method(view, "check_finite", lambda original, _: original([values]))


def swap_averages_by_assignment(callbacks: Sequence[Any]) -> None:
    """Makes `SwapEMAWeights` use whole variables, as on other backends, and not components."""
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.SwapEMAWeights):
            for action in ("swap_variables", "finalize_ema_values"):
                vars(callback)[f"_tf_{action}"] = get_private_attribute(
                    callback, f"_backend_{action}"
                )
