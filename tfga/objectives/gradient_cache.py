"""Gradient caching: functions of a whole window's outputs, which a first pass collects.

The second pass is then ordinary accumulation, of the outputs' product with the cached gradients.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfga.accumulation.buffer_keys import PRIMARY_TERM, OutputKey
from tfga.accumulation.buffers import AccumulationBuffers, WindowTotals
from tfga.compat.graph_properties import inspect_graph
from tfga.compat.variables import (
    create_replica_local_zeros,
    get_components,
    get_distributed_variable,
    get_replica_component,
    get_replica_index,
    list_captured_components,
)
from tfga.distribute.cluster import Cluster
from tfga.distribute.tracing import run_if, trace_per_replica
from tfga.errors import InputError
from tfga.forward.context import ForwardContext
from tfga.forward.stateful_ops import check_stateful_ops

_PRESENCE = OutputKey(0)  # Marks the rows that are present, which a short window's are not all.
_NOISE_LENGTH = 16  # Along an axis of unknown length.


class CachingPass:
    """A `FirstPass`. Its `buffers` are tables with a row per example of the window.

    Args:
        encode: takes a micro-batch and its ids, and calls `add_rows` of each cache.
        gives_totals: whether its first cache's value is all that an evaluation reports.
    """

    def __init__(
        self,
        cluster: Cluster,
        context: ForwardContext,
        encode: Callable[[Any, tf.Tensor], Any],
        training: bool,
        gives_totals: bool,
    ) -> None:
        self.cluster, self.context, self.training = cluster, context, training
        self._encode, self.gives_totals = encode, gives_totals
        self.buffers = AccumulationBuffers(cluster.strategy, device=context.device)
        self.first_id = self.create_variable([], tf.int64)
        self.caches: list[GradientCache] = []
        self._table_indices = itertools.count(1)

    @property
    def has_fixed_shapes(self) -> bool:
        return all(x.shape[1:].is_fully_defined() for x in self.buffers.variables.values())

    def create_variable(self, shape: Any, dtype: tf.DType) -> tf.Variable:
        dtype = tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype
        return create_replica_local_zeros(self.cluster.strategy, shape, dtype, self.context.device)

    def create_table(self, spec: tf.TensorSpec) -> OutputKey:
        key = OutputKey(next(self._table_indices))
        self.buffers.get_or_create(
            key, spec.shape, spec.dtype if spec.dtype.is_floating else tf.int64
        )
        return key

    def get_rows(self, ids: tf.Tensor) -> tf.Tensor:
        return ids - get_replica_component(self.first_id)

    def collect_outputs(self, batch: Any, ids: tf.Tensor) -> None:
        with self.context.trace_micro_batch(ids, None):
            self._encode(batch, ids)
        self.buffers.get_or_create(_PRESENCE, [None], tf.int64)
        self.buffers.add(_PRESENCE, tf.IndexedSlices(tf.ones_like(ids), self.get_rows(ids)))

    def finish_window(self) -> WindowTotals:
        """Every replica computes the whole batch's loss, which saves a second exchange."""
        for key in self.buffers.list_keys() if self.cluster.replica_count > 1 else ():
            table = self.buffers.get(key)
            if not table.shape[1:].is_fully_defined():
                local_shape = tf.shape(table, tf.int64)[None]
                shapes = tf.distribute.get_replica_context().all_gather(local_shape, 0)
                table.assign(_resize_rows(table.value(), tf.reduce_max(shapes, 0)[1:]))
        self.buffers.all_reduce()
        rows = tf.where(self.buffers.get(_PRESENCE) > 0)[:, 0]
        losses = [cache.evaluate_window(rows) for cache in self.caches]
        size = tf.cast(tf.size(rows), tf.float32)
        return WindowTotals({PRIMARY_TERM: tf.stack([losses[0] * size, size])}, {})

    def reset(self, first_id: int, example_count: int) -> None:
        for component in get_components(self.first_id):
            component.assign(first_id)
        for variable in self.buffers.variables.values():
            for component in get_components(variable):
                shape = [example_count, *(size or 0 for size in component.shape[1:])]
                component.assign(tf.zeros(shape, component.dtype))

    def fill_with_noise(self, example_count: int) -> None:
        self.reset(0, example_count)
        for variable in (x for cache in self.caches for x in cache.output_gradients.values()):
            shape = [example_count, *(size or _NOISE_LENGTH for size in variable.shape[1:])]
            noise = np.random.default_rng(0).normal(size=shape)
            for component in get_components(variable):
                component.assign(tf.cast(noise, component.dtype))


