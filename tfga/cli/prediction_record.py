"""The `prediction.json` of a run, with which `tfga.predict` needs no training file and no hub."""

import json
from typing import Any

from tfga.errors import InputError
from tfga.storage.directory import Directory
from tfga.tasks.io.columns import format_names
from tfga.tasks.io.text import read_lines

_RECORD_NAME = "prediction.json"
_FORMAT_VERSION = 1
_DEFAULT_MICRO_BATCH_SIZE = 8


def write_prediction_record(
    model_dir: Directory, settings: dict[str, Any] | None, micro_batch_size: int | None
) -> None:
    if settings is None:
        return
    size = micro_batch_size or _DEFAULT_MICRO_BATCH_SIZE
    record = {"format": _FORMAT_VERSION, "micro_batch_size": size, **settings}
    with model_dir.write_atomically(_RECORD_NAME) as path:
        path.write_text(json.dumps(record, indent=1) + "\n", "utf-8")


def check_labels_are_unchanged(model_dir: Directory, settings: dict[str, Any] | None) -> None:
    """A checkpoint has only class indices, which other labels could match by chance."""
    if settings and "labels" in settings and _RECORD_NAME in model_dir.list_files():
        recorded, current = (
            [str(label).casefold() for label in record.get("labels", ())]
            for record in (read_prediction_record(model_dir), settings)
        )
        if recorded != current:
            raise InputError(
                f"The run in {model_dir} has the labels {format_names(recorded)}, but the data has "
                f"{format_names(current)}. Use another model_dir or, to train this run further, "
                "set Task.on_data_change and more updates."
            )


def read_prediction_record(model_dir: Directory) -> dict[str, Any]:
    if _RECORD_NAME not in model_dir.list_files():
        raise InputError(
            f"{model_dir} has no {_RECORD_NAME}. For a shipped classifier or language model, run "
            "tfga.train again with the shipped config, which adds it. For any other model, call "
            "`Trainer.predict`."
        )
    location = model_dir.get_location(_RECORD_NAME)
    with model_dir.fetch_file(_RECORD_NAME) as path:
        try:
            record = json.loads("".join(read_lines(str(path))))
        except json.JSONDecodeError as error:
            raise InputError(f"{location} is not JSON: {error}.") from error
    if record["format"] > _FORMAT_VERSION:
        raise InputError(f"{location} has format {record['format']}. Upgrade tfga.")
    return record
