"""Reading tables in each format."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import tracemalloc
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from tfga.errors import InputError
from tfga.tasks.io import text
from tfga.tasks.io.tables import is_table, read_rows

ROWS = [["Fine, thanks", "good"], ['Café "Zoë"; no', "bad"]]
OBJECTS = [{"text": row[0], "Label": row[1]} for row in ROWS]
CSV = 'text,label\n"Fine, thanks",good\n"Café ""Zoë""; no",bad\n'
FIRST_CSV = 'text,label\n"Fine, thanks",good\n'
JSON_LINES = "".join(json.dumps(row) + "\n" for row in OBJECTS)
CHAT_COLUMNS = [["messages"], ["prompt", "completion"], ["text"]]


def create_parquet(objects):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects), file)
    return file.getvalue()


def create_workbook(*sheets):
    workbook, file = openpyxl.Workbook(), io.BytesIO()
    for index, rows in enumerate(sheets):
        sheet = workbook.create_sheet(f"S{index}")
        for row in rows:
            sheet.append(row)
    workbook.save(file)
    return file.getvalue()


def create_zip():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.csv", CSV)
    return file.getvalue()


@pytest.fixture
def read_file(tmp_path):
    def read_content(name, content, column_sets=(("text", "label"),), encoding=None):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_rows(str(path), column_sets, encoding))

    return read_content


def get_texts(rows):
    return [[row.get_text("text"), row.get_text("label")] for row in rows]


def get_test_id(value):
    """Leaves out contents, whose timestamps would differ between xdist workers."""
    return value[:30] if isinstance(value, str) else "bytes"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.unknown", CSV),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CSV.replace("\n", "\r").encode("utf-16")),
        ("a.csv", '"Reviews, 2024\n\n' + CSV.replace("text,label", " Text , LABEL") + ",\n\n"),
        ("a.csv", CSV.replace("text,label", 'text,label,"wrapped\nname"')),
        ("a.csv", 'id;label;text;\n1;good;Fine, thanks;\n\n2;bad;"Café ""Zoë""; no";'),
        ("a.csv", 'label,text\ngood, "Fine, thanks"\nbad, "Café ""Zoë""; no"\n'),
        ("a.csv", f'\ufeff{FIRST_CSV}\ufeff"text","label"\n"Café ""Zoë""; no",bad\n'),
        ("a.csv", f'{FIRST_CSV}id,Label,Text\n7,bad,"Café ""Zoë""; no"\n'),
        ("a.tsv", 'text\tlabel\nFine, thanks\tgood\n"Café ""Zoë""; no"\tbad\n'),
        ("a.tsv", 'text\tlabel\nFine, thanks\tgood\ntext\tlabel\nCafé "Zoë"; no\tbad\n'),
        ("a.CSV.GZ", gzip.compress(CSV.encode("utf-16"))),
        ("a.csv.gz", CSV),
        ("a.JSONL", "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n\ufeff")),
        ("a.jsonl.gz", gzip.compress(JSON_LINES.encode())),
        ("a.json", JSON_LINES),
        ("a.json", json.dumps(OBJECTS)),
        ("a.json.gz", gzip.compress(json.dumps(OBJECTS, indent=2).encode())),
        ("a.parquet", create_parquet([*OBJECTS, {}])),
        ("a.xlsx", create_workbook([["Notes"]], [["Reviews"], [], ["Text", "Label"], *ROWS, []])),
    ],
    ids=get_test_id,
)
def test_a_table_reads_the_same_however_it_was_saved(read_file, name, content):
    assert get_texts(read_file(name, content)) == ROWS


def test_a_named_encoding_is_used(read_file):
    assert get_texts(read_file("a.csv", CSV.encode("cp1252"), encoding="cp1252")) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "T\ntext,class\na,1\n", "line 2: there is no column 'label'. Found: 'text', 'cl"),
        ("a.csv", "text,label,Label\na,1,2\n", "two columns are called 'label'"),
        ("a.csv", 'text,label\n"a\nb",1\nc, d,1\n', "line 4: 3 fields"),
        ("a.csv", "text,label\na\n", "line 2: 1 fields"),
        ("a.csv", "text,label\na,1\nb,\n", "line 3: 'label' is empty"),
        ("a.csv", 'text,label\n"a,1\nb,2\n', "line 2: a quote is out of place"),
        ("a.csv", CSV.encode("cp1252"), "line 3: not utf-8 text.*cp1252"),
        ("a.csv", ("BMW\n" + CSV).encode("cp1252"), "line 4: not utf-8 text.*cp1252"),
        ("a.csv", "\n", "is empty"),
        ("a.csv", "text,label\n,\n", "has no rows"),
        ("a.csv", "text,label\na,1\nb,#DIV/0!\n", "line 3: 'label' is #DIV/0!"),
        ("a.tsv", 'label\ttext\npos\t"one\ntwo\tthree"\n', "line 2: this is either one quoted"),
        ("a.jsonl", JSON_LINES + '{"text": "b"}', "line 3: there is no column 'label'"),
        ("a.jsonl", JSON_LINES + '{"text"\n' + JSON_LINES, "line 3: not JSON Lines"),
        ("a.jsonl", JSON_LINES + '"text"\n', "line 3: not JSON Lines"),
        ("a.jsonl", '{"text": ["a"], "label": 1}', "line 1: expected text or a number"),
        ("a.jsonl", '{"text": "cut \\ud83d", "label": 1}', "line 1: 'text' has the lone surrogate"),
        ("a.json", "[]", "has no rows"),
        ("a.json", json.dumps(OBJECTS)[:-1], "truncated"),
        ("a.json", json.dumps([*OBJECTS, {"a": 1}], indent=1), "line 10, row 3: there is no"),
        ("a.json", json.dumps({"data": OBJECTS}, indent=1), "Found: 'data'"),
        ("a.parquet", create_parquet([{"text": "a"}]), "there is no column 'label'"),
        ("a.parquet", create_parquet([*OBJECTS, {"text": "a"}]), "row 3: 'label' is empty"),
        ("a.xlsx", create_workbook([["text", "label"], ["a"]]), "'S0', row 2: 'label' is empty"),
        ("a.xlsx", create_workbook([["text", "class"]]), "row 1: there is no column 'label'"),
        ("a.xlsx", create_workbook(*[[["text", "label"], *ROWS]] * 2), "several sheets"),
    ],
    ids=get_test_id,
)
def test_a_bad_table_is_rejected_with_its_location(read_file, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        get_texts(read_file(name, content))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.zip", create_zip(), "zip format"),
        ("a.csv.bz2", bz2.compress(CSV.encode()), "bz2 format"),
        ("a.csv.xz", lzma.compress(CSV.encode()), "xz format"),
        ("a.jsonl.zst", pyarrow.compress(JSON_LINES.encode(), "zstd", asbytes=True), "zst format"),
        ("a.pdf", b"%PDF-1.7\n1 0 obj\n", "PDF"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600), "Office file"),
        ("a.csv", bytes(range(255, -1, -1)), "control bytes"),
        ("a.csv", create_parquet(OBJECTS), "extension .parquet"),
        ("a.csv.gz", gzip.compress(CSV.encode())[:-12], "gzip data is truncated"),
        ("a.parquet", create_parquet(OBJECTS)[:-12], "as Parquet"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.parquet.gz", gzip.compress(create_parquet(OBJECTS)), "Decompress it"),
        ("a.xlsx", CSV, "not an xlsx workbook"),
        ("a.xlsx", create_zip(), "not an xlsx workbook"),
    ],
    ids=get_test_id,
)
def test_an_unreadable_format_is_named(read_file, name, content, cause):
    with pytest.raises(InputError, match=cause) as error:
        read_file(name, content)
    assert "cp1252" not in str(error.value)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet", "a.xlsx"])
def test_a_directory_is_rejected(tmp_path, name):
    (tmp_path / name).mkdir()
    with pytest.raises(InputError, match="Is a directory"):
        list(read_rows(str(tmp_path / name), [["text"]]))


@pytest.mark.parametrize(
    ("content", "expected_texts"),
    [
        ('text\tlabel\n"a\nb\tc"\t0\n', ["a\nb\tc"]),
        ('"text"\t"label"\n"a\t0\nb"\t1\n', ["a\t0\nb"]),
        ('text\tlabel\n"a\t0\n""b"""\t1\n', ['a\t0\n"b"']),
        ('text\tlabel\n"a\t0\nb"\t1\n5" disk\t0\n', ['"a', 'b"', '5" disk']),
        ('text\tlabel\n"a" b\t0\n', ['"a" b']),
    ],
)
def test_tsv_quoting_is_inferred_from_the_whole_file(read_file, content, expected_texts):
    assert [row.get_text("text") for row in read_file("a.tsv", content)] == expected_texts


