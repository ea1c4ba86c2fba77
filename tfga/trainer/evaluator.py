"""Evaluating datasets, with one trace for each structure of examples."""

import contextlib
import dataclasses
import threading
from typing import Any

from tfga.autotune.evaluation import EvaluationTuner
from tfga.compat.optimizers import Optimizer
from tfga.data.reader import DatasetReader, Source, compute_digest, open_reader
from tfga.engine.computation import Computation
from tfga.engine.eval_runner import EVALUATION_WINDOW_SIZE, run_evaluation
from tfga.engine.model_building import build_model, get_model_settings, translate_shape_errors
from tfga.engine.step_budget import StepBudget
from tfga.errors import InputError
from tfga.objectives.metrics import Results
from tfga.trainer.options import Validation
from tfga.trainer.run import Run


@dataclasses.dataclass
class _Trace:
    layer_settings: Any
    computation: Computation
    step_budget: StepBudget
    tuner: EvaluationTuner


class Evaluator:
    def __init__(self, run: Run) -> None:
        self._run, self._spec = run, run.spec
        self._traces: dict[str, _Trace] = {}
        self._digest: tuple[Source, tuple[float, ...]] | None = None

    def _open_dataset(self, dataset: Source) -> tuple[DatasetReader, _Trace]:
        spec, cluster = self._spec, self._spec.cluster
        reader = open_reader(cluster, dataset, 0, EVALUATION_WINDOW_SIZE)
        if cluster.is_true_on_all(reader.is_exhausted):
            raise InputError("The dataset is empty.")
        if cluster.is_true_on_any(reader.is_infinite):
            raise InputError("The dataset to evaluate never ends. Remove its `.repeat()`.")
        build_model(spec, reader)
        settings = get_model_settings(spec)
        key = repr(reader.spec.structure)
        if key not in self._traces or self._traces[key].layer_settings != settings:
            with translate_shape_errors(reader):
                computation = Computation(spec, reader.spec, training=False)
                computation.retry_with_caching(lambda: computation.forward.get_loop())
            tuner = EvaluationTuner(computation, spec.tuning.jit_compile)
            self._traces[key] = _Trace(
                get_model_settings(spec), computation, StepBudget(cluster), tuner
            )
        return reader, self._traces[key]

    def check_validation(self, validation: Validation) -> tuple[float, ...]:
        """Raises what must not wait for the first evaluation. Returns the dataset's digest."""
        reader, trace = self._open_dataset(validation.dataset)
        validation.check_monitor_exists(trace.computation.objective.list_result_names())
        trace.tuner.select_config(reader.sample, self._run.state.choices)
        if self._digest is None or self._digest[0] is not validation.dataset:
            self._digest = validation.dataset, compute_digest(self._spec.cluster, reader)
        return self._digest[1]

    def evaluate_dataset(
        self,
        dataset: Source,
        uses_averages: bool,
        stop_request: threading.Event | None = None,
        restored_optimizer: Optimizer | None = None,
    ) -> Results:
        """With `restored_optimizer`, the variables of a loaded checkpoint are assigned first."""
        run, (reader, trace) = self._run, self._open_dataset(dataset)
        if restored_optimizer:
            run.restore_variables(restored_optimizer, trace.computation.extra_variables)
        config = trace.tuner.select_config(reader.sample, run.state.choices)
        batch_size = self._spec.get_batch_size(run.state.position.update)
        trace.step_budget.start_timing(stop_request)
        with run.store.use_averages() if uses_averages and run.store else contextlib.nullcontext():
            return run_evaluation(
                trace.computation,
                config,
                reader,
                batch_size,
                trace.step_budget.consume_steps,
                trace.tuner.run_plan,
            )
