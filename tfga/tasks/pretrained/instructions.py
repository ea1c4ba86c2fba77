"""Reading a row as a chat, as a prompt with its completion, or as plain text."""

import enum
import json
import re
from typing import Any, NamedTuple

from tfga.errors import InputError
from tfga.tasks.io.rows import Row
from tfga.tasks.pretrained.chat_template import Chat, Message

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{(?=.*"role"\s*:).*\}\s*\]\s*$', re.DOTALL)
_EXAMPLE = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'


class RowKind(enum.StrEnum):
    CHAT = "chats"
    COMPLETION = "prompts with a completion"
    TEXT = "plain texts"


class Columns(NamedTuple):
    """The names of a table's columns. If `text` is set, that column takes precedence."""

    messages: str
    prompt: str
    completion: str
    text: str | None

    @property
    def plain_text(self) -> str:
        return self.text or "text"

    def list_sets(self, needs_completion: bool) -> dict[RowKind, list[str]]:
        """The columns that each kind of row needs, in order of precedence."""
        sets = {
            RowKind.CHAT: [self.messages],
            RowKind.COMPLETION: [self.prompt, *([self.completion] if needs_completion else [])],
        }
        text_set = {RowKind.TEXT: [self.plain_text]}
        return text_set | sets if self.text else sets | text_set

    def classify_row(self, row: Row, needs_completion: bool) -> RowKind:
        """A row with empty values keeps the kind that has some, whose reader names the others."""
        sets = self.list_sets(needs_completion)
        kinds = [kind for kind, names in sets.items() if all(map(row.has_column, names))]
        return next((kind for kind in kinds if any(map(row.has_value, sets[kind]))), kinds[0])


def read_chat(row: Row, *columns: str) -> Chat:
    """The messages of `columns`, one after another."""
    messages = [message for column in columns for message in _read_messages(row, column)]
    tools = _parse_json(row, "tools") if row.has_value("tools") else None
    return Chat(row.location, messages, tools or None)


def count_messages(row: Row, column: str) -> int:
    """The length of its list of messages, or 0 if it is other text."""
    value = row.get_value(column)
    if isinstance(value, str) and not _MESSAGES_AS_JSON.match(value):
        return 0
    return len(_read_messages(row, column)) if isinstance(value, str | list) else 0


def _parse_json(row: Row, column: str) -> Any:
    """A CSV cell holds a list as JSON text."""
    value = row.get_value(column)
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise InputError(f"{row.location}: {column!r} is not a JSON list ({error.msg}).") from None


def _read_messages(row: Row, column: str) -> list[Message]:
    items = _parse_json(row, column)
    if not (items and isinstance(items, list) and all(isinstance(x, dict) for x in items)):
        raise InputError(f"{row.location}: {column!r} must be a list such as {_EXAMPLE}.")
    return [
        _normalize_message(item, f"{row.location}, message {number}")
        for number, item in enumerate(items, 1)
    ]


def _normalize_message(item: dict[str, Any], location: str) -> Message:
    # Parquet gives every message every key, with null where it had none.
    message = {key.strip().lower(): value for key, value in item.items() if value is not None}
    if "role" not in message:
        raise InputError(f"{location}: it has no 'role'. Expected messages such as {_EXAMPLE}.")
    role = str(message["role"]).strip().lower()
    if role not in _ROLES:
        raise InputError(f"{location}: the role is {role!r}, not one of {', '.join(_ROLES)}.")
    content = message.get("content", "")
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        content = "".join(map(str, texts)) if None not in texts else None
    if not isinstance(content, str | int | float):
        raise InputError(f"{location}: its 'content' must be text.")
    may_be_empty = role not in ("user", "assistant") or message.get("tool_calls")
    if not str(content).strip() and not may_be_empty:
        raise InputError(f"{location}: the {role}'s 'content' is empty.")
    return message | {"role": role, "content": str(content)}
