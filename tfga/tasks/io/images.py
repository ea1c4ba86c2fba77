"""Finding and decoding image files."""

import pathlib
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps

from tfga.errors import InputError, classify_read_error
from tfga.tasks.io.directories import list_files
from tfga.tasks.io.rows import Row
from tfga.tasks.io.tables import is_table, read_rows

PATH_COLUMN = "path"
_IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm"}
_IMAGE_SUFFIXES |= {".tif", ".tiff", ".webp"}
_UNSUPPORTED_SUFFIXES = {".cr2", ".dcm", ".dng", ".heic", ".heif", ".jxl", ".nef", ".svg"}


def list_images(directory: str, log_lines: list[str]) -> list[str]:
    """The relative paths of the images below `directory`. It reports the other files."""
    root = pathlib.Path(directory).expanduser()
    try:
        names = list(list_files(root))
    except OSError as error:
        message = f"Cannot read the directory {directory}: {error.strerror}."
        raise classify_read_error(error)(message) from error
    images, others = list[str](), list[str]()
    for name in names:
        suffix = pathlib.PurePath(name).suffix.lower()
        if suffix in _UNSUPPORTED_SUFFIXES:
            raise InputError(f"Cannot read {root / name}. Convert {suffix} files to PNG or JPEG.")
        (images if suffix in _IMAGE_SUFFIXES else others).append(name)
    if not images:
        raise InputError(f"{directory} has no files named {', '.join(sorted(_IMAGE_SUFFIXES))}.")
    if others:
        log_lines.append(f"{directory}: left out {len(others)} other files, such as {others[0]}.")
    return images


def read_image(path: pathlib.Path) -> np.ndarray:
    """8-bit RGB of shape `[height, width, 3]`, upright, and white where it is transparent."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # Pillow would clip 16-bit values to 255.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.mode == "F":
                raise ValueError("its pixels are floating-point numbers, with no known range")
            if image.has_transparency_data:
                background = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(background, image.convert("RGBA"))
            return np.asarray(image.convert("RGB"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise classify_read_error(error)(f"Cannot read the image {path}: {cause}.") from error


def read_image_rows(path: str, encoding: str | None, log_lines: list[str]) -> Iterator[Row]:
    """A row with a `path` for one image or each in a directory, or the rows of a table of paths."""
    source = pathlib.Path(path).expanduser()
    if source.is_dir():
        return (Row(path, {PATH_COLUMN: name}) for name in list_images(path, log_lines))
    if is_table(path):
        return read_rows(path, [[PATH_COLUMN]], encoding, skips_blank=False)
    return iter([Row(path, {PATH_COLUMN: source.name})])


def read_row_image(row: Row, input_path: str) -> np.ndarray:
    """A relative `path` starts at the directory `input_path`, or at the one that contains it."""
    source = pathlib.Path(input_path).expanduser()
    directory = source if source.is_dir() else source.parent
    try:
        return read_image(directory / row.get_text(PATH_COLUMN, strip=False))
    except InputError as error:
        raise InputError(f"{row.location}: {error}") from error
