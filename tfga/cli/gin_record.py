"""The `config.gin` that a run records in its `model_dir`."""

import logging
import re

import gin

from tfga.storage.directory import Directory
from tfga.tasks.io.text import read_lines

log = logging.getLogger("tfga")

_RECORD_NAME = "config.gin"
RECORD_PREFIX = "# The config of this run."
_RECORD_HEADER = f"{RECORD_PREFIX} Format 3. It serves as a --gin_file.\n\n"


def read_recorded_config(model_dir: Directory) -> str:
    """The `config.gin` of an earlier run, or an empty string."""
    if _RECORD_NAME not in model_dir.list_files():
        return ""
    with model_dir.fetch_file(_RECORD_NAME) as path:
        return "".join(read_lines(str(path)))


def get_format_version(record: str) -> int:
    match = re.match(rf"{re.escape(RECORD_PREFIX)} Format (\d+)", record)
    return int(match[1]) if match else 1


def parse_bindings(text: str) -> dict[str, str]:
    """The names and values in the output of `gin.config_str`."""
    pairs = re.findall(r"^([\w./]+) = (.*(?:\n[ \t]+.*)*)", text, re.MULTILINE)
    return {name: " ".join(value.replace("\\\n", "").split()) for name, value in pairs}


def read_recorded_value(model_dir: Directory, name: str) -> str | None:
    """The text that an earlier run bound to `name`, through any macros."""
    bindings = parse_bindings(read_recorded_config(model_dir))
    value = bindings.get(name)
    while value and value.startswith("%"):
        value = bindings.get(value.removeprefix("%"))
    return value


def record_config(model_dir: Directory) -> dict[str, str]:
    """Logs the bindings that differ from the recorded config, and records the current config."""
    text = _RECORD_HEADER + gin.config_str()
    if recorded := read_recorded_config(model_dir):
        previous, current = parse_bindings(recorded), parse_bindings(text)
        for name in sorted(previous | current):
            if previous.get(name) != current.get(name):
                old, new = previous.get(name, "unset"), current.get(name, "unset")
                log.warning("Changed since the last run: %s: %s -> %s", name, old, new)
    with model_dir.write_atomically(_RECORD_NAME) as temporary_path:
        temporary_path.write_text(text, "utf-8")
    return {"config": text}
