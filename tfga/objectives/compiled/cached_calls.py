"""The calls of losses and metrics that need the whole batch, and so run in a first pass."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfga.compat import compiled_models
from tfga.compat.patching import patch_method
from tfga.objectives.base import NotSeparableError
from tfga.objectives.compiled.dependence import has_rows
from tfga.objectives.compiled.metrics import MetricLayout, compute_changes
from tfga.objectives.gradient_cache import CachingPass, GradientCache


class CachedCalls:
    """Which calls of a step are cached, by their index in it. At first none is.

    Attributes:
        caches_all: for a step whose graph does not show which call couples the examples.
        first_pass: must be set whenever the selection has changed.
    """

    first_pass: CachingPass

    def __init__(self, model: keras.Model, layout: MetricLayout) -> None:
        self._model, self._layout = model, layout
        self._indices: set[int] = set()
        self._caches: dict[int, GradientCache] = {}
        self.caches_all = False

    def is_cached(self, index: int) -> bool:
        return self.caches_all or index in self._indices

    def extend_selection(self, error: NotSeparableError) -> bool:
        """Caches the calls that raised `error`, or else all. Returns False if all were already."""
        if self.caches_all:
            return False
        self.caches_all = error.call_indices <= self._indices
        self._indices |= error.call_indices
        self._caches = {}
        return True

    def get_cache(
        self, index: int, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> tuple[GradientCache, Any]:
        """The cache of `function(*args, **kwargs)`, and the tensors that it takes rows of."""
        arguments = args, kwargs
        leaves = keras.tree.flatten(arguments)
        outputs = {
            position: compiled_models.split_annotations(leaf)
            for position, leaf in enumerate(leaves)
            if tf.is_symbolic_tensor(leaf) and has_rows(leaf) and leaf.dtype != tf.string
        }
        if index not in self._caches:
            constants = [
                None if position in outputs else _get_constant(leaf)
                for position, leaf in enumerate(leaves)
            ]
            structure = keras.tree.map_structure(lambda _: None, arguments)
            evaluate = functools.partial(self._evaluate_call, function, structure, constants)
            self._caches[index] = GradientCache(
                self.first_pass, evaluate, outputs, self._layout.size
            )
        return self._caches[index], outputs

    def _evaluate_call(
        self, function: Callable[..., Any], structure: Any, constants: list[Any], outputs: Any
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The call's value on the whole batch, and what it adds to the metrics' state."""
        changes: list[tuple[Any, tf.Tensor]] = []
        leaves = [
            compiled_models.join_annotations(outputs[position]) if position in outputs else constant
            for position, constant in enumerate(constants)
        ]
        args, kwargs = keras.tree.pack_sequence_as(structure, leaves)

        def update_metric(metric: Any, original: Any, *args: Any, **kwargs: Any) -> None:
            if compiled_models.is_loss_tracker(self._model, metric, False):
                kwargs["sample_weight"] = tf.shape(tf.nest.flatten(outputs)[0])[0]
            changes.extend(compute_changes(metric, lambda: original(*args, **kwargs)))

        compiled_models.clear_added_losses(self._model)
        with compiled_models.hide_replica_count(), contextlib.ExitStack() as stack:
            for metric in self._layout.metrics:
                hook = functools.partial(update_metric, metric)
                stack.enter_context(patch_method(metric, "update_state", hook))
            value = function(*args, **kwargs)
        return tf.zeros(()) if value is None else value, self._layout.pack_state(changes)


def _get_constant(leaf: Any) -> Any:
    """Text cannot be cached, and no loss is expected to use it."""
    if not tf.is_tensor(leaf) or leaf.dtype == tf.string:
        return None if tf.is_tensor(leaf) else leaf
    if (value := tf.get_static_value(leaf) if isinstance(leaf, tf.Tensor) else None) is None:
        raise NotSeparableError(f"an argument has no dense row for each example: {leaf}")
    return value