def test_fields_keep_every_column_and_leading_spaces(read_file):
    rows = read_file("a.csv", ',Text,note,note,\n0," a, b", c,d,\n1, e\n', [["text"]])
    assert [row.fields for row in rows] == [
        {"": "0", "Text": " a, b", "note": " c", "note.1": "d"},
        {"": "1", "Text": " e", "note": "", "note.1": ""},
    ]


def test_a_single_required_column_does_not_confuse_cells_with_headers(read_file):
    def read_column(name, content):
        return [row.get_text("text") for row in read_file(name, content, [["text"]])]

    assert read_column("a.csv", 'text\n"a, b"\nc; d\nText\n') == ["a, b", "c; d", "Text"]
    assert read_column("a.tsv", "text\na, b\n") == ["a, b"]
    assert read_column("a.txt", "\ttext\n0\ta\n") == ["a"]
    assert read_column("a.csv", "text,kind\na,text\n") == ["a"]
    with pytest.raises(InputError, match=r"line 2: 2 fields.*Put quotes"):
        read_column("a.csv", "text\na, b\n")


def test_each_json_row_can_have_another_column_set(read_file):
    content = '{"text": "a"}\n{"prompt": "b", "completion": "c"}\n'
    rows = read_file("a.jsonl", content, CHAT_COLUMNS)
    assert [row.has_column("text") for row in rows] == [True, False]
    with pytest.raises(InputError, match=r"line 3: expected .*'prompt' and 'completion'.*Found"):
        read_file("a.jsonl", content + '{"prompt": "d"}', CHAT_COLUMNS)


