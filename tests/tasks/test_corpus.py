"""Splitting, caching and sampling a corpus."""

import os
import pathlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfga
from tests.helpers import NO_XLA
from tfga.cli.prediction_record import check_labels_are_unchanged, write_prediction_record
from tfga.storage.selection import open_directory
from tfga.tasks import sampling, tiny_lm
from tfga.tasks.corpus import Corpus, load_corpus
from tfga.tasks.records import RecordEncoder


def read_examples(corpus, indices):
    return list(corpus.fetch(tf.data.Dataset.from_tensor_slices(indices)).as_numpy_iterator())


def test_nothing_is_held_out_beside_a_validation_file(tmp_path):
    (tmp_path / "train.txt").write_text("a\n\nb\n\nc")
    (tmp_path / "validation.jsonl").write_text('{"text": "y"}\n{"text": "z"}')
    corpus = tiny_lm.byte_corpus(
        str(tmp_path / "train.txt"), validation_path=str(tmp_path / "validation.jsonl")
    )
    for indices, expected in ((corpus.train, b"abc"), (corpus.held_out, b"yz")):
        assert bytes(x["targets"][0] for x in read_examples(corpus, indices)) == expected
    (tmp_path / "empty.txt").write_text("\n")
    with pytest.raises(tfga.InputError, match=r"empty\.txt has 0 examples"):
        tiny_lm.byte_corpus(str(tmp_path / "train.txt"), validation_path=f"{tmp_path}/empty.txt")


def test_a_finished_run_refuses_other_texts_of_the_same_lengths(tmp_path):
    def train_on_texts(name, texts):
        (tmp_path / name).write_text("\n\n".join(texts))
        corpus = tiny_lm.byte_corpus(str(tmp_path / name), validation_path=str(tmp_path / name))
        components = (
            tiny_lm.byte_transformer(4, 4, 0),
            keras.optimizers.SGD(),
            tiny_lm.next_byte_loss,
        )
        trainer = tfga.Trainer(*components, 3, 3, model_dir=tmp_path / "run", tuning=NO_XLA)
        trainer.train(sampling.shuffled_epochs(corpus), epochs=1)

    train_on_texts("a.txt", ["a", "bb", "ccc"])
    with pytest.raises(tfga.InputError, match="it is other data"):
        train_on_texts("b.txt", ["x", "yy", "zzz"])


def test_a_run_refuses_other_labels(tmp_path):
    model_dir = open_directory(tmp_path)
    write_prediction_record(model_dir, {"labels": ["Cat", 1]}, 2)
    check_labels_are_unchanged(model_dir, {"labels": ("cat", "1")})
    with pytest.raises(tfga.InputError, match="labels 'cat', '1', but the data has 'dog', '1'"):
        check_labels_are_unchanged(model_dir, {"labels": ("dog", 1)})


@pytest.fixture
def load_numbers(tmp_path, monkeypatch):
    """Returns a file's numbers times a factor, and whether it had to encode them."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def load_file(path, factor=1):
        encoded_paths = []

        def encode_file(file, log_lines):
            encoded_paths.append(file)
            return ([factor * int(word)] for word in pathlib.Path(file).read_text().split())

        corpus = load_corpus(RecordEncoder(encode_file, factor), tf.identity, str(path), None, 0.5)
        indices = np.sort([*corpus.train, *corpus.held_out])
        return np.concatenate(read_examples(corpus, indices)).tolist(), bool(encoded_paths)

    return load_file


def test_a_file_is_encoded_again_only_if_it_or_a_setting_has_changed(tmp_path, load_numbers):
    path = tmp_path / "numbers.txt"
    path.write_text("1 2 3")
    assert load_numbers(path) == ([1, 2, 3], True)
    assert load_numbers(path) == ([1, 2, 3], False)
    status = path.stat()
    path.write_text("1 2 4")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load_numbers(path) == ([1, 2, 4], True)
    (entry,) = (tmp_path / "cache/tfga/records").iterdir()  # The outdated one is removed.
    assert entry.stat().st_mode & 0o077 == 0
    os.utime(entry, (0, 0))
    assert load_numbers(path, factor=2) == ([2, 4, 8], True)
    assert not entry.exists()  # It was unused for too long.


def test_a_damaged_or_unwritable_cache_changes_no_result(tmp_path, load_numbers, monkeypatch):
    path = tmp_path / "numbers.txt"
    path.write_text("1 2 3")
    load_numbers(path)
    (entry,) = (tmp_path / "cache/tfga/records").iterdir()
    entry.write_bytes(entry.read_bytes()[:-30])
    assert load_numbers(path) == ([1, 2, 3], True)
    assert load_numbers(path) == ([1, 2, 3], False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    assert load_numbers(path) == ([1, 2, 3], True)


def test_augmentation_depends_on_the_position_alone():
    def add_noise(index, seed):
        return tf.cast(index, tf.float32) + tf.random.stateless_uniform([], seed)

    corpus = Corpus(lambda indices: indices, np.arange(3), np.arange(0))
    epochs = sampling.shuffled_epochs(corpus, augment=add_noise)
    stream = list(epochs.open(0).take(9).as_numpy_iterator())
    assert len(set(stream)) == 9
    assert list(epochs.open(4).take(5).as_numpy_iterator()) == stream[4:]


def test_a_short_run_has_a_short_warmup():
    assert [sampling.count_warmup_updates(count) for count in (3, 40, 300)] == [0, 4, 10]
