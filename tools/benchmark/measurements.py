"""Timing candidates side by side: their updates in alternating repetitions, and whole jobs."""

import dataclasses
import math
import statistics
import sys
import time

import numpy as np

from benchmark import workloads
from benchmark.client import Candidate, get_python
from benchmark.suites import BASELINES, COMPARISONS, TFGA_CANDIDATES


@dataclasses.dataclass
class Result:
    turns: list[float]  # Milliseconds per update, for each repetition.
    milliseconds: float  # Their median.
    spread: float  # Half the range of the repetitions, as a fraction of the median.
    first_seconds: float
    peak_mb: float  # Above that of the process with its libraries loaded.
    working_mb: float  # What an update takes beyond the process at rest.
    copies: float | None
    error: float | None  # The largest difference from the full batch's weights after one update.


def measure_candidates(
    workload: str, steps: int, topology: str, names: list[str], flags
) -> dict[str, Result]:
    candidates, first_responses, timings, last_responses = [], {}, {name: [] for name in names}, {}
    working_bytes = {}

    def get_update_count(seconds_per_update: float) -> int:
        # Even, so that each candidate takes the same texts.
        return 2 * math.ceil(flags.seconds / seconds_per_update / 2)

    try:
        for name in names:
            candidates.append(Candidate(name, workload, steps, topology, get_python(name, flags)))
        for candidate in candidates:
            candidate.read_response()  # Nothing is timed until all have loaded.
        for candidate in candidates if flags.compile_together else ():
            candidate.send_request(1)
            candidate.send_request(workloads.get_workload(workload).updates_per_epoch)
        for candidate in candidates:
            first = (
                candidate.read_response() if flags.compile_together else candidate.run_updates(1)
            )
            last_responses[candidate.name] = first_responses[candidate.name] = first
            timings[candidate.name].append(1000 * first_responses[candidate.name]["seconds"])
        for candidate in candidates if flags.compile_together else ():
            candidate.read_response()
        for _ in range(flags.turns + flags.warm_up_turns if flags.turns else 0):
            for candidate in candidates:
                name = candidate.name
                update_count = get_update_count(timings[name][-1] / 1000)
                last_responses[name] = candidate.run_updates(update_count)
                timings[name].append(1000 * last_responses[name]["seconds"] / update_count)
        for candidate in candidates:
            candidate.send_request("working")
            working_bytes[candidate.name] = candidate.read_response()["peak"]
    finally:
        for candidate in candidates:
            candidate.stop_processes()
    results = {}
    for name in names:
        del timings[name][: -max(1, flags.turns)]
        median, error = statistics.median(timings[name]), None
        if name in TFGA_CANDIDATES and "big-batch" in first_responses:
            actual, expected = (first_responses[key]["weights"] for key in (name, "big-batch"))
            error = np.abs(np.subtract(actual, expected)).max()
            if not error <= 1e-5:
                sys.exit(f"{name} on {workload} is {error:.1e} away from the full batch.")
        peak, weight_bytes = last_responses[name]["peak"], last_responses[name]["weight_bytes"]
        spread = (max(timings[name]) - min(timings[name])) / 2 / median
        results[name] = Result(
            timings[name],
            median,
            spread,
            first_responses[name]["seconds"],
            peak / 2**20,
            working_bytes[name] / 2**20,
            peak / weight_bytes if weight_bytes else None,
            error,
        )
    return results


def compute_speedups(results: dict[str, Result]) -> dict[str, float]:
    """The speedup of each interface over its baseline. Pairing the repetitions cancels drift."""
    speedups = {}
    for interface, groups in COMPARISONS.items():
        measured_groups = [[results[name] for name in group if name in results] for group in groups]
        if all(measured_groups):
            tfga_result, baseline_result = (
                min(group, key=lambda result: result.milliseconds) for group in measured_groups
            )
            speedups[interface] = float(
                np.median(np.divide(baseline_result.turns, tfga_result.turns))
            )
    return speedups


def measure_job_seconds(name: str, workload: str, steps: int, update_count: int, flags) -> float:
    """From the start of a new process until it has saved the model."""
    start_time = time.perf_counter()
    candidate = Candidate(name, workload, steps, "device", get_python(name, flags))
    try:
        candidate.read_response()
        for request in (update_count, "save"):
            candidate.send_request(request)
            candidate.read_response()
        return time.perf_counter() - start_time
    finally:
        candidate.stop_processes()


def measure_jobs(workload: str, steps: int, results: dict[str, Result], flags) -> dict[str, float]:
    """The seconds for as many updates as the fastest baseline makes in `flags.job_seconds`.

    Of the baselines, only the one runs that its first and later updates predict to finish first.
    """
    baselines = {name: results[name] for name in BASELINES if name in results}
    fastest_seconds = min(result.milliseconds for result in baselines.values()) / 1000
    count = math.ceil(flags.job_seconds / fastest_seconds)
    estimates = {
        name: x.first_seconds + count * x.milliseconds / 1000 for name, x in baselines.items()
    }
    names = [name for name in flags.job_contenders.split(",") if name in results]
    names.append(min(estimates, key=estimates.get))
    return {name: measure_job_seconds(name, workload, steps, count, flags) for name in names}
