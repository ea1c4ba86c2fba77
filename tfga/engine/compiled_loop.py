"""The `tf.while_loop` that runs any number of rounds and updates in one call."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfga.compat.devices import place_on_host
from tfga.compat.variables import get_replica_index
from tfga.data.plan import ExecutionPlan, RoundTable, split_plan
from tfga.distribute.tracing import run_if, run_range_loop
from tfga.engine.micro_batch import MicroBatchFunction
from tfga.engine.replica_inputs import ReplicaInputs, prefetch_inputs
from tfga.engine.xla_executor import XlaExecutor


class _SliceTable(NamedTuple):
    """By slice, its rounds: under XLA from `first` to `xla_end`, then without until `end`."""

    first: Any
    xla_end: Any
    end: Any
    applies_update: Any


class _EncodedPlan(NamedTuple):
    """An `ExecutionPlan` as arrays. The tables are stacked, since each argument costs time."""

    leaves: Any
    shapes: Any
    rows: Any
    ids: Any
    rounds: Any  # A `RoundTable`.
    slices: Any  # A `_SliceTable`.


class CompiledLoop:
    """Runs plans. Sizes and counts are tensors, so it is traced once.

    Args:
        function: what each replica does with a micro-batch.
        finish_window: what each replica does at the end of a window. Its result is reported.
        xla_executor: runs the rounds that have an XLA length. The others never run under XLA, as
            each of their shapes would be compiled anew.
    """

    def __init__(
        self,
        function: MicroBatchFunction,
        finish_window: Callable[[], Any],
        xla_executor: XlaExecutor | None = None,
    ) -> None:
        self._function, self._finish_window = function, finish_window
        self._cluster, self.xla_executor = function.cluster, xla_executor
        self._max_prefetch_bytes = function.buffers.policy.max_prefetch_bytes
        self._report_structure: Any = None
        self._report_indices: list[int | slice | None] = []
        self._report_size = 0
        specs = _EncodedPlan(
            function.spec.leaf_specs,
            function.spec.shape_specs,
            rows=tf.TensorSpec([None], tf.int64),
            ids=tf.TensorSpec([None], tf.int64),
            rounds=tf.TensorSpec([len(RoundTable._fields), None, None], tf.int32),
            slices=tf.TensorSpec([len(_SliceTable._fields), None], tf.int32),
        )
        self._run = tf.function(self._trace_loop, autograph=False).get_concrete_function(*specs)

    def __call__(self, plan: ExecutionPlan) -> list[Any]:
        """Returns the result of `finish_window`, as NumPy values, for each completed window."""
        plans, buffers = self._split_by_input_size(plan), self._function.buffers
        with contextlib.ExitStack() as stack:
            if self.xla_executor:
                weight_bytes = self._function.context.weight_bytes
                stack.enter_context(buffers.policy.retain_freed_memory(weight_bytes))
            # A GPU works on while the host prepares the next call, until a report is read.
            outputs = [self._run(*self._encode_plan(part)) for part in plans]
        if self._cluster.worker_count > 1:
            buffers.policy.release_transfer_memory(buffers.byte_count)
        if not any(part.applies_update for part in plan.slices):
            return []
        reports = np.concatenate([output.numpy() for output in outputs])
        slices = [part for subplan in plans for part in subplan.slices]
        return [
            self._unpack_report(report)
            for report, part in zip(reports, slices, strict=True)
            if part.applies_update
        ]

    def _split_by_input_size(self, plan: ExecutionPlan) -> list[ExecutionPlan]:
        if not self._max_prefetch_bytes:
            return [plan]
        size = max(int(part.segment.rounds.sizes.max(initial=0)) for part in plan.slices)
        count = max(1, self._max_prefetch_bytes // max(1, size * plan.examples.bytes_per_example))
        # A collective is matched by its iteration of the loop, so workers must split alike.
        if self._function.communicates or any(part.applies_update for part in plan.slices):
            count = min(self._cluster.all_gather_object(count))
        return split_plan(plan, count)

    def _encode_plan(self, plan: ExecutionPlan) -> _EncodedPlan:
        tables: list[np.ndarray] = []
        slices = []
        row_count = round_count = 0
        for segment, first_round, end_round, applies_update in plan.slices:
            rounds = segment.rounds.select_rounds(slice(first_round, end_round))
            uses_xla = rounds.xla_lengths.all(axis=1) & (self.xla_executor is not None)
            table = np.array(rounds._replace(offsets=rounds.offsets + row_count))
            tables += table[:, uses_xla], table[:, ~uses_xla]
            end = round_count + rounds.round_count
            slices.append(
                _SliceTable(round_count, round_count + uses_xla.sum(), end, applies_update)
            )
            row_count, round_count = row_count + len(segment.rows), end
        segments = [part.segment for part in plan.slices]
        with place_on_host():
            return _EncodedPlan(
                plan.examples.leaves,
                plan.examples.shapes,
                tf.constant(np.concatenate([part.rows for part in segments]).astype(np.int64)),
                tf.constant(np.concatenate([part.ids for part in segments]).astype(np.int64)),
                tf.constant(np.concatenate(tables, 1).astype(np.int32)),
                tf.constant(np.array(slices, np.int32).T),
            )

    def _trace_loop(self, *arguments: Any) -> tf.Tensor:
        plan, function, cluster = _EncodedPlan(*arguments), self._function, self._cluster
        with place_on_host():  # In running order, so that the loop needs no rows on the host.
            ordered_shapes = [tf.gather(shapes, plan.rows) for shapes in plan.shapes]
        inputs_by_replica = {}

        def get_local_rounds(selection: Any) -> RoundTable:
            return RoundTable(*tf.unstack(plan.rounds[:, selection, get_replica_index()]))

        def prepare_inputs() -> None:
            inputs = ReplicaInputs(plan.leaves, plan.rows, plan.ids)
            if self._max_prefetch_bytes:
                inputs = prefetch_inputs(inputs, get_local_rounds(slice(None)))
            inputs_by_replica[get_replica_index()] = inputs

        cluster.run_on_replicas(prepare_inputs)

        def run_round(index: tf.Tensor) -> None:
            offset, size, _ = get_local_rounds(index)
            inputs, spec = inputs_by_replica[get_replica_index()], function.spec

            def run_micro_batch() -> None:
                span = slice(offset, offset + size)
                rows = inputs.rows[span]
                leaves = spec.trim_leaves(
                    [tf.gather(leaf, rows) for leaf in inputs.leaves],
                    [shapes[span] for shapes in ordered_shapes],
                )
                function(spec.restore_dtypes(leaves), inputs.ids[span])

            if cluster.replica_count == 1 or function.communicates:
                run_micro_batch()
            else:
                run_if(size > 0, run_micro_batch)

        def run_xla_rounds(first: tf.Tensor, end: tf.Tensor) -> None:
            assert self.xla_executor
            offsets, _, lengths = get_local_rounds(slice(first, end))
            self.xla_executor(inputs_by_replica[get_replica_index()], offsets, lengths)

        def run_slice(index: tf.Tensor, reports: tf.TensorArray) -> tuple[Any, Any]:
            first, xla_end, end, applies_update = _SliceTable(*tf.unstack(plan.slices[:, index]))
            if self.xla_executor:
                run_if(
                    xla_end > first,
                    lambda: cluster.run_on_replicas(lambda: run_xla_rounds(first, xla_end)),
                )
            run_range_loop(xla_end, end, lambda i: cluster.run_on_replicas(lambda: run_round(i)))
            report = tf.cond(
                applies_update > 0,
                lambda: self._pack_report(cluster.run_on_replicas(self._finish_window)),
                lambda: tf.zeros([self._report_size], tf.float64),
            )
            return index + 1, reports.write(index, report)

        count = tf.shape(plan.slices)[1]
        initial = 0, tf.TensorArray(tf.float64, count)
        _, reports = tf.while_loop(
            lambda i, _: i < count, run_slice, initial, parallel_iterations=1
        )
        return reports.stack()

    def _pack_report(self, report: Any) -> tf.Tensor:
        """One vector, so that a call returns one tensor however many metrics there are."""
        self._report_structure = tf.nest.map_structure(lambda _: None, report)
        parts = [tf.zeros([0], tf.float64)]
        for value in tf.nest.flatten(report):
            if value is None:
                self._report_indices.append(None)
                continue
            start = self._report_size
            self._report_size += value.shape.num_elements()
            self._report_indices.append(
                slice(start, self._report_size) if value.shape.rank else start
            )
            parts.append(tf.reshape(tf.cast(value, tf.float64), [-1]))
        return tf.concat(parts, 0)

    def _unpack_report(self, packed: np.ndarray) -> Any:
        values = [None if index is None else packed[index] for index in self._report_indices]
        return tf.nest.pack_sequence_as(self._report_structure, values)
