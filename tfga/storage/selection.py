"""Selecting the `Directory` for a path or a URL."""

import contextlib
import importlib
import os
import pathlib
import posixpath
from collections.abc import Iterator

from tfga.errors import InputError
from tfga.storage.directory import Directory
from tfga.storage.local import LocalDirectory
from tfga.storage.urls import EXTRAS, Url, is_url, parse_url


def open_directory(location: str | os.PathLike[str] | Directory) -> Directory:
    """Makes no request, and creates nothing. A `Directory` is shared, together with its lock."""
    if isinstance(location, Directory):
        return location
    if is_url(os.fspath(location)):
        return _open_url(parse_url(os.fspath(location)))
    return LocalDirectory(pathlib.Path(location).expanduser())


def open_parent_directory(location: str | os.PathLike[str]) -> tuple[Directory, str]:
    """The directory of the file at `location`, and the file's name."""
    if not is_url(os.fspath(location)):
        path = pathlib.Path(location).expanduser()
        return LocalDirectory(path.parent), path.name
    url = parse_url(os.fspath(location))
    parent, name = posixpath.split(url.path)
    if not parent:
        raise InputError(f"{url} is a bucket, not a file.")
    return _open_url(url._replace(path=parent)), name


@contextlib.contextmanager
def download_if_url(location: str) -> Iterator[str]:
    """Gives `location` itself if it is a path, and otherwise the path of a temporary copy."""
    if not is_url(location):
        yield location
        return
    directory, name = open_parent_directory(location)
    with directory.fetch_file(name) as path:
        yield str(path)


def _open_url(url: Url) -> Directory:
    extra = EXTRAS[url.scheme]
    try:
        backend = importlib.import_module(f"tfga.storage.object_store.{extra}")
        from tfga.storage.object_store.directory import ObjectDirectory
    except ModuleNotFoundError as error:
        raise InputError(
            f"{url} needs the package {error.name}. In tfga's source directory, run "
            f"`pip install '.[{extra}]'`."
        ) from error
    return ObjectDirectory(url, backend)
