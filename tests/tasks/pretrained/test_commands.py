"""The three fine-tuning jobs, from the user's file to predictions and exports."""

import csv
import gzip
import json
import pathlib
import subprocess
import sys

import keras
import keras_hub
import numpy as np
import pytest
from PIL import Image

from tests.helpers import list_checkpoints, read_metrics_log

ANSWERS = {
    "Which bird?": "A heron.",
    "Which number is it today?": "Seven.",
    "And the tree?": "Oak.",
}


def run_python(*arguments, exit_code=0):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == exit_code, result.stdout + result.stderr
    return result.stdout + result.stderr


def run_training(config, *flags, module="tfga.train", exit_code=0, **bindings):
    flags += tuple(f"--gin_bindings={name}={value!r}" for name, value in bindings.items())
    return run_python("-m", module, f"--gin_file=configs/{config}.gin", *flags, exit_code=exit_code)


def run_prediction(model_dir, input_path, output_name, *flags):
    output = model_dir.parent / output_name
    paths = f"--model_dir={model_dir}", f"--input={input_path}", f"--output={output}"
    run_python("-m", "tfga.predict", *paths, *flags)
    with output.open(newline="") as file:
        return list(csv.DictReader(file) if output.suffix == ".csv" else map(json.loads, file))


def load_equal_outputs(model_dir, task, preset, inputs, export_names):
    """The outputs of `model.keras`, after checking that the other exports give the same."""
    script, path = pathlib.Path(__file__).with_name("load_exports.py"), model_dir.parent / "x.npz"
    run_python(script, model_dir, task, preset, json.dumps(inputs), path)
    outputs = np.load(path)
    for name in export_names:
        np.testing.assert_allclose(outputs[name], outputs["keras"], atol=1e-5, rtol=1e-5)
    return outputs


def write_json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def create_chat_row(question, answer):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": messages}


@pytest.mark.parametrize(
    ("preset_name", "create_row", "first_text", "target_count"),
    [
        (
            "smollm2",
            create_chat_row,
            "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging "
            "Face<|im_end|>\n<|im_start|>user\nWhich bird?<|im_end|>\n<|im_start|>assistant\n"
            "A heron.<|im_end|>",
            5,
        ),
        (
            "distilgpt2",
            lambda question, answer: {"prompt": question + "\n", "completion": answer},
            "<|endoftext|>Which bird?\nA heron.<|endoftext|>",
            5,
        ),
    ],
    ids=["chat", "completion"],
)
def test_a_language_model_learns_answers_with_lora(
    request, tmp_path, preset_name, create_row, first_text, target_count
):
    preset, model_dir = request.getfixturevalue(preset_name), tmp_path / "run"
    rows = [create_row(*pair) for pair in ANSWERS.items()]
    settings = {
        "TEXT_FILE": write_json_lines(tmp_path / "train.jsonl", rows),
        "VALIDATION_FILE": write_json_lines(tmp_path / "validation.jsonl", rows[:1]),
        "PRESET": preset,
        "LORA_RANK": 8,
        "LEARNING_RATE": 2e-2,
    }
    settings |= {"UPDATES": 80, "BATCH_SIZE": 3, "MICRO_BATCH_SIZE": 2, "CHECKPOINT_EVERY": 40}
    output = run_training("finetune_lm", f"--model_dir={model_dir}", **settings)
    assert "3 examples to train on, 1 to validate on" in output
    predicted = run_prediction(model_dir, settings["TEXT_FILE"], "predictions.jsonl")
    assert predicted == [
        row | {"prediction": answer} for row, answer in zip(rows, ANSWERS.values(), strict=True)
    ]
    sizes = [path.stat().st_size for path in list_checkpoints(model_dir)]
    assert max(sizes) < 0.05 * (model_dir / "model.keras").stat().st_size
    outputs = load_equal_outputs(model_dir, "CausalLM", preset, [first_text], ["preset", "adapter"])
    losses = keras.losses.sparse_categorical_crossentropy(
        outputs["tokens"][1:], outputs["keras"][0, :-1], from_logits=True
    )
    logged_loss = read_metrics_log(model_dir)[-1]["eval_loss"]
    assert np.mean(losses[-target_count:]) == pytest.approx(logged_loss, abs=1e-5)


def test_a_language_model_on_plain_text_passes_verify(tmp_path, distilgpt2):
    rows = [{"text": f"Item {n} is {'very ' * (n % 3)}blue."} for n in range(40)]
    settings = {"TEXT_FILE": write_json_lines(tmp_path / "a.jsonl", rows), "PRESET": distilgpt2}
    assert "Exact" in run_training("finetune_lm", "--verify", LORA_RANK=4, **settings)


