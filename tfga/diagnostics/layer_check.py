"""Finding a layer whose output for one example depends on the others in its batch."""

import contextlib
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from tfga.compat import graphs, layers
from tfga.compat.patching import patch_method
from tfga.data.examples import ExampleBatch
from tfga.diagnostics.probe import pad_uniformly
from tfga.engine.computation import Computation


def find_batch_statistics_layer(
    computation: Computation, examples: ExampleBatch, rows: list[int], tolerance: float
) -> str | None:
    """The first layer whose outputs change with the split, if its inputs do not.

    Otherwise the loss itself couples the examples. This traces the forward pass once more, so it
    runs only after a mismatch.
    """
    spec, example_spec = computation.spec, computation.example_spec
    names: list[str] = []

    def compute_checksums(leaves: list[tf.Tensor]) -> tf.Tensor:
        checksums = []
        graph = tf.compat.v1.get_default_graph()

        def call_layer(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
            outputs = graphs.convert_with_autograph(original)(*args, **kwargs)
            if tf.compat.v1.get_default_graph() is graph:
                names.append(name)
                checksums.append(
                    [_sum_squares((args, kwargs), graph), _sum_squares(outputs, graph)]
                )
            return outputs

        ids = tf.zeros(tf.shape(leaves[0])[:1], tf.int64)
        with contextlib.ExitStack() as stack:
            for layer in layers.list_layers(spec.model):
                stack.enter_context(
                    patch_method(layer, "call", functools.partial(call_layer, layer.name))
                )
            stack.enter_context(computation.context.trace_micro_batch(ids, None))
            computation.objective.call_model(example_spec.pack_leaves(leaves))
        return tf.reshape(tf.convert_to_tensor(checksums, tf.float64), [-1, 2])

    traced = tf.function(
        lambda leaves: spec.cluster.run_on_replicas(lambda: compute_checksums(leaves)),
        input_signature=[example_spec.leaf_specs],
        autograph=False,
    )
    examples = pad_uniformly(examples, rows)
    whole, *singles = (
        traced(example_spec.gather_micro_batch(examples, x)).numpy() for x in [rows, *np.c_[rows]]
    )
    name = None
    for layer_name, actual, expected in zip(names, whole, np.sum(singles, 0), strict=False):
        inputs_differ, outputs_differ = ~np.isclose(actual, expected, rtol=tolerance, atol=0)
        if inputs_differ or outputs_differ:
            name = None if inputs_differ else layer_name
            break
    return next(filter(None, spec.cluster.all_gather_object(name)), None)


def _sum_squares(structure: Any, graph: tf.Graph) -> tf.Tensor:
    """Over the tensors that have a row per example, which the trace leaves as an unknown size."""
    total = tf.zeros((), tf.float64)
    for leaf in tf.nest.flatten(structure):
        is_local = tf.is_symbolic_tensor(leaf) and leaf.graph is graph
        if is_local and leaf.dtype.is_floating and leaf.shape.rank and leaf.shape[0] is None:
            total += tf.reduce_sum(tf.square(tf.cast(leaf, tf.float64) + 0.5))
    return total
