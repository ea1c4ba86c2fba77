"""An optimizer of a prepared model, with the buffers and the length of its window."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import tensorflow as tf

from tfga.accumulation.buffers import AccumulationBuffers
from tfga.accumulation.serialization import export_buffers, restore_buffers
from tfga.accumulation.sharded_update import create_updater
from tfga.compat import optimizers
from tfga.compat.optimizer_rebuild import extend_optimizer
from tfga.compat.optimizers import Optimizer
from tfga.compat.variables import get_components
from tfga.engine.computation import Computation
from tfga.errors import InputError
from tfga.fit.optimizer import AccumulationOptimizer
from tfga.objectives.compiled.gradients import Application
from tfga.objectives.terms import GradientTarget


def find_wrapper(optimizer: Optimizer) -> AccumulationOptimizer | None:
    inner = optimizers.unwrap_loss_scaling(optimizer)
    return inner if isinstance(inner, AccumulationOptimizer) else None


def get_open_batch_count(optimizer: Optimizer) -> int:
    """The batches in its partial window, which a callback may have loaded or flushed."""
    wrapper = find_wrapper(optimizer)
    return int(get_components(wrapper.buffers.micro_batch_count)[0]) if wrapper else 0


class OptimizerWindow:
    """A window is one batch or, for an `AccumulationOptimizer`, `accumulate_steps` of them.

    The latter's own buffers are used, so that a saved model holds the partial window.
    """

    def __init__(self, computation: Computation, index: int, application: Application) -> None:
        spec, held = computation.spec, application.optimizer
        self._held, self._wrapper, self._length = held, find_wrapper(held), 0
        with spec.cluster.strategy.scope():
            buffers, optimizer = self._build_optimizer(computation, application)
            variables = optimizers.get_built_variables(optimizer) or application.variables
            get_transform = functools.partial(computation.objective.get_gradient_transform, index)
            updater = create_updater(
                buffers,
                optimizer,
                variables,
                spec.tuning.wire_dtype,
                True,
                get_transform=get_transform,
            )
        self.target = GradientTarget(buffers, variables, optimizer, updater.apply)
        self.apply_update: Callable[[], Any] = tf.function(
            lambda: spec.cluster.run_on_replicas(updater.apply), autograph=False
        )

    def _build_optimizer(
        self, computation: Computation, application: Application
    ) -> tuple[AccumulationBuffers, Optimizer]:
        spec, wrapper, variables = computation.spec, self._wrapper, application.variables
        if wrapper is None:
            extend_optimizer(self._held, variables, spec.model.variables)
            strategy, device = spec.cluster.strategy, computation.context.device
            return AccumulationBuffers(strategy, spec.tuning.buffer_dtype, device), self._held
        if spec.tuning.buffer_dtype == "bfloat16":
            raise InputError("`buffer_dtype` needs a plain optimizer, not `AccumulationOptimizer`.")
        wrapper.buffers.join_strategy(spec.cluster.strategy, "train")
        wrapper.build_with_loss_scaler(variables)
        if not self.batch_count:
            wrapper.add_variables(variables, spec.model.variables)
            wrapper.buffers.discard()  # They may have served variables that are frozen now.
        return wrapper.buffers, wrapper.get_stepping_optimizer()

    def get_settings(self) -> Hashable:
        """Changes when a trace goes out of date."""
        return optimizers.get_settings(self._wrapper.optimizer if self._wrapper else self._held)

    def get_buffer_version(self) -> Hashable:
        return self.target.buffers.generation, len(self.target.buffers.variables)

    @property
    def batch_count(self) -> int:
        return get_open_batch_count(self._held)

    def get_update_count(self) -> int:
        return int(get_components(self._held.iterations)[0])

    def set_batch_count(self, count: int) -> None:
        for component in get_components(self.target.buffers.micro_batch_count):
            component.assign(count)

    @property
    def next_length(self) -> int:
        return self._wrapper.accumulate_steps if self._wrapper else 1

    def get_remaining_count(self) -> int:
        """The batches until the update. The first batch of a window fixes its length."""
        count = self.batch_count
        self._length = self._length if count and self._length else self.next_length
        return max(1, self._length - count)

    @contextlib.contextmanager
    def set_buffers_aside(self) -> Iterator[None]:
        """Trials need empty buffers."""
        saved = dict(export_buffers(self.target.buffers)) if self.batch_count else {}
        self.target.buffers.reset()
        try:
            yield
        finally:
            if saved:
                restore_buffers(self.target.buffers, saved)
