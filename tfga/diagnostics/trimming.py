"""Checking whether examples give the same results without their batch's padding."""

import contextlib
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from tfga.compat import layers
from tfga.compat.variables import get_components
from tfga.data.batches import BatchSpec
from tfga.data.examples import ExampleBatch
from tfga.diagnostics.comparison import compare_equal_splits, get_tolerance
from tfga.diagnostics.probe import Probe
from tfga.engine.computation import Computation
from tfga.forward.model_state import restore_variables_on_exit

_ROW_COUNT = 3
_ENLARGEMENT = 4  # In standard deviations of a table.
_STRICTNESS = 3  # A false alarm costs only speed.


def is_trimming_harmless(
    computation: Computation, trimmed: ExampleBatch, padded: ExampleBatch, uses_gradients: bool
) -> bool:
    """Runs some of the shorter examples one by one, in both forms, on all workers."""
    shapes = computation.example_spec.measure_shapes(trimmed)
    assert shapes
    order = np.argsort(shapes.lengths, kind="stable")
    rows = order[np.linspace(0, (len(order) - 1) // 2, _ROW_COUNT).astype(int)].tolist()
    with computation.run_trials(len(padded)), _enlarge_padding_embeddings(computation):
        actual, expected = (
            Probe(computation, examples, uses_gradients).measure_separately(rows)
            for examples in (trimmed, padded)
        )
    errors = compare_equal_splits(actual, expected, get_tolerance(computation))
    # Zeros and NaNs are equal whatever the padding does.
    values = np.concatenate([[expected.loss, actual.loss], *expected.metrics.values()])
    is_informative = np.isfinite(values).all() and (expected.loss or not uses_gradients)
    is_equal = max(errors.values()) * _STRICTNESS <= 1
    return computation.spec.cluster.is_true_on_all(is_informative and is_equal)


@contextlib.contextmanager
def _enlarge_padding_embeddings(computation: Computation) -> Iterator[None]:
    """A padding row of zeros, or one that wins no maximum, may show its effect only later."""
    spec = computation.example_spec
    assert isinstance(spec, BatchSpec) and spec.padding
    ids = {int(x) for x in spec.padding.values.values() if x.ndim == 0 and x.dtype.kind in "iuf"}
    tables = [
        layer.weights[0]
        for layer in layers.list_layers(computation.spec.model)
        if isinstance(layer, keras.layers.Embedding) and "float" in layer.weights[0].dtype
    ]
    with restore_variables_on_exit(tables):
        for component in (component for table in tables for component in get_components(table)):
            rows = [[index] for index in ids if 0 <= index < component.shape[0]]
            signs = np.random.default_rng(0).choice([-1, 1], [len(rows), *component.shape[1:]])
            values = tf.cast(signs, component.dtype) * _ENLARGEMENT * tf.math.reduce_std(component)
            component.scatter_nd_update(tf.reshape(tf.constant(rows, tf.int64), [-1, 1]), values)
        yield
