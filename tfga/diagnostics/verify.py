"""`verify`: the start-up check on more examples, with a report."""

import dataclasses

import numpy as np

from tfga.accumulation.buffer_keys import PRIMARY_TERM, UNNORMALIZED_TERM
from tfga.accumulation.buffers import AccumulationBuffers
from tfga.arguments import validate_integer
from tfga.compat import layers
from tfga.compat.layers import Model
from tfga.compat.variables import get_variable_name
from tfga.data.reader import DatasetReader, Source
from tfga.diagnostics.comparison import get_tolerance
from tfga.diagnostics.findings import Cause
from tfga.diagnostics.probe import Measurement, Probe
from tfga.diagnostics.split_check import run_split_check
from tfga.distribute.cluster import Cluster
from tfga.engine.computation import Computation
from tfga.engine.model_building import build_model
from tfga.engine.spec import TrainingSpec, Tuning
from tfga.errors import InputError
from tfga.forward.model_state import get_model_strategy
from tfga.objectives.base import LossFn
from tfga.objectives.terms import GradientTarget


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The result of `verify`. It is true if the split does not change the gradient.

    Attributes:
        difference: the largest difference, relative to the largest entry of the gradient.
        variable: where that difference is.
        cause: None, or the likely cause of a mismatch.
        remedy: what to do about that cause.
    """

    difference: float
    variable: str
    cause: str | None
    remedy: str = ""

    def __bool__(self) -> bool:
        return self.cause is None

    def __str__(self) -> str:
        summary = f"largest difference {self.difference:.1e} of the gradient, in {self.variable}"
        if self.cause is None:
            return f"Exact: the split batch gives the gradient of one pass ({summary})."
        return f"Mismatch: {summary}.\nLikely cause: {self.cause}. {self.remedy}"


def verify(model: Model, loss_fn: LossFn, dataset: Source, batch_size: int = 8) -> Verdict:
    """Compares the gradient of one pass over a small batch with that of its split, and prints.

    Takes what `Trainer` takes. Randomness is turned off, and no variable changes.

    Args:
        batch_size: how many of the dataset's first examples to use. They must fit in one pass.
    """
    batch_size = validate_integer("batch_size", batch_size, minimum=3)
    spec = TrainingSpec(
        Cluster(get_model_strategy(model)), model, loss_fn, batch_size, None, Tuning()
    )
    probe = _create_probe(spec, dataset)
    result = run_split_check(probe, len(probe.examples))
    errors = _compute_gradient_errors(probe)
    index = int(np.argmax(errors))
    cause = next(iter(result.findings), None)
    is_different = not errors[index] <= get_tolerance(probe.computation).value
    if cause is Cause.PADDING and result.padding_changes_only_weight:
        cause = Cause.WRONG_WEIGHT
    elif (
        cause in (None, Cause.BATCH_STATISTICS) and is_different and layers.list_batch_norms(model)
    ):
        cause = Cause.BATCH_NORMALIZATION
    name, remedy = (
        get_variable_name(model.trainable_variables[index]),
        result.get_remedy(cause) if cause else "",
    )
    verdict = Verdict(errors[index], name, cause and cause.value, remedy)
    if spec.cluster.is_chief:
        print(verdict)
    return verdict


def _create_probe(spec: TrainingSpec, dataset: Source) -> Probe:
    cluster, batch_size = spec.cluster, spec.get_batch_size(0)
    reader = DatasetReader(dataset, cluster, 0, batch_size)
    examples = reader.read_until(batch_size * cluster.worker_count)[:batch_size]
    if len(examples) < 3:
        raise InputError(
            f"`verify` needs at least 3 examples, but the dataset has {len(examples)}."
        )
    build_model(spec, reader)
    computation = Computation(spec, reader.spec, training=True)
    buffers = AccumulationBuffers(cluster.strategy, device=computation.context.device)
    buffers.trained_variables = spec.model.trainable_variables
    computation.targets = [GradientTarget(buffers, buffers.trained_variables, None, lambda: None)]
    return Probe(computation, examples, uses_gradients=True)


def _compute_gradient_errors(probe: Probe) -> list[float]:
    """By variable, relative to the gradient's largest entry. BatchNormalization uses its batch."""
    rows, variable_count = list(range(len(probe.examples))), len(probe.computation.target.variables)
    with probe.computation.run_trials(len(rows)):
        expected, actual = (
            _compute_gradients(probe.measure_rows(micro_batches), variable_count)
            for micro_batches in ([rows], [[row] for row in rows])
        )
    largest = max(np.abs(gradient).max(initial=0) for gradient in expected)
    if not largest > 0 or not all(np.isfinite(gradient).all() for gradient in expected):
        raise InputError(
            "The gradient of these examples is zero or not finite, so it shows nothing."
        )
    pairs = zip(actual, expected, strict=True)
    return [float(np.abs(left - right).max(initial=0) / largest) for left, right in pairs]


def _compute_gradients(measurement: Measurement, variable_count: int) -> list[np.ndarray]:
    """The gradient that an update would apply, by variable."""
    divisors = {PRIMARY_TERM: measurement.weight or np.nan, UNNORMALIZED_TERM: 1}
    gradients = [np.zeros(())] * variable_count
    for key, total in measurement.gradients.items():
        mean = total / divisors.get(key.term, measurement.example_count)
        gradients[key.index] = gradients[key.index] + mean
    return gradients
