"""The batches of `evaluate` on the engine. Each is a window."""

from collections.abc import Sequence
from typing import Any

from tfga.autotune.evaluation import EvaluationTuner
from tfga.data.examples import ExampleBatch
from tfga.data.plan import create_complete_plan
from tfga.fit.batch_iterator import Step
from tfga.fit.step_runner import StepRunner, Window


class EvaluateRunner(StepRunner):
    training = False

    def select_config(self, sample: ExampleBatch, untrimmed: ExampleBatch | None) -> bool:
        if not self.is_trimming_exact(sample, untrimmed):
            return False
        self._tuner = EvaluationTuner(self.computation, self.options.get_jit_compile(self.model))
        self.config = self._tuner.select_config(sample, self.options.trained)
        return True

    def discard_window(self) -> None:
        self.computation.forward.function.buffers.reset()

    def run_steps(self, steps: Sequence[Step]) -> dict[str, Any]:
        computation, reports = self.computation, []
        examples, windows = self.create_segments([Window([step], True) for step in steps])
        run_plan = self._tuner.run_plan
        if computation.has_first_pass:
            for segments in windows:
                computation.run_first_pass(examples, segments)
                reports += run_plan(create_complete_plan(examples, segments))
        else:
            reports = run_plan(create_complete_plan(examples, [x for w in windows for x in w]))
        return self.publish_metrics(reports)