def test_a_text_classifier_shares_its_labels_with_the_validation_file(tmp_path, distilbert):
    texts = {1: "{} cats and dogs", 2: "{} percent on shares", 10: "rain for {} days"}
    rows = [(texts[k].format(n) + " again" * (n % 12), k) for k in texts for n in range(32)]
    with gzip.open(tmp_path / "train.csv.gz", "wt") as file:
        csv.writer(file, delimiter=";").writerows([("Sentence", "Topic"), *rows])
    # It lacks the first class, so a numbering of its own would differ.
    validation = [{"sentence": texts[k].format(n), "topic": k} for k in (2, 10) for n in (50, 60)]
    model_dir, settings = tmp_path / "run", {"TEXT_COLUMN": "sentence", "LABEL_COLUMN": "topic"}
    settings |= {
        "DATA_FILE": f"{tmp_path}/train.csv.gz",
        "VALIDATION_FILE": write_json_lines(tmp_path / "validation.jsonl", validation),
        "PRESET": distilbert,
    }
    settings |= {"LENGTH": 16, "BATCH_SIZE": 16, "EPOCHS": 3, "LORA_RANK": 2, "LEARNING_RATE": 5e-3}
    flags = "--workers=1", f"--model_dir={model_dir}"
    output = run_training("finetune_classifier", *flags, module="tfga.launch", **settings)
    assert "96 rows, 6 truncated to 16 tokens, 3 labels ('1': 32, '2': 32, '10': 32)" in output
    assert "train.csv.gz is unchanged" in output  # The launcher's download step tokenized it.
    last = read_metrics_log(model_dir)[-1]
    assert (last["update"], last["eval_accuracy"], last["eval_macro_f1"]) == (18, 1, 1)
    new_texts = ["=rain for 99 days again", "7 cats and dogs", "5 percent on shares"]
    new_rows = [{"id": -index, "Sentence": text} for index, text in enumerate(new_texts)]
    new_path = write_json_lines(tmp_path / "new.jsonl", new_rows)
    flags = "--model_file=model.keras", "--micro_batch_size=2"
    predicted = run_prediction(model_dir, new_path, "predictions.csv", *flags)
    assert [list(row.values())[:3] for row in predicted] == [
        ["0", "'=rain for 99 days again", "10"],
        ["-1", "7 cats and dogs", "1"],
        ["-2", "5 percent on shares", "2"],
    ]
    export_names = ["preset", "adapter"]
    outputs = load_equal_outputs(model_dir, "TextClassifier", distilbert, new_texts, export_names)
    expected = np.max(keras.ops.softmax(outputs["keras"]), 1)
    np.testing.assert_allclose([float(row["probability"]) for row in predicted], expected, 0, 1e-5)
    # The run is complete, so this call would only export it, under labels that it never learned.
    relabelled = [{"sentence": text, "topic": topic + 100} for text, topic in rows]
    settings["DATA_FILE"] = settings["VALIDATION_FILE"] = write_json_lines(
        tmp_path / "b.jsonl", relabelled
    )
    settings |= {"EPOCHS": None, "UPDATES": 18, "Task.on_data_change": "restart"}
    output = run_training(
        "finetune_classifier", f"--model_dir={model_dir}", exit_code=2, **settings
    )
    assert "has the labels" in output
    for path in (model_dir / "labels.json", model_dir / "preset/labels.json"):
        assert json.loads(path.read_text()) == ["1", "2", "10"]


def test_a_classifier_with_segment_ids_passes_verify(tmp_path, create_shallow_preset):
    preset = create_shallow_preset("sentence-transformers/all-MiniLM-L6-v2", num_hidden_layers=1)
    rows = [{"text": "one more " * (1 + n % 5) + str(n), "label": n % 2} for n in range(40)]
    path = write_json_lines(tmp_path / "data.jsonl", rows)
    assert "Exact" in run_training("finetune_classifier", "--verify", DATA_FILE=path, PRESET=preset)


def save_small_resnet(directory):
    models = keras_hub.models
    backbone = models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
    converter = keras_hub.layers.ResNetImageConverter((64, 64), scale=1 / 127.5, offset=-1)
    preprocessor = models.ResNetImageClassifierPreprocessor(converter)
    models.ResNetImageClassifier(backbone, 5, preprocessor).save_to_preset(directory)
    return directory


def test_an_image_classifier_learns_from_directories_in_mixed_precision(tmp_path):
    rng, colors = np.random.default_rng(0), ["red", "green", "blue"]
    for split, count in (("train", 16), ("validation", 2), ("new", 1)):
        for channel, color in enumerate(colors):
            (tmp_path / split / color).mkdir(parents=True)
            for index in range(count):
                pixels = rng.integers(100, size=(*rng.integers(20, 40, 2), 3), dtype=np.uint8)
                pixels[..., channel] += 150
                Image.fromarray(pixels).save(tmp_path / split / color / f"{index}.png")
    model_dir, preset = tmp_path / "run", save_small_resnet(f"{tmp_path}/preset")
    settings = {"DATA_DIR": f"{tmp_path}/train", "VALIDATION_DIR": f"{tmp_path}/validation"}
    settings |= {"PRESET": preset, "IMAGE_SIZE": 16, "Runtime.precision": "mixed_bfloat16"}
    settings |= {"EPOCHS": 3, "BATCH_SIZE": 8, "MICRO_BATCH_SIZE": 3, "LEARNING_RATE": 2e-2}
    run_training("finetune_image_classifier", f"--model_dir={model_dir}", **settings)
    assert read_metrics_log(model_dir)[-1]["eval_macro_f1"] == 1
    predicted = run_prediction(model_dir, tmp_path / "new", "a.jsonl", "--model_file=model.keras")
    assert [(row["path"], row["prediction"]) for row in predicted] == [
        (f"{color}/0.png", color) for color in sorted(colors)
    ]
    image = np.asarray(Image.open(tmp_path / "new/blue/0.png")).tolist()
    outputs = load_equal_outputs(model_dir, "ImageClassifier", preset, [image], ["preset"])
    expected = np.max(keras.ops.softmax(outputs["keras"]))
    assert predicted[0]["probability"] == pytest.approx(expected, abs=1e-5)
