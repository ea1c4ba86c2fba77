"""Benchmarks tfga against baselines. Each candidate has a process, and their repetitions alternate.

python tools/bench.py                     # every suite
python tools/bench.py speed --only=mlp-small --steps=4
"""

import argparse
import collections
import json
import pathlib
import runpy
import statistics

from benchmark import workloads
from benchmark.client import TOOLS_DIRECTORY, get_python
from benchmark.measurements import Result, compute_speedups, measure_candidates, measure_jobs
from benchmark.suites import OPTIONAL_SUITES, SUITES


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    list_gpus = runpy.run_path(str(TOOLS_DIRECTORY.parent / "tfga/cli/gpus.py"))[
        "list_visible_gpus"
    ]
    default_suites = [*SUITES, *(["gpu"] if list_gpus() else [])]
    parser.add_argument(
        "suites", nargs="*", default=default_suites, help=", ".join(SUITES | OPTIONAL_SUITES)
    )
    parser.add_argument("--only", help="comma-separated workloads")
    parser.add_argument("--seed", type=int, default=100, help="of the drawn workloads' sizes")
    parser.add_argument("--contenders", help="comma-separated candidates of the suite")
    parser.add_argument("--steps", type=int, help="micro-batches per update")
    parser.add_argument(
        "--turns", type=int, default=5, help="repetitions; 0 times only the first update"
    )
    parser.add_argument("--warm_up_turns", type=int, default=2, help="untimed repetitions")
    parser.add_argument("--seconds", type=float, default=0.5, help="the duration of a repetition")
    parser.add_argument("--torch_python", help="a Python with torch, accelerate, transformers")
    parser.add_argument("--jax_python", help="a Python that has jax and keras")
    parser.add_argument(
        "--compile_together",
        action="store_true",
        help="run the candidates' first updates at once, which distorts only those times",
    )
    parser.add_argument("--job_seconds", type=float, help="also time whole jobs of about this long")
    parser.add_argument("--job_contenders", default="trainer,fit", help="tfga's, for those jobs")
    parser.add_argument("--json", type=pathlib.Path, help="a file to append the results to")
    return parser.parse_args()


def print_result(name: str, result: Result, shows_copies: bool) -> None:
    copies = f" = {result.copies:.2f} copies" if shows_copies else ""
    error = "" if result.error is None else f"  error {result.error:.0e}"
    print(
        f"  {name:20}{result.milliseconds:9.2f} ms ±{result.spread:4.0%}"
        f"  first {result.first_seconds:5.1f} s"
        f"  peak {result.peak_mb:5.0f} MB{copies}"
        f"  working {result.working_mb:5.0f} MB{error}",
        flush=True,
    )


def run_case(
    suite: str, workload: str, steps: int, topology: str, names: list[str], flags
) -> dict[str, float]:
    """Prints and stores the measurements, and returns the speedup of each interface."""
    results = measure_candidates(workload, steps, topology, names, flags)
    print(f"\n{workload}, K={steps}, {topology}")
    for name, result in results.items():
        print_result(name, result, shows_copies="memory" in suite)
    speedups = compute_speedups(results)
    for interface, speedup in speedups.items():
        print(f"  {interface}: {speedup:.2f}x its fastest baseline", flush=True)
    jobs = measure_jobs(workload, steps, results, flags) if flags.job_seconds else {}
    for name, seconds in jobs.items():
        print(f"  whole job, {name}: {seconds:.1f} s", flush=True)
    if flags.json:
        case = {"suite": suite, "workload": workload, "steps": steps, "topology": topology}
        measurements = {
            "results": {name: vars(result) for name, result in results.items()},
            "leads": speedups,
            "jobs": jobs,
        }
        with flags.json.open("a") as output_file:
            print(json.dumps(case | measurements), file=output_file)
    return speedups


def run_suite(suite: str, flags) -> None:
    speedups_by_interface = collections.defaultdict(list)
    for workload, steps, topology, names in (SUITES | OPTIONAL_SUITES)[suite]:
        if flags.only and workload.removesuffix("-{seed}") not in flags.only.split(","):
            continue
        requested_names = flags.contenders.split(",") if flags.contenders else names
        names = [name for name in names if name in requested_names and get_python(name, flags)]
        if not names:
            continue
        workload = workload.format(seed=flags.seed)
        steps = flags.steps or steps or workloads.get_workload(workload).steps
        for interface, speedup in run_case(suite, workload, steps, topology, names, flags).items():
            speedups_by_interface[interface].append(speedup)
    for interface, speedups in speedups_by_interface.items():
        print(
            f"{suite}, {interface}: {statistics.geometric_mean(speedups):.2f}x in geometric "
            f"mean, and at least {min(speedups):.2f}x."
        )


def main() -> None:
    flags = parse_flags()
    if any(case[2] == "workers" for suite in flags.suites for case in SUITES.get(suite, [])):
        # Workers listen on every interface. By path, since importing tfga would load TensorFlow.
        module_path = TOOLS_DIRECTORY.parent / "tfga/cli/launcher/network_namespace.py"
        runpy.run_path(str(module_path))["enter_network_namespace"]()
    for suite in flags.suites:
        run_suite(suite, flags)


if __name__ == "__main__":
    main()
