"""The start-up check: whether a few examples accumulate the same together and one by one.

It runs the compiled loop that will train, so it sees every term, metric and variable write. Its
result is how each must be combined, where padding is allowed, and what no split can reproduce.
"""

import itertools
import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import tensorflow as tf

from tfga.compat import layers
from tfga.compat.variables import get_variable_name, unwrap_variable
from tfga.data.examples import ExampleBatch
from tfga.diagnostics.comparison import (
    Errors,
    Kind,
    Quantity,
    Tolerance,
    compare_equal_splits,
    compare_sums,
    compute_error,
    compute_reduction_errors,
    find_size_dependence,
    get_tolerance,
)
from tfga.diagnostics.findings import Cause, CheckResult
from tfga.diagnostics.layer_check import find_batch_statistics_layer
from tfga.diagnostics.probe import Probe
from tfga.diagnostics.samples import SampleSet
from tfga.engine.computation import Computation
from tfga.engine.spec import XlaConfig
from tfga.forward.context import Mode
from tfga.objectives.terms import Reduction

T = TypeVar("T")

_STARTUP_ROW_COUNT = 3
_GROSS_ERROR = 0.05  # Enough to tell a mean from a sum, and beyond rounding.


def check_before_running(
    computation: Computation,
    examples: ExampleBatch,
    micro_batch_size: int,
    uses_gradients: bool,
    xla: XlaConfig | None = None,
) -> CheckResult:
    """Runs the check within the micro-batch's memory, and raises what no split can reproduce."""
    spec, shapes = computation.spec, computation.example_spec.measure_shapes(examples)
    row_count = min(micro_batch_size, _STARTUP_ROW_COUNT)
    if shapes and spec.tuning.micro_batch_tokens:
        longest = max(1, int(shapes.lengths.max()))
        row_count = min(row_count, spec.tuning.micro_batch_tokens // longest)
    row_count = min(spec.cluster.all_gather_object(row_count))
    # Two forward passes keep no activations, so they fit where one backward pass does.
    probe = Probe(computation, examples, uses_gradients and row_count > 1, xla)
    result = run_split_check(probe, max(2, row_count))
    result.raise_on_fault(spec.splits_batches)
    return result


def run_split_check(probe: Probe, row_count: int) -> CheckResult:
    """Checks samples of `row_count` examples. All workers take each decision together."""
    with probe.computation.run_trials(len(probe.examples), Mode.INDEPENDENT_EXAMPLES):
        return _SplitCheck(probe, SampleSet(probe, row_count)).run_steps()


class _SplitCheck:
    def __init__(self, probe: Probe, samples: SampleSet) -> None:
        self._probe, self._samples, self._computation = probe, samples, probe.computation
        self._cluster, self._tolerance = (
            probe.computation.spec.cluster,
            get_tolerance(probe.computation),
        )
        self._result = CheckResult()

    def run_steps(self) -> CheckResult:
        if not self._samples.required:
            self._judge_by_graph()
            return self._result
        self._result.unpadded_axes = self._samples.find_untested_axes()
        if self._probe.get_pass().function.graph.runs_python and not self._is_repeatable():
            self._result.findings[Cause.NOT_REPEATABLE] = ""
        # Stricter with padding, where a false alarm costs only the diagnosis.
        elif self._find_mismatches(
            self._compare_split, strictness=10 if self._samples.all_axes else 1
        ):
            self._diagnose_mismatch()
        self._check_zero_metrics()
        return self._result

    def _gather_mismatches(self, errors: Errors, strictness: float = 1) -> set[Quantity]:
        local = [quantity for quantity, error in errors.items() if error * strictness > 1]
        gathered = itertools.chain(*self._cluster.all_gather_object(local))
        return {Quantity(Kind(kind), subject) for kind, subject in gathered}

    def _find_mismatches(
        self, compare: Callable[[list[int]], Errors], strictness: float = 1
    ) -> set[Quantity]:
        """Rounding can flip an argmax, so a metric must differ in a second sample too."""

        def find_in_samples(samples: list[list[int]]) -> set[Quantity]:
            return {
                x for rows in samples for x in self._gather_mismatches(compare(rows), strictness)
            }

        mismatches = find_in_samples(self._samples.required)
        metrics = {quantity for quantity in mismatches if quantity.kind is Kind.METRIC}
        if metrics and (spare := self._samples.get_spare_samples(2)):
            mismatches -= metrics - find_in_samples(spare)
        return mismatches

    def _compare_split(self, rows: list[int], is_padded: bool = False) -> Errors:
        together = self._probe.measure_together(rows)
        separately = self._probe.measure_separately(rows, is_padded)
        errors = compare_sums(together, separately, self._tolerance)
        for index in range(len(together.added_losses)):
            reduction = self._computation.reductions.get(index, Reduction.MEAN_OVER_EXAMPLES)
            error = compute_reduction_errors(together, separately, index)[reduction]
            errors[Quantity(Kind.ADDED_LOSS, index)] = error / self._tolerance.value
        return errors

    def _compare_padding(self, rows: list[int]) -> Errors:
        padded, unpadded = (self._probe.measure_separately(rows, flag) for flag in (True, False))
        return compare_equal_splits(padded, unpadded, self._tolerance)

    def _is_repeatable(self) -> bool:
        rows = self._samples.required[0]
        first, second = self._probe.measure_together(rows), self._probe.measure_rows([rows])
        return not self._gather_mismatches(compare_sums(first, second, self._tolerance))

    def _diagnose_mismatch(self) -> None:
        """Separates the causes: first padding, then reductions, then what couples the examples."""
        all_axes = self._samples.all_axes
        leaks = self._find_mismatches(self._compare_padding, strictness=3) if all_axes else set()
        self._update_reductions()
        if mismatches := self._find_mismatches(lambda rows: self._compare_split(rows, True)):
            mismatches &= self._find_systematic_mismatches()
        if mismatches:
            self._explain_mismatches(mismatches)
        if leaks:
            self._result.findings[Cause.PADDING] = ""
            self._result.unpadded_axes = all_axes
            changed = leaks & {Quantity(Kind.WEIGHT), Quantity(Kind.LOSS)}
            self._result.padding_changes_only_weight = changed == {Quantity(Kind.WEIGHT)}

    def _find_systematic_mismatches(self) -> set[Quantity]:
        """The quantities whose mismatch rounding cannot explain.

        Batches of different sizes round differently, which is a large part of a well-fitted
        model's small loss. Batches of one shape round alike, so only coupling makes pairs of
        different examples differ from pairs of copies.
        """
        rows, measure = self._samples.required[0], self._probe.measure_cached
        mixed, copies = (
            measure([[row, other] for row, other in zip(rows, others, strict=True)], pad_like=rows)
            for others in ([*rows[1:], rows[0]], rows)
        )
        errors = compare_equal_splits(mixed, copies, self._tolerance)
        singles, doubles = ([measure([[row] * count]) for row in rows] for count in (1, 2))
        suspects = self._probe.get_pass().accumulator.suspect_metrics
        certain = find_size_dependence(singles, doubles, self._tolerance)
        certain += [Quantity(Kind.WEIGHT), *(Quantity(Kind.METRIC, name) for name in suspects)]
        # State with a row per example, as an RNN has, is equal for pairs of two rows.
        certain += [
            quantity
            for quantity, error in self._compare_split(rows, True).items()
            if quantity.kind is Kind.STATE and error * self._tolerance.value > _GROSS_ERROR
        ]
        return self._gather_mismatches(errors | dict.fromkeys(certain, math.inf))

    def _select_closest(self, errors: dict[T, float]) -> T:
        """The first option, unless it does not fit and another does, on all workers."""
        worst = np.max(self._cluster.all_gather_object(list(errors.values())), axis=0)
        keeps_first = worst[0] <= self._tolerance.value or worst.min() > _GROSS_ERROR
        return list(errors)[0 if keeps_first else worst.argmin()]

    def _update_reductions(self) -> None:
        """Finds the added losses and the changes of state that are not a mean over examples."""
        rows = self._samples.required[0]
        together = self._probe.measure_together(rows)
        separately = self._probe.measure_separately(rows, is_padded=True)
        reductions: dict[int, Reduction] = {}
        summed_state: set[int] = set()
        for index in range(len(together.added_losses)):
            reduction = self._select_closest(compute_reduction_errors(together, separately, index))
            if reduction is not Reduction.MEAN_OVER_EXAMPLES:
                reductions[index] = reduction
        for index, change in enumerate(together.state_changes):
            expected = separately.state_changes[index]
            scales = {Reduction.MEAN_OVER_EXAMPLES: 1, Reduction.SUM: len(rows)}
            errors = {name: compute_error([change], [expected], x) for name, x in scales.items()}
            if self._select_closest(errors) is Reduction.SUM:
                summed_state.add(index)
        if reductions or summed_state:
            self._probe.set_reductions(reductions, summed_state)

    def _explain_mismatches(self, mismatches: set[Quantity]) -> None:
        """Statistics such as a mean are equal for an example and its copy. Negatives are not."""
        rows, findings = self._samples.required[0], self._result.findings
        once, twice = (self._probe.measure_cached([[row] * n for row in rows]) for n in (1, 2))
        not_doubled = self._gather_mismatches(
            compare_sums(twice, once, Tolerance(_GROSS_ERROR, math.inf))
        )
        is_unchanged = once.loss and compute_error([twice.loss], [once.loss]) < _GROSS_ERROR
        if self._cluster.is_true_on_any(is_unchanged):
            findings[Cause.MEAN_LOSS] = ""
        if Quantity(Kind.WEIGHT) in mismatches:
            findings[Cause.WRONG_WEIGHT] = ""
        is_mean_or_sum = [
            min(compute_error([actual], [expected], scale) for scale in (1, 2)) < _GROSS_ERROR
            for actual, expected in zip(twice.added_losses, once.added_losses, strict=True)
        ]
        if (
            self._cluster.is_true_on_any(not all(is_mean_or_sum))
            or Quantity(Kind.LOSS) in not_doubled & mismatches
        ):
            findings[Cause.COUPLED_EXAMPLES] = ""
        kinds, layer_name = {quantity.kind for quantity in mismatches}, None
        if not findings and kinds & {Kind.LOSS, Kind.METRIC}:
            layer_name = find_batch_statistics_layer(
                self._computation, self._probe.examples, rows, self._tolerance.value
            )
        if layer_name:  # Everything after that layer depends on the micro-batch too.
            findings[Cause.BATCH_STATISTICS] = f"The layer {layer_name!r}"
            mismatches = not_doubled
        elif Kind.LOSS in kinds:
            findings[Cause.COUPLED_EXAMPLES] = ""
        elif Kind.ADDED_LOSS in kinds:
            findings[Cause.BATCH_STATISTICS] = "A loss that a layer adds"
        # A loss that is allowed to couple one micro-batch's examples may be reported as a metric.
        for name in once.metrics if Cause.COUPLED_EXAMPLES not in findings else ():
            if Quantity(Kind.METRIC, name) in mismatches:
                findings[Cause.METRIC] = name
        for index, variable in self._list_unknown_state():
            if Quantity(Kind.STATE, index) in mismatches:
                findings[Cause.STATE] = get_variable_name(variable)

    def _list_unknown_state(self) -> list[tuple[int, tf.Variable]]:
        """The state variables, but for BatchNormalization's, which take the mean by definition."""
        norms = layers.list_batch_norms(self._computation.spec.model)
        known = {id(unwrap_variable(variable)) for norm in norms for variable in norm.weights}
        variables = enumerate(self._computation.context.state_variables)
        return [(index, variable) for index, variable in variables if id(variable) not in known]

    def _check_zero_metrics(self) -> None:
        """A metric that is 0 on the sample adds up trivially, so its graph decides."""
        for name in sorted(self._probe.get_pass().accumulator.suspect_metrics):
            *totals, _ = self._probe.measure_together(self._samples.required[0]).metrics[name]
            if not self._cluster.is_true_on_any(any(totals)):
                self._result.findings[Cause.METRIC] = name

    def _judge_by_graph(self) -> None:
        self._result.is_conclusive, self._result.unpadded_axes = False, self._samples.all_axes
        if self._probe.get_pass().accumulator.ends_in_mean:
            self._result.findings[Cause.MEAN_LOSS] = ""
        for _, variable in self._list_unknown_state():
            self._result.findings[Cause.STATE] = get_variable_name(variable)
