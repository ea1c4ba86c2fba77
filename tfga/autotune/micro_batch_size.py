"""Searching for a micro-batch size that fits in memory."""

import math

import tensorflow as tf

from tfga.autotune.benchmark import BenchmarkRunner
from tfga.engine.computation import Computation
from tfga.errors import InputError, RunError

_MB = 2**20
_RESERVED_BYTES = 200 * _MB  # Compiling the update comes after the trials.
_PEAK_OVER_ACTIVATIONS = 1.5
_LONG_TRIAL_SECONDS = 1.0  # By then a pass's fixed cost no longer shows.
_MAX_SLOWDOWN = 1.03  # Within it, the larger size is preferred.


def _get_budget_bytes(computation: Computation) -> int:
    budget_mb = computation.spec.tuning.memory_budget_mb
    return budget_mb * _MB if budget_mb else computation.policy.memory.get_budget_bytes()


def fits_one_example(computation: Computation, runner: BenchmarkRunner) -> bool:
    """On all workers. It is estimated first, since a process that exceeds host memory is killed."""
    cluster, policy = computation.spec.cluster, computation.policy
    free_bytes = _get_budget_bytes(computation) - policy.memory.get_used_bytes() - _RESERVED_BYTES
    # The backward pass holds its gradients beside the activations.
    max_bytes = (
        free_bytes
        / _PEAK_OVER_ACTIVATIONS
        / (cluster.local_replica_count if policy.memory.is_shared else 1)
    )
    # A GPU reports that it is out of memory, so there only a lower budget needs the estimate.
    is_estimated = policy.memory.is_shared or computation.spec.tuning.memory_budget_mb
    if is_estimated and cluster.is_true_on_any(
        runner.estimate_activation_bytes() > max(max_bytes, _MB)
    ):
        return False
    try:
        runner.measure_seconds(1)
    except tf.errors.ResourceExhaustedError:
        if runner.communicates:  # The others wait in a collective that this one has left.
            raise
        return cluster.is_true_on_all(False)
    return cluster.is_true_on_all(True)


def check_activations_fit(computation: Computation, runner: BenchmarkRunner) -> None:
    """Without a trial, since a process that exceeds host memory is killed or aborts."""
    memory = computation.policy.memory
    if not memory.is_shared:
        return
    activation_bytes = runner.estimate_activation_bytes()
    free_bytes = memory.get_budget_bytes() - memory.get_used_bytes()
    if computation.spec.cluster.is_true_on_any(activation_bytes > max(free_bytes, _MB)):
        raise RunError(
            f"Out of memory, even with one example at a time: its activations take about "
            f"{activation_bytes // _MB} MB. Remove `recompute=False`."
        )


def search_micro_batch_size(
    computation: Computation, runner: BenchmarkRunner, max_size: int, maximizes_throughput: bool
) -> tuple[int, float]:
    """Doubles the size from 1 up to `max_size`, in examples per replica.

    Args:
        maximizes_throughput: if True, selects the size with the lowest time per example. Otherwise
            selects the largest within the memory budget.

    Returns:
        The size, and the maximum length at which it is estimated to fit. That is infinite for
        examples of fixed shape, or when `micro_batch_tokens` is set.
    """
    spec, memory = computation.spec, computation.policy.memory
    cluster, budget = spec.cluster, _get_budget_bytes(computation)
    if spec.tuning.micro_batch_tokens and runner.length:
        return max_size, math.inf  # The token limit bounds memory.
    try:
        runner.measure_seconds(1)  # The first call also optimizes the graph.
    except tf.errors.ResourceExhaustedError as error:
        raise RunError("Out of memory, even with one example at a time.") from error
    baseline = memory.get_used_bytes()
    if cluster.is_true_on_any(baseline > budget):
        raise InputError(
            f"Training one example at a time takes {baseline // _MB} MB, which is over the memory "
            f"budget of {budget // _MB} MB."
        )

    def run_trial(size: int) -> tuple[float, float]:
        """The seconds, and how many times its memory would fit, on the worst worker."""
        times = []
        try:
            peak = memory.measure_peak_bytes(lambda: times.append(runner.measure_seconds(size)))
            if maximizes_throughput and min(times) < _LONG_TRIAL_SECONDS:
                times.append(runner.measure_seconds(size))
            seconds = min(times)
            headroom = (budget - _RESERVED_BYTES - baseline) / max(peak - baseline, _MB)
        except tf.errors.ResourceExhaustedError as error:
            if runner.communicates:  # The others wait in a collective that this one has left.
                raise RunError(
                    f"Out of memory in a trial of {size} examples. The replicas communicate in "
                    "the forward pass, so they cannot try again. Set a lower micro_batch_size."
                ) from error
            seconds, headroom = math.inf, 0
        all_seconds, headrooms = zip(*cluster.all_gather_object([seconds, headroom]), strict=True)
        return max(all_seconds), min(headrooms)

    size, best_size, best_seconds, best_headroom, slower_count = 1, 1, math.inf, 1.0, 0
    while True:
        seconds, headroom = run_trial(size)
        if seconds == math.inf:
            break
        slower_count += 1
        if not maximizes_throughput or seconds / size < best_seconds * _MAX_SLOWDOWN:
            best_size, best_headroom, slower_count = size, headroom, 0
            best_seconds = min(best_seconds, seconds / size)
        next_size = min(2 * size, max_size)
        has_peaked = maximizes_throughput and (slower_count == 2 or seconds > _LONG_TRIAL_SECONDS)
        # A process that exceeds host memory is killed, so the next size must be known to fit.
        if size == max_size or has_peaked or headroom < 1.1 * next_size / size:
            break
        size = next_size
    if runner.length is None:
        return best_size, math.inf
    safe_length = int(runner.length * math.sqrt(max(1, best_headroom)))
    return best_size, min(cluster.all_gather_object(safe_length))
