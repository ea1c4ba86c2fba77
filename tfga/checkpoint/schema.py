"""The keys of a checkpoint's `state.json`. See docs/checkpoints.md.

A stored key never changes. A new one needs a default in its class, which older checkpoints get.
"""

import dataclasses
import typing
from typing import Any

from tfga.checkpoint.state import EpochProgress, RunHistory, RunSettings, RunState
from tfga.data.plan import DataPosition
from tfga.data.stream import DataHistory, DataPass
from tfga.engine.spec import Choices

FORMAT_VERSION = 3

# By class, its attributes by their stored key.
_ATTRIBUTES: dict[type, dict[str, str]] = {
    RunState: {
        "position": "position",
        "choices": "choices",
        "history": "history",
        "settings": "settings",
        "data": "data",
    },
    DataPosition: {
        "update": "update",
        "window": "window_start",
        "example": "next_example",
        "done": "completed_examples",
    },
    Choices: {
        "micro_batch_size": "micro_batch_size",
        "safe_length": "safe_length",
        "jit_compile": "jit_compile",
        "lanes": "lanes",
    },
    RunHistory: {
        "last": "last_record",
        "skipped": "skipped_count",
        "skipped_in_a_row": "consecutive_skipped_count",
        "validated": "last_evaluated_update",
        "monitored": "goal",
        "best": "best_score",
        "no_better": "evaluations_since_best",
        "validation_digest": "validation_digest",
        "epoch": "epoch",
    },
    EpochProgress: {
        "index": "index",
        "open": "is_open",
        "updates": "update_count",
        "totals": "totals",
        "callbacks": "callbacks",
    },
    RunSettings: {
        "batch_size": "batch_size",
        "micro_batch_size": "micro_batch_size",
        "replicas": "replica_count",
        "data_shards": "shard_count",
    },
    DataHistory: {"passes": "passes", "fingerprint": "fingerprint"},
    DataPass: {"start": "start", "origin": "origin", "head": "head"},
}


def encode_state(value: Any) -> Any:
    """A `RunState` or any part of one, as JSON values."""
    if attributes := _ATTRIBUTES.get(type(value)):
        return {key: encode_state(getattr(value, name)) for key, name in attributes.items()}
    return list(map(encode_state, value)) if isinstance(value, list) else value


def decode_state(stored: dict[str, Any]) -> RunState:
    return _decode_value(RunState, stored)


def _decode_value(annotation: Any, stored: Any) -> Any:
    if attributes := _ATTRIBUTES.get(annotation):
        annotations = {field.name: field.type for field in dataclasses.fields(annotation)}
        return annotation(
            **{
                name: _decode_value(annotations[name], stored[key])
                for key, name in attributes.items()
                if key in stored
            }
        )
    if (container := typing.get_origin(annotation)) in (list, tuple):
        return container(_decode_value(typing.get_args(annotation)[0], item) for item in stored)
    return stored
