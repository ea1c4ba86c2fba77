"""Telling URLs from paths, and validating them. No error message repeats an invalid URL."""

import re
from typing import NamedTuple

from tfga.errors import InputError

# The extra that installs each scheme's client, which is also its module in `object_store`.
EXTRAS = {"s3": "s3", "gs": "gcs"}


class Url(NamedTuple):
    """`path` starts with the bucket, and has no empty component."""

    scheme: str
    path: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"


def is_url(location: str) -> bool:
    """Also true for `s3:/bucket`, which is what `pathlib.Path` makes of a URL."""
    return bool(re.match(r"[A-Za-z][\w+:-]+:/", location))


def parse_url(location: str) -> Url:
    scheme, _, remainder = location.partition(":")
    if scheme not in EXTRAS:
        raise InputError(f"The URL scheme {scheme!r} is not supported. Use s3://, gs:// or a path.")
    if not remainder.startswith("//"):
        raise InputError(
            f"A URL must start with {scheme}://. Pass a str, since pathlib.Path drops a slash."
        )
    if not re.fullmatch(r"//[\w.-]+(/[^?#]*)?", remainder):
        raise InputError(
            f"A URL must have the form {scheme}://bucket/path, without credentials, a port or a "
            "query. Set the credentials and the endpoint in the environment."
        )
    return Url(scheme, "/".join(filter(None, remainder.split("/"))))
