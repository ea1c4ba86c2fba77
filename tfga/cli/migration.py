"""Resuming a `model_dir` that an earlier release of the command wrote."""

from typing import Any, NamedTuple

import gin

from tfga.checkpoint.manager import list_checkpoints
from tfga.cli import gin_record
from tfga.storage.directory import Directory


class _ChangedDefault(NamedTuple):
    """Runs whose `config.gin` has a format below `format_version` had `earlier_value`."""

    function: str
    parameter: str
    earlier_value: Any
    format_version: int


_CHANGED_DEFAULTS = [
    # With "content", the resumed run would train on examples that it held out.
    *(
        _ChangedDefault(function, "split_by", "index", 2)
        for function in ("byte_corpus", "halves_corpus", "hub_classifier_corpus", "hub_lm_corpus")
    ),
    # The biases have trained, so an adapter without them would give other outputs.
    _ChangedDefault("hub_lm", "train_lora_biases", True, 3),
]


def preserve_earlier_defaults(model_dir: Directory) -> None:
    """Binds each default that the run started with, where this release has another."""
    record = gin_record.read_recorded_config(model_dir)
    if not record or not list_checkpoints(model_dir):
        return
    recorded = gin_record.parse_bindings(record)
    for function, parameter, value, format_version in _CHANGED_DEFAULTS:
        name = f"{function}.{parameter}"
        is_earlier = gin_record.get_format_version(record) < format_version
        if f"{function}()" in gin.config_str() and (
            is_earlier or recorded.get(name) == repr(value)
        ):
            with gin.unlock_config():
                gin.bind_parameter(name, value)