class GradientCache:
    """One function's value on the whole window, and its gradient by each example's outputs.

    Outputs of unequal length are padded with zeros.

    Args:
        function: takes the outputs, and returns a scalar and a vector of `extra_size` numbers.
        outputs: those of any micro-batch.
    """

    def __init__(
        self,
        owner: CachingPass,
        function: Callable[[Any], tuple[tf.Tensor, tf.Tensor]],
        outputs: Any,
        extra_size: int = 0,
    ) -> None:
        self._owner, self._function = owner, function
        self._specs = tf.nest.map_structure(_get_row_spec, outputs)
        specs = tf.nest.flatten(self._specs)
        self._keys = [owner.create_table(spec) for spec in specs]
        self.output_gradients = {  # By the index of a floating output.
            index: owner.create_variable(spec.shape, spec.dtype)
            for index, spec in enumerate(specs)
            if spec.dtype.is_floating and owner.training
        }
        self._value = owner.create_variable([], tf.float32)
        self._extra = owner.create_variable([extra_size], tf.float64)
        # Each variable that the function itself uses, with its gradient per example.
        self._variable_gradients: list[tuple[tf.Variable, tf.Variable]] = []
        owner.caches.append(self)

    def find_variables(self) -> list[tf.Variable]:
        """The trainable variables that the function uses. Call it before `get_share`."""
        owner = self._owner
        traced = trace_per_replica(owner.cluster, self._call_function, self._specs)[0]
        check_stateful_ops(inspect_graph(traced.graph).op_types)
        components = list_captured_components(traced)
        variables = [get_distributed_variable(c) for c in components if c.trainable]
        if owner.training:
            self._variable_gradients = [
                (v, owner.create_variable(v.shape, v.dtype)) for v in variables
            ]
        return variables

    def _call_function(self, outputs: Any) -> tuple[tf.Tensor, tf.Tensor]:
        # Every replica draws alike. The position is negative, so that it is no micro-batch's.
        position = -1 - get_replica_component(self._owner.first_id)
        with self._owner.context.random_state.seed_random_ops(position, get_replica_index()):
            value, extra = self._function(outputs)
        if value.shape.rank not in (0, None):
            raise InputError(f"A coupled loss must be a scalar mean, not of shape {value.shape}.")
        return tf.cast(value, tf.float32), extra

    def add_rows(self, outputs: Any, ids: tf.Tensor) -> None:
        buffers, rows = self._owner.buffers, self._owner.get_rows(ids)
        for key, value in zip(self._keys, tf.nest.flatten(outputs), strict=True):
            table = buffers.get(key)
            if not table.shape[1:].is_fully_defined():
                _grow_table(table, tf.shape(value)[1:])
                value = _resize_rows(value, tf.shape(table)[1:])
            buffers.add(key, tf.IndexedSlices(value, rows))

    def evaluate_window(self, rows: tf.Tensor) -> tf.Tensor:
        """Fills the cache from those rows of the reduced tables, and returns the value."""
        tables = [tf.identity(self._owner.buffers.get(key)) for key in self._keys]
        outputs = [
            tf.cast(tf.gather(table, rows), spec.dtype)
            for table, spec in zip(tables, tf.nest.flatten(self._specs), strict=True)
        ]
        value, extra = self._call_function(tf.nest.pack_sequence_as(self._specs, outputs))
        size = tf.cast(tf.size(rows), tf.float32)
        # Of the sum for outputs, and of the mean for variables, which each example adds.
        targets = [(tables[i], cache, size) for i, cache in self.output_gradients.items()]
        targets += [(get_replica_component(v), cache, 1.0) for v, cache in self._variable_gradients]
        sources = [source for source, _, _ in targets]
        gradients = tf.gradients(value * size, sources, unconnected_gradients="zero")
        for (_, cache, factor), gradient in zip(targets, gradients, strict=True):
            gradient = tf.cast(tf.convert_to_tensor(gradient), cache.dtype)
            get_replica_component(cache).assign(gradient * tf.cast(factor / size, cache.dtype))
        get_replica_component(self._value).assign(value)
        get_replica_component(self._extra).assign(extra)
        return value

    def get_extra(self) -> tf.Tensor:
        return get_replica_component(self._extra).read_value()

    def get_share(self, outputs: Any, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """A sum with these examples' share of the value and the gradient, and its linear part."""
        rows, size = self._owner.get_rows(ids), tf.cast(tf.size(ids), tf.float32)
        products, outputs = [tf.zeros(())], tf.nest.flatten(outputs)
        for index, cache in self.output_gradients.items():
            gradient = get_replica_component(cache).sparse_read(rows)
            if not gradient.shape[1:].is_fully_defined():
                gradient = _resize_rows(gradient, tf.shape(outputs[index])[1:])
            products.append(_compute_inner_product(outputs[index], gradient))
        for variable, cache in self._variable_gradients:
            products.append(_compute_inner_product(variable, get_replica_component(cache)) * size)
        linear = tf.add_n(products)
        total = linear - tf.stop_gradient(linear) + get_replica_component(self._value) * size
        return total, linear


def _grow_table(table: tf.Variable, row_shape: tf.Tensor) -> None:
    current = tf.shape(table)[1:]
    run_if(
        tf.reduce_any(row_shape > current),
        lambda: table.assign(_resize_rows(table.value(), tf.maximum(row_shape, current))),
    )


def _resize_rows(rows: tf.Tensor, row_shape: tf.Tensor) -> tf.Tensor:
    """Crops each row, or pads it with zeros."""
    shape = tf.concat([tf.shape(rows)[:1], tf.cast(row_shape, tf.int32)], 0)
    cropped = tf.slice(rows, tf.zeros_like(shape), tf.minimum(shape, tf.shape(rows)))
    padding = tf.stack([tf.zeros_like(shape), shape - tf.shape(cropped)], 1)
    return tf.ensure_shape(tf.pad(cropped, padding), rows.shape)


def _compute_inner_product(value: Any, gradient: Any) -> tf.Tensor:
    return tf.cast(tf.reduce_sum(tf.cast(value, gradient.dtype) * gradient), tf.float32)


def _get_row_spec(output: Any) -> tf.TensorSpec:
    if not (isinstance(output, tf.Tensor) and output.shape.rank) or output.dtype == tf.string:
        raise InputError(
            f"A coupled loss takes numeric tensors with one row per example, not {output}."
        )
    return tf.TensorSpec([None, *output.shape[1:]], output.dtype)
