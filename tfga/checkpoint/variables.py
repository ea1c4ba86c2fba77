"""Copying the variables of a model and its optimizer to and from a checkpoint."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfga.accumulation.numerics import widen_bfloat16
from tfga.checkpoint.frozen import FrozenReader, FrozenStore, FrozenVariable, References
from tfga.checkpoint.manager import Checkpoint
from tfga.compat import layers, optimizers
from tfga.compat.layers import Model
from tfga.compat.optimizer_rebuild import extend_optimizer
from tfga.compat.optimizers import Optimizer
from tfga.compat.variables import (
    Variable,
    get_byte_count,
    get_components,
    get_variable_name,
    is_sharded_variable,
    list_stored_components,
    unwrap_variable,
)
from tfga.devices.selection import get_device_policy
from tfga.distribute.cluster import Cluster
from tfga.errors import InputError, RunError
from tfga.forward.model_state import restore_variables_on_exit


def _convert_to_array(value: tf.Tensor) -> np.ndarray:
    return np.asarray(memoryview(widen_bfloat16(value)))  # `numpy()` would copy it.


def _read_variable(variable: Variable) -> np.ndarray:
    """All workers must read a sharded one together."""
    source = (
        unwrap_variable(variable) if is_sharded_variable(variable) else get_components(variable)[0]
    )
    return _convert_to_array(source.value())


def _write_variable(variable: Variable, value: Any) -> None:
    value, policy = tf.convert_to_tensor(value), get_device_policy(variable)
    for component in list_stored_components(variable):
        policy.assign(component, tf.cast(value, component.dtype))


class VariableStore:
    """Every variable of a built model and its optimizer.

    They are stored by their index in a flat list. TensorFlow's object checkpoints miss some, and
    Keras's names change from one process to the next.
    """

    def __init__(
        self,
        cluster: Cluster,
        model: Model,
        optimizer: Optimizer,
        extra_variables: list[Variable],
    ) -> None:
        self._cluster, self.model, self.optimizer = cluster, model, optimizer
        self.extra_variables = extra_variables
        # The rate is a setting too: a resumed run may be given another.
        self._configured_rates: dict[int, float] = {}

    @property
    def _model_variables(self) -> list[Variable]:
        """A model can gain variables between calls, as with `enable_lora`."""
        return [*self.model.variables, *self.extra_variables]

    def _list_trainable(self) -> list[Variable]:
        return [*self.model.trainable_variables, *self.extra_variables]

    def _list_optimized(self) -> list[Variable]:
        """The variables that the optimizer has state for, which include those frozen since."""
        return optimizers.get_built_variables(self.optimizer) or self._list_trainable()

    def _get_groups(self) -> dict[str, list[Variable]]:
        """By their directory in a checkpoint."""
        rate = optimizers.get_learning_rate_variables(self.optimizer)[0]
        state = [v for v in optimizers.list_state_variables(self.optimizer) if v is not rate]
        return {"model": self._model_variables, "optimizer": state}

    def _get_rates(self) -> dict[int, Variable]:
        rates = enumerate(optimizers.get_learning_rate_variables(self.optimizer))
        return {index: rate for index, rate in rates if rate is not None}

    def _find_indices(self, variables: Sequence[Variable]) -> list[int]:
        indices = {id(variable): index for index, variable in enumerate(self._model_variables)}
        return [indices[id(variable)] for variable in variables if id(variable) in indices]

    def _describe_classes(self) -> dict[str, list[str]]:
        parts = optimizers.get_inner_optimizers(self.optimizer)
        return {
            "model": layers.describe_architecture(self.model),
            "optimizer": [
                type(part).__name__ for part in parts if not optimizers.scales_loss(part)
            ],
        }

    def build_optimizer(self, variables: Sequence[Variable] = ()) -> None:
        """Gives the optimizer state for `variables`, by default for all that train now."""
        variables = variables or self._list_trainable()
        with self._cluster.strategy.scope():
            extend_optimizer(self.optimizer, variables, self._model_variables)
        for index, rate in self._get_rates().items():
            self._configured_rates.setdefault(index, float(_read_variable(rate)))

    def describe_variables(self) -> dict[str, Any]:
        """The `variables` section of `state.json`."""
        groups = self._get_groups().items()
        rates = {
            index: [self._configured_rates[index], float(_read_variable(rate))]
            for index, rate in self._get_rates().items()
        }
        return {
            "shapes": {group: [list(v.shape) for v in variables] for group, variables in groups},
            "names": {
                group: list(map(get_variable_name, variables)) for group, variables in groups
            },
            "classes": self._describe_classes(),
            "trainable": self._find_indices(self._list_trainable()),
            "optimized": self._find_indices(self._list_optimized()),
            "learning_rate": rates.pop(0, None),
            "inner_learning_rates": rates,
        }

    def save_frozen_variables(self, frozen_store: FrozenStore) -> References:
        trainable_indices = set(self._find_indices(self._list_trainable()))
        frozen = [
            FrozenVariable(index, id(variable), functools.partial(_read_variable, variable))
            for index, variable in enumerate(self._model_variables)
            if index not in trainable_indices
        ]
        components = [get_components(variable)[0] for variable in self._model_variables]
        model_bytes = sum(map(get_byte_count, components))
        return frozen_store.store_variables(frozen, model_bytes)

    def export_arrays(self, frozen: References) -> Iterator[tuple[str, np.ndarray]]:
        """All but the model's variables that are in `frozen`."""
        for group, variables in self._get_groups().items():
            for index, variable in enumerate(variables):
                if group != "model" or str(index) not in frozen:
                    yield f"{group}/{index}", _read_variable(variable)

    def check_values_are_finite(self) -> None:
        """Those that this worker stores."""
        for group, variables in self._get_groups().items():
            for variable in filter(list_stored_components, variables):
                value = _convert_to_array(list_stored_components(variable)[0].value())
                extremes = [value.min(initial=0), value.max(initial=0)]
                # A constant of the model, such as an attention mask, may well be infinite.
                is_constant = group == "model" and not variable.trainable
                if np.isnan(extremes).any() or (not is_constant and np.isinf(extremes).any()):
                    raise RunError(
                        f"{get_variable_name(variable)} is not finite, so nothing was saved. "
                        "Resume from the last checkpoint with a lower learning rate."
                    )

    def has_same_trainable_variables(self, checkpoint: Checkpoint) -> bool:
        saved = checkpoint.state["variables"].get("trainable")
        return saved in (None, self._find_indices(self._list_trainable()))

    def has_saved_shapes(self, checkpoint: Checkpoint) -> bool:
        """Whether the model's own variables fit the checkpoint."""
        saved = checkpoint.state["variables"]["shapes"]["model"]
        return saved == [list(variable.shape) for variable in self._model_variables]

    def restore_variables(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.state["variables"]
        self._sort_extra_variables(saved["names"]["model"][len(self.model.variables) :])
        if self.has_saved_shapes(checkpoint):
            variables = self._model_variables
            self.build_optimizer([variables[index] for index in saved.get("optimized", [])])
        if mismatch := next(self._find_mismatches(saved), None):
            raise InputError(
                f"Cannot resume from {checkpoint.path}: {mismatch}. "
                "Put the settings back, or use another model_dir."
            )
        frozen_reader = FrozenReader(checkpoint)
        for group, variables in self._get_groups().items():
            arrays = checkpoint.get_arrays(group)
            for index, variable in enumerate(variables):
                if group == "model" and str(index) in checkpoint.frozen_references:
                    value = frozen_reader.read_value(index, _read_variable(variable))
                    _write_variable(variable, value)
                elif list_stored_components(variable):
                    _write_variable(variable, arrays[str(index)])
        saved_rates = saved.get("inner_learning_rates", {}) | {"0": saved["learning_rate"]}
        for index, rate in self._get_rates().items():
            saved_setting, saved_value = saved_rates.get(str(index)) or (None, None)
            setting = self._configured_rates[index]
            _write_variable(rate, saved_value if saved_setting == setting else setting)

    def _sort_extra_variables(self, saved_names: list[str]) -> None:
        """Format 1 has them in an order that varied by process. The caller's list is sorted too."""
        names = [get_variable_name(variable) for variable in self.extra_variables]
        if sorted(names) == sorted(saved_names) and len(set(names)) == len(names):
            self.extra_variables.sort(key=lambda v: saved_names.index(get_variable_name(v)))

    def _find_mismatches(self, saved: dict[str, Any]) -> Iterator[str]:
        for group, variables in self._get_groups().items():
            shapes = saved["shapes"][group]
            for variable, shape in zip(variables, shapes, strict=False):
                if list(variable.shape) != shape:
                    name, actual = get_variable_name(variable), tuple(variable.shape)
                    yield f"{name} has shape {actual}, but was saved with shape {tuple(shape)}"
            if len(variables) != len(shapes):
                yield f"the {group} has {len(variables)} variables, but {len(shapes)} were saved"
        classes = self._describe_classes()
        for group, saved_classes in saved.get("classes", {}).items():
            for actual_class, saved_class in itertools.zip_longest(classes[group], saved_classes):
                if actual_class != saved_class:
                    yield f"the {group} has {actual_class} where it was saved with {saved_class}"
        if saved.get("optimized") not in (None, self._find_indices(self._list_optimized())):
            yield "the optimizer was built for other variables"

    @contextlib.contextmanager
    def use_averages(self) -> Iterator[None]:
        """Puts the optimizer's moving averages, if it keeps any, into the model meanwhile."""
        with restore_variables_on_exit(variables := self._list_optimized()):
            if _read_variable(self.optimizer.iterations) > 0:
                with self._cluster.strategy.scope():
                    optimizers.assign_averages(self.optimizer, variables)
            yield