def test_parquet_values_become_python_values(read_file):
    messages = [{"role": "user", "content": "Hi"}]
    created = pyarrow.scalar(1_000_000_001, pyarrow.timestamp("ns"))
    content = create_parquet([{"messages": messages, "created": created}])
    (row,) = read_file("a.parquet", content, CHAT_COLUMNS)
    assert row.fields == {"messages": messages, "created": datetime.datetime(1970, 1, 1, 0, 0, 1)}


def test_a_json_array_on_one_line_streams_beyond_the_line_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_LENGTH", 100_000)
    path = tmp_path / "a.json"
    path.write_text(json.dumps([{"text": "é" * 100, "label": index} for index in range(5000)]))
    tracemalloc.start()
    try:
        label_sum = sum(row.get_value("label") for row in read_rows(str(path), [["label"]]))
        _, peak_byte_count = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert label_sum == sum(range(5000))
    assert peak_byte_count < path.stat().st_size / 3


@pytest.mark.parametrize(
    ("name", "start", "repeated_text"),
    [
        ("a.csv", "text,label\n", "abcd"),
        ("a.csv", 'text,label\n"', "a,1\n"),
        ("a.json", '[\n{"text": "', "abcd"),
    ],
)
def test_a_row_over_the_limit_is_rejected(read_file, monkeypatch, name, start, repeated_text):
    monkeypatch.setattr(text, "MAX_LINE_LENGTH", 100_000)
    with pytest.raises(InputError, match=r"line 2.*limit of 100,000 characters"):
        read_file(name, start + repeated_text * 100_000)


def test_json_tokens_can_be_split_at_any_offset(read_file, monkeypatch):
    objects = [{"text": "a😀\n", "numbers": [-1.5e-7, float("-inf"), False, None]}] * 2
    for fragment_length in range(1, 90):
        monkeypatch.setattr(text, "_MAX_FRAGMENT_LENGTH", fragment_length)
        rows = read_file("a.json", json.dumps(objects), [["text"]])
        assert [row.fields for row in rows] == objects


def test_tables_are_recognized_by_extension():
    assert all(map(is_table, ["a.CSV", "a.tsv.GZ", "a.b.ndjson", "a.parquet", "a.xlsx"]))
    assert not any(map(is_table, ["a.txt", "a.txt.gz", "a.gz", "csv", "a.csv/b"]))
