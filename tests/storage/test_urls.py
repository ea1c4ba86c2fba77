"""URLs that are rejected before any request."""

import pathlib
import sys
import traceback

import pytest

from tfga.errors import InputError
from tfga.storage.selection import open_directory, open_parent_directory
from tfga.storage.urls import parse_url

PASSWORD = "hunter2"


@pytest.mark.parametrize(
    ("location", "message"),
    [
        (f"ftp://user:{PASSWORD}@host/run", "scheme 'ftp' is not supported"),
        (f"s3://key:{PASSWORD}@bucket/run", "without credentials"),
        (f"s3://key:a/{PASSWORD}@bucket/run", "without credentials"),
        (f"gs://bucket/run?token={PASSWORD}", "without credentials"),
        ("s3://", "s3://bucket/path"),
        (pathlib.Path("s3://bucket/run"), "Pass a str"),
    ],
)
def test_an_invalid_url_is_rejected_without_being_repeated(location, message):
    with pytest.raises(InputError, match=message) as raised:
        open_directory(location)
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))


def test_redundant_slashes_are_removed_and_a_bucket_is_not_a_file():
    assert str(parse_url("s3://bucket//runs/a/")) == "s3://bucket/runs/a"
    with pytest.raises(InputError, match="is a bucket"):
        open_parent_directory("s3://bucket/")


@pytest.mark.parametrize(
    ("scheme", "package", "extra"), [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs")]
)
def test_a_missing_extra_is_named(monkeypatch, scheme, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"tfga.storage.object_store.{extra}", raising=False)
    with pytest.raises(InputError, match=rf"needs the package {package}.*'\.\[{extra}\]'"):
        open_directory(f"{scheme}://bucket/run")
