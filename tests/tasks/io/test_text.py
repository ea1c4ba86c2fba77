"""Reading lines and paragraphs."""

import gzip

import pytest

from tfga.errors import InputError
from tfga.tasks.io import text


def test_gzipped_text_is_split_into_paragraphs(tmp_path):
    path = tmp_path / "a.txt.gz"
    path.write_bytes(gzip.compress("\ufeffOne two \r\nthree\r\n \r\n\r\nFünf".encode()))
    assert list(text.split_paragraphs(text.read_lines(str(path)))) == ["One two\nthree", "Fünf"]


def test_a_line_is_read_whole_up_to_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_LENGTH", 200_000)
    path = tmp_path / "a.txt"
    path.write_text("a" * 200_000 + "\nb\n" + "c" * 200_001)
    lines = text.read_lines(str(path))
    assert [next(lines), next(lines)] == ["a" * 200_000 + "\n", "b\n"]
    with pytest.raises(InputError, match="line 3: the line is longer than the limit of 200,000"):
        next(lines)


def test_an_unknown_encoding_is_named(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    with pytest.raises(InputError, match="unknown encoding: utf-9"):
        list(text.read_lines(str(tmp_path / "a.txt"), "utf-9"))
