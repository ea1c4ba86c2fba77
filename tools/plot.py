"""Draws the manual's charts. It needs matplotlib.

python tools/plot.py speed RESULTS.jsonl docs/speed.png    # from `tools/bench.py --json`
python tools/plot.py curves MODEL_DIR... docs/fashion-mnist.png
"""

import itertools
import json
import pathlib
import sys

import matplotlib.pyplot as plt
import numpy as np

NAMES_BY_LABEL = {
    "tfga trainer": ["trainer"],
    "Keras on TensorFlow": ["keras", "keras-xla"],
    "Keras on JAX": ["keras-jax"],
    "PyTorch Accelerate": ["accelerate", "accelerate-compile"],
}


def read_json_lines(path: pathlib.Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def plot_speed(results: pathlib.Path) -> None:
    cases = [case for case in read_json_lines(results) if case["suite"] in ("speed", "quick")]

    def get_best_milliseconds(case: dict, names: list[str]) -> float:
        times = [
            result["milliseconds"] for name, result in case["results"].items() if name in names
        ]
        return min(times, default=np.nan)

    for index, (label, names) in enumerate(NAMES_BY_LABEL.items()):
        ratios = [
            get_best_milliseconds(case, names) / get_best_milliseconds(case, ["trainer"])
            for case in cases
        ]
        plt.bar(np.arange(len(cases)) + 0.2 * index - 0.3, ratios, 0.2, label=label)
    plt.xticks(range(len(cases)), [case["workload"] for case in cases], rotation=30, ha="right")
    plt.yscale("log")
    plt.yticks([0.5, 1, 2, 5, 10, 20], ["0.5", "1", "2", "5", "10", "20"])
    plt.ylabel("time per update, trainer = 1")


def plot_curves(*model_dirs: pathlib.Path) -> None:
    for model_dir, (style, width) in zip(
        model_dirs, itertools.cycle([("-", 5), ("-", 2.5), (":", 1.5)])
    ):
        lines = read_json_lines(model_dir / "metrics.jsonl")
        updates, losses = ([line[name] for line in lines] for name in ("update", "loss"))
        plt.plot(updates, losses, style, linewidth=width, label=model_dir.name)
    plt.xlabel("update")
    plt.ylabel("training loss")


if __name__ == "__main__":
    chart_name, *sources, output_path = sys.argv[1:]
    plt.figure(figsize=(8, 3.6), layout="constrained")
    {"speed": plot_speed, "curves": plot_curves}[chart_name](*map(pathlib.Path, sources))
    plt.legend()
    plt.savefig(output_path, dpi=100)
