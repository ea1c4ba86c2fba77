"""`python -m tfga.predict`, for the tasks that need no pretrained model."""

import json
import shutil

import keras
import numpy as np
import pytest
from PIL import Image

from tests.cli.helpers import TRAIN, assert_one_error
from tests.markers import distributed
from tests.processes import ROOT
from tfga.tasks import mnist, tiny_lm

PREDICT = "-m", "tfga.predict"


def run_predictions(network, *commands):
    """The exit status and the output of each list of flags, for the run in `run`."""
    commands = json.dumps([["--model_dir=run", *flags] for flags in commands])
    forks = network.start(ROOT / "tests/fork_commands.py", commands, "predict")
    return json.loads(forks.wait_for_exit().splitlines()[-1])


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_run(model_dir, model, **settings):
    model_dir.mkdir()
    model.save(model_dir / "model.keras")
    record = {"format": 1, "micro_batch_size": 2, **settings}
    (model_dir / "prediction.json").write_text(json.dumps(record))


def complete_greedily(model, prompt, max_count, length):
    tokens = [255, *prompt.encode()]
    start = len(tokens)
    while len(tokens) < start + max_count:
        tokens.append(int(np.argmax(model(np.array([tokens[-length:]]))[0, -1])))
    return bytes(tokens[start:]).partition(b"\xff")[0].decode(errors="replace")


@distributed
def test_rows_keep_their_order_and_columns_and_the_best_model_is_used(network, tmp_path):
    best, last = (tiny_lm.byte_transformer(8, width=8, depth=1) for _ in range(2))
    write_run(tmp_path / "run", last, task="byte_generation", length=8)
    best.save(tmp_path / "run/best.keras")
    # They are more than a chunk, and some are longer than the model's positions.
    rows = [{"id": n, "prompt": "xyz"[n % 3] * (1 + 7 * n % 11), "tags": [n]} for n in range(35)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = "--input=in.jsonl", "--max_new_tokens=2"
    results = run_predictions(
        network,
        [*flags, "--output=best.jsonl"],
        [*flags, "--output=last.jsonl", "--model_file=model.keras", "--micro_batch_size=5"],
    )
    assert [status for status, _ in results] == [0, 0], results
    assert all("completions reached the length limit" in output for _, output in results)
    for name, model in (("best", best), ("last", last)):
        expected = [x | {"prediction": complete_greedily(model, x["prompt"], 2, 8)} for x in rows]
        assert read_json_lines(tmp_path / f"{name}.jsonl") == expected


def test_bad_input_is_rejected_and_leaves_an_earlier_output(network, tmp_path):
    write_run(tmp_path / "run", mnist.image_mlp((4,)), task="mnist_classification")
    shutil.copytree(tmp_path / "run", tmp_path / "old", ignore=lambda *_: ["prediction.json"])
    Image.new("L", (28, 28)).save(tmp_path / "a.png")
    (tmp_path / "late.csv").write_text("path\n" + "a.png\n" * 40 + "absent.png\n")
    (tmp_path / "again.csv").write_text("path,Prediction\na.png,1\n")
    (tmp_path / "blank.csv").write_text('path\na.png\n\n""\na.png\n')
    (tmp_path / "out.csv").write_text("earlier")
    cases = {
        "--input=late.csv": ["late.csv, line 42", "absent.png"],
        "--input=again.csv": ["line 2", "would replace the column 'prediction'"],
        "--input=absent.csv": ["Cannot read absent.csv"],
        "--input=./out.csv": ["--output would replace --input"],
        "--input=blank.csv": ["line 4: 'path' is empty"],
        "--output=s3://bucket/a.csv": ["not a URL"],
        "--output=out.xlsx": ["must end in"],
        "--model_dir=absent": ["There is no best.keras or model.keras in absent"],
        "--model_dir=old": ["old has no prediction.json"],
        "--micro_batch_size=0": ["--micro_batch_size"],
    }
    commands = [["--input=a.png", "--output=out.csv", flag] for flag in cases]
    results = run_predictions(network, *commands)
    for (status, output), substrings in zip(results, cases.values(), strict=True):
        assert status == 2, output
        assert_one_error(output, *substrings)
    assert (tmp_path / "out.csv").read_text() == "earlier"


@distributed
def test_a_trained_image_model_labels_a_directory(network, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(5, 28, 28), dtype=np.uint8)
    labels = np.arange(5)
    np.savez(tmp_path / "a.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    (tmp_path / "new").mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"new/{index}.png")
    bindings = "DATA='a.npz'", "UPDATES=20", "WARMUP_UPDATES=0", "BATCH_SIZE=5"
    flags = "--gin_file=configs/mnist.gin", *(f"--gin_bindings={x}" for x in bindings)
    network.start(*TRAIN, "--model_dir=run", *flags).wait_for_exit()
    network.start(*PREDICT, "--model_dir=run", "--input=new", "--output=a.jsonl").wait_for_exit()
    probabilities = keras.ops.softmax(keras.models.load_model(tmp_path / "run/best.keras")(images))
    assert read_json_lines(tmp_path / "a.jsonl") == [
        {"path": f"{n}.png", "prediction": n, "probability": pytest.approx(float(row[n]), abs=1e-5)}
        for n, row in enumerate(probabilities)
    ]
