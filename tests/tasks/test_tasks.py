"""The shipped readers and configs."""

import gzip
import inspect
import json

import numpy as np
import pytest

import tfga
from tests.markers import distributed
from tests.processes import ROOT
from tfga.cli.gin_registry import GIN_NAMES
from tfga.tasks import mnist, sampling, text, tiny_lm
from tfga.tasks.corpus import Corpus


def test_text_is_split_into_examples_losslessly(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes("\ufeffOne two \r\nthree\r\n \r\n\r\nFünf".encode())
    assert list(text.read_texts(str(path))) == ["One two\nthree", "Fünf"]
    corpus = tiny_lm.byte_corpus(str(path), length=4)
    full_corpus = Corpus(corpus.fetch, corpus.train, np.sort([*corpus.train, *corpus.held_out]))
    targets = [example["targets"].numpy() for example in sampling.held_out_examples(full_corpus)]
    assert (
        bytes(np.concatenate(targets).tolist()) == b"One two\nthree\xff" + "Fünf".encode() + b"\xff"
    )
    with pytest.raises(tfga.InputError, match=r"Cannot read .*absent\.txt"):
        tiny_lm.byte_corpus(str(tmp_path / "absent.txt"))


def test_shuffled_epochs_seek_to_any_position():
    corpus = Corpus(lambda indices: indices, np.arange(7), np.arange(0))

    def read_examples(start, count, seed=0):
        return list(
            sampling.shuffled_epochs(corpus, seed).open(start).take(count).as_numpy_iterator()
        )

    stream = read_examples(0, 21)
    assert sorted(stream[:7]) == sorted(stream[7:14]) == list(range(7))
    assert stream[:7] != stream[7:14]
    assert read_examples(0, 21, seed=1) != stream
    assert read_examples(10, 11) == stream[10:]
    assert sorted(read_examples(7 * 10**12, 7)) == list(range(7))


@pytest.fixture
def images(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"x_train": (9, 28, 28), "y_train": (9,), "x_test": (3, 28, 28), "y_test": (3,)}
    arrays = {name: rng.integers(10, size=shape, dtype=np.uint8) for name, shape in shapes.items()}
    np.savez(tmp_path / "images.npz", **arrays)
    return arrays


def test_images_come_from_npz_or_idx_files(tmp_path, images):
    names = [
        "train-images-idx3-ubyte.gz",
        "TRAIN-LABELS.idx1-ubyte",
        "t10k-images-idx3-ubyte",
        "t10k-labels.gz",
    ]
    (tmp_path / "idx").mkdir()
    for name, array in zip(names, images.values(), strict=True):
        raw = (
            bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">i4").tobytes() + array.tobytes()
        )
        (tmp_path / "idx" / name).write_bytes(gzip.compress(raw) if name.endswith("gz") else raw)
    for source in ("images.npz", "idx"):
        x, y = next(
            iter(sampling.held_out_examples(mnist.image_corpus(str(tmp_path / source))).batch(9))
        )
        np.testing.assert_array_equal(x, images["x_test"])
        np.testing.assert_array_equal(y, images["y_test"])
    (tmp_path / "idx" / names[2]).write_bytes(b"\0\0\x08\x03short")
    with pytest.raises(tfga.InputError, match="t10k-images-idx3-ubyte as IDX"):
        mnist.image_corpus(f"{tmp_path}/idx/")


@distributed
def test_the_shipped_configs_pass_verify(network, images):
    commands = [
        ["--gin_file=configs/tiny_lm.gin", "--gin_bindings=byte_transformer.depth=1"],
        ["--gin_file=configs/contrastive.gin"],
        [
            "--gin_file=configs/mnist.gin",
            "--gin_bindings=DATA='images.npz'",
            "--gin_bindings=Task.model=@image_cnn()",
        ],
    ]
    forks = network.start(
        ROOT / "tests/fork_commands.py", json.dumps([[*flags, "--verify"] for flags in commands])
    )
    for status, output in json.loads(forks.wait_for_exit().splitlines()[-1]):
        assert (status, "Exact" in output) == (0, True), output


def test_whether_an_example_is_held_out_does_not_depend_on_the_other_rows(tmp_path):
    def read_held_out(name, paragraphs):
        (tmp_path / name).write_text("\n\n".join(paragraphs))
        examples = sampling.held_out_examples(tiny_lm.byte_corpus(str(tmp_path / name)))
        return {bytes(example["targets"].numpy().tolist()) for example in examples}

    paragraphs = [f"Paragraph {index}." for index in range(300)]
    held_out = read_held_out("a.txt", paragraphs)
    assert 15 < len(held_out) < 45
    assert read_held_out("b.txt", ["A title", *paragraphs[::-1]]) - {b"A title\xff"} == held_out


def test_the_manual_lists_each_shipped_gin_function_with_its_arguments():
    manual = (ROOT / "docs/fine-tuning.md").read_text()
    modules = [functions for module, functions in GIN_NAMES.items() if module != "tfga"]
    for name, function in (item for functions in modules for item in functions.items()):
        parameters = inspect.signature(function).parameters.values()
        signature = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])
        assert f"`{name}{signature}`" in manual
