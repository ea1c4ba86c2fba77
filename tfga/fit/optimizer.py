"""`AccumulationOptimizer`: accumulation wherever a Keras optimizer goes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfga.accumulation.buffer_keys import PRIMARY_TERM
from tfga.accumulation.buffers import AccumulationBuffers, Gradient, GradientTerm
from tfga.accumulation.numerics import deduplicate_indexed_slices
from tfga.accumulation.serialization import (
    CHECKPOINT_ROOT,
    create_checkpoint_node,
    export_buffers,
    restore_buffers,
)
from tfga.accumulation.sharded_update import create_updater
from tfga.accumulation.update import OptimizerUpdater, check_no_nested_accumulation
from tfga.compat import graphs, keras_trainer, optimizers
from tfga.compat.keras2 import keras_adapter
from tfga.compat.optimizer_rebuild import extend_optimizer
from tfga.compat.optimizers import Optimizer
from tfga.compat.tracking import UntrackedReference
from tfga.compat.variables import Variable
from tfga.distribute.tracing import run_if
from tfga.errors import InputError
from tfga.fit.window_length import WindowLength


def _get_unused_rate() -> float:
    """A callable rate keeps the base class from creating a variable for it."""
    return 0.0


@keras.saving.register_keras_serializable(package="tfga")
class AccumulationOptimizer(keras.optimizers.Optimizer):
    """Steps `optimizer` once every `accumulate_steps` batches, with their mean gradient.

    Each batch counts equally, unless the model went through `tfga.prepare`. `iterations`,
    schedules, EMA, clipping and decay count updates.

    Args:
        optimizer: any Keras optimizer, or its name or config.
        accumulate_steps: the batches behind one update.
    """

    built: bool

    def __init__(self, optimizer: Any, accumulate_steps: int, name: str | None = None) -> None:
        keras_adapter.check_fit_is_supported("AccumulationOptimizer")
        optimizer = keras.optimizers.get(optimizer)
        if optimizer is None:
            raise ValueError("Pass an optimizer to wrap, such as 'adam'.")
        check_no_nested_accumulation(optimizer)
        super().__init__(learning_rate=_get_unused_rate, name=name)
        keras_trainer.remove_own_settings(self)  # Those of the inner optimizer show through.
        self.buffers = AccumulationBuffers(tf.distribute.get_strategy())
        self.window_length = WindowLength(self.buffers, accumulate_steps)
        setattr(self, CHECKPOINT_ROOT, create_checkpoint_node(self.buffers))
        self._scaler: UntrackedReference[Optimizer | None] = UntrackedReference(None)
        self._updater: OptimizerUpdater | None = None
        self._flushes: dict[str, Callable[[], None]] = {}
        # A model that was saved after `prepare` must not train with unweighted batches unnoticed.
        self.is_prepared = self.requires_prepare = False
        self.optimizer = optimizer

    @property
    def iterations(self) -> Variable:
        return self.optimizer.iterations

    @property
    def accumulate_steps(self) -> int:
        """Assigning it takes effect at the next window."""
        return self.window_length.requested

    @property
    def variables(self) -> list[Variable]:
        return self.optimizer.variables

    @property
    def learning_rate(self) -> Any:
        return self.optimizer.learning_rate

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "accumulate_steps":
            self.window_length.request_length(value)
            return
        if "optimizer" not in vars(self) or name in vars(self) or name.startswith("_"):
            super().__setattr__(name, value)
            return
        setattr(optimizers.unwrap_loss_scaling(self.optimizer), name, value)
        if name == "loss_scale_factor":
            self._adopt_loss_scaler(keras_trainer.find_wrapping_loss_scaler(self))

    def _adopt_loss_scaler(self, scaler: Optimizer | None) -> None:
        """Moves a `LossScaleOptimizer` from around the window to around the update."""
        if scaler:
            # Left outside, it would judge overflow and change the scale with every batch.
            scaler.apply = self.apply
            self._scaler.value, self._updater = scaler, None
            if optimizers.scales_loss(self.optimizer):
                scaler.scale_loss = self.scale_loss

    def __getattr__(self, name: str) -> Any:
        """Callbacks look for the wrapped optimizer's attributes, such as its EMA weights."""
        if "optimizer" not in vars(self) or name.startswith(("__", "_self_")):
            raise AttributeError(name)
        return getattr(optimizers.unwrap_loss_scaling(self.optimizer), name)

    def build(self, variables: Iterable[Variable]) -> None:
        if not self.built:
            optimizers.build_optimizer(self.optimizer, list(variables))
            self.built = True

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        return self.optimizer.scale_loss(loss)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        optimizers.unwrap_loss_scaling(self.optimizer).exclude_from_weight_decay(
            var_list, var_names
        )

    def set_weights(self, weights: Any) -> None:
        self.optimizer.set_weights(weights)

    @property
    def passes_through(self) -> bool:
        """Whether each batch is a whole update on one device, so that nothing need be summed."""
        is_single_device = tf.distribute.get_strategy().num_replicas_in_sync == 1
        return is_single_device and self.window_length.is_always_one

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Gradient], trainable_variables: Any = None) -> None:
        """Adds a batch's gradients, and updates if they complete the window."""
        variables = trainable_variables
        if self.requires_prepare and not self.passes_through:
            raise InputError(
                "This optimizer was saved with a prepared model. Call `tfga.prepare(model)` again "
                "before `fit`. For a loop of your own, set `optimizer.requires_prepare = False`."
            )
        self.buffers.check_replica_context("apply gradients")
        if variables is None and not self.built:
            raise ValueError("Pass the variables, or call `optimizer.build(variables)` first.")
        variables = optimizers.get_built_variables(self) if variables is None else list(variables)
        self.build_with_loss_scaler(variables)
        if self.passes_through:
            self.window_length.is_traced_as_one |= not tf.executing_eagerly()
            # XLA cannot know how many rows are left once deduplicate_indexed_slices.
            canonicalize = (
                tf.convert_to_tensor if graphs.is_inside_xla() else deduplicate_indexed_slices
            )
            gradients = [None if x is None else canonicalize(x) for x in grads]
            optimizers.apply_gradients(self.get_stepping_optimizer(), gradients, variables)
            return
        if all(gradient is None for gradient in grads):
            raise ValueError("No gradients provided for any variable.")
        known, indices = (
            optimizers.get_built_variables(self),
            keras_trainer.get_variable_indices(self, variables),
        )
        update = self._get_updater()
        self.buffers.create_gradient_buffers(known, PRIMARY_TERM)
        by_index = dict(zip(indices, grads, strict=True))
        self.buffers.add_term(
            GradientTerm(PRIMARY_TERM, list(map(by_index.get, range(len(known)))))
        )
        length = self.window_length.latch_length()
        self.buffers.increment_micro_batch_count()
        _run_on_all_replicas_if(self.buffers.get_micro_batch_count() >= length, update.apply)

    def build_with_loss_scaler(self, variables: Sequence[Variable]) -> None:
        optimizers.build_optimizer(self._scaler.value or self, variables)

    def add_variables(self, variables: Sequence[Variable], order: Sequence[Variable]) -> None:
        """Creates state for newly trainable variables. The window must be empty."""
        count = len(optimizers.get_built_variables(self))
        extend_optimizer(self.optimizer, variables, order)
        if len(optimizers.get_built_variables(self)) != count:
            self.buffers.discard()
            self._updater = None
            self._flushes.clear()

    def flush(self) -> None:
        """Applies the partial window at its true size. Call it outside `strategy.run`."""
        if self.built and self.buffers.get_micro_batch_count() > 0:
            run, update = self.buffers.strategy.run, self._get_updater()
            compiled = tf.function(lambda: run(update.apply), autograph=False)
            self._flushes.setdefault(str(update.version), compiled)()

    def finalize_variable_values(self, var_list: Iterable[Variable]) -> None:
        self.flush()
        self.optimizer.finalize_variable_values(var_list)

    def get_stepping_optimizer(self) -> Optimizer:
        if self._scaler.value is None or optimizers.scales_loss(self.optimizer):
            return self.optimizer
        return keras_trainer.clone_loss_scale_optimizer(self._scaler.value, self.optimizer)

    def _get_updater(self) -> OptimizerUpdater:
        if self._updater is None:
            self._updater = create_updater(
                self.buffers, self.get_stepping_optimizer(), optimizers.get_built_variables(self)
            )
        return self._updater

    def save_own_variables(self, store: Any) -> None:
        if self.buffers.get_micro_batch_count() > 0:
            for name, total in export_buffers(self.buffers):
                store[name] = total

    def load_own_variables(self, store: Any) -> None:
        restore_buffers(self.buffers, {name: store[name] for name in list(store.keys())})

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "optimizer": keras.optimizers.serialize(self.optimizer),
            "accumulate_steps": self.accumulate_steps,
            "prepared": self.is_prepared or self.requires_prepare,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        inner = keras.optimizers.deserialize(config["optimizer"], custom_objects=custom_objects)
        arguments = config | {"optimizer": inner}
        requires_prepare = arguments.pop("prepared", False)
        optimizer = cls(**arguments)
        optimizer.requires_prepare = requires_prepare
        return optimizer


def _run_on_all_replicas_if(condition: tf.Tensor, action: Callable[[], Any]) -> None:
    """Replicas may not communicate inside a `tf.cond` of their own, so they share one."""

    def run_in_shared_condition(strategy: tf.distribute.Strategy, conditions: Any) -> None:
        first = strategy.experimental_local_results(conditions)[0]
        run_if(first, lambda: strategy.extended.call_for_each_replica(action))

    if tf.distribute.get_strategy().num_replicas_in_sync == 1:
        run_if(condition, action)
    else:
        tf.distribute.get_replica_context().merge_call(run_in_shared_condition, args=(condition,))
