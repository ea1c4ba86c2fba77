"""Keras 2, which TensorFlow Addons needs. Other modules use `keras_adapter`, whichever it is."""

import importlib.util
import pathlib
import types
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfga.compat.keras3 import KerasAdapter
from tfga.compat.object_graph import map_variables
from tfga.compat.private_api import get_private_attribute
from tfga.errors import InputError


class Keras2Adapter(KerasAdapter):
    traces_initial_loss_scale = False

    def check_fit_is_supported(self, feature: str) -> None:
        raise RuntimeError(
            f"{feature} needs Keras 3, but this is Keras {keras.__version__}. "
            "`tfga.Trainer` and `tfga.GradientAccumulator` work on both."
        )

    def get_symbolic_ops(self) -> Any:
        return tf

    def list_optimizer_modules(self) -> dict[str, types.ModuleType]:
        modules = super().list_optimizer_modules()
        if importlib.util.find_spec("tensorflow_addons"):
            modules["tfa.optimizers"] = importlib.import_module("tensorflow_addons.optimizers")
        return modules

    def is_variable(self, value: Any) -> bool:
        return False

    def list_variables(self, model: Any) -> list[Any]:
        """A model that is not built raises instead of listing none."""
        return list(model.variables) if getattr(model, "built", True) else []

    def save_model(self, model: Any, path: pathlib.Path) -> None:
        model.save(str(path))

    def can_capture_moments(self, batch_norm: Any) -> bool:
        return False

    def is_seed_generator(self, value: Any) -> bool:
        return False

    def create_seed_hooks(self, get_next_seed: Any) -> dict[tuple[Any, str], Callable[..., Any]]:
        """Its layers draw with `tf.random`."""
        return {}

    def scale_loss(self, optimizer: Any, loss: tf.Tensor) -> tf.Tensor:
        return optimizer.get_scaled_loss(loss)

    def build_optimizer(self, optimizer: Any, variables: Sequence[Any]) -> None:
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        if _is_legacy(inner):
            get_private_attribute(inner, "_create_all_weights")(list(variables))
        else:
            optimizer.build(list(variables))

    def check_rebuild_is_supported(self) -> None:
        raise InputError(
            "A Keras 2 optimizer cannot take variables that it was not built for. Call "
            "`optimizer.build` with every variable that will train, or use a new optimizer."
        )

    def get_learning_rate(self, optimizer: Any) -> Any:
        rate = vars(optimizer).get("_learning_rate", super().get_learning_rate(optimizer))
        is_schedule = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
        return rate(optimizer.iterations) if is_schedule else rate

    def list_optimizer_state(self, optimizer: Any) -> list[Any]:
        """Its `variables` omits the loss scale and the slots of wrapped optimizers."""
        variables: list[Any] = []
        map_variables(optimizer, variables.append)
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        excluded = list(getattr(inner, "_trainable_variables", ()))
        for part in (inner, vars(inner).get("_optimizer", optimizer)):
            excluded += vars(part).get("_hyper", {}).values()
        excluded_ids = set(map(id, excluded))
        return [variable for variable in variables if id(variable) not in excluded_ids]

    def apply_gradients(self, optimizer: Any, pairs: list[tuple[Any, Any]]) -> None:
        gradients, variables = zip(*pairs, strict=True)
        if isinstance(optimizer, keras.mixed_precision.LossScaleOptimizer):
            optimizer.get_scaled_loss(tf.zeros(()))  # It warns unless it has scaled a loss.
            gradients = optimizer.get_unscaled_gradients(gradients)
        optimizer.apply_gradients(zip(gradients, variables, strict=True))

    def assign_averages(self, optimizer: Any, variables: Sequence[Any]) -> None:
        if hasattr(optimizer, "assign_average_vars"):  # `MovingAverage` and `SWA` of Addons.
            optimizer.assign_average_vars(list(variables))
        elif not _is_legacy(optimizer):
            super().assign_averages(optimizer, variables)

    def is_stock_adam(self, optimizer: Any) -> bool:
        return False


def _is_legacy(optimizer: Any) -> bool:
    return isinstance(optimizer, keras.optimizers.legacy.Optimizer)


keras_adapter = Keras2Adapter() if keras.__version__.startswith("2.") else KerasAdapter()
