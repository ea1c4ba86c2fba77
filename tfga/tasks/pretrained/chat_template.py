"""Rendering chats with a model's own Jinja template, and finding the assistant's part."""

import datetime
import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from tfga.compat.keras_hub import read_preset_file
from tfga.errors import InputError
from tfga.tasks.io.text import read_lines
from tfga.tasks.pretrained.presets import CHAT_TEMPLATE_NAME

Message = dict[str, Any]
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
_DATE = datetime.datetime(2025, 1, 1)  # With today's, a restart would change the examples.


class Chat(NamedTuple):
    location: str
    messages: list[Message]
    tools: Any = None


class Turn(NamedTuple):
    """The text that the model is given, and the text that it must go on with."""

    prompt: str
    reply: str


def load_chat_template(preset: str, path: str | None) -> str | None:
    """The file at `path`, or else the preset's template from either file that may contain it."""
    if path is not None:
        return "".join(read_lines(path))
    if source := read_preset_file(preset, CHAT_TEMPLATE_NAME):
        return source
    config = json.loads(read_preset_file(preset, "tokenizer_config.json") or "{}")
    entry = config.get("chat_template")
    if isinstance(entry, list):
        return next((item["template"] for item in entry if item["name"] == "default"), None)
    return entry


def _raise_template_error(message: str) -> NoReturn:
    raise ValueError(message)


def _encode_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's would escape HTML.


class ChatTemplate:
    """A template is code from a hub, so it runs in Jinja's sandbox."""

    def __init__(self, source: str, start_token: str, end_token: str) -> None:
        import jinja2.sandbox  # Of the extra `hub`.

        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _encode_json
        # Some templates mark the assistant's part with a tag that Jinja lacks.
        source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if 1"), source)
        variables = {
            "bos_token": start_token,
            "eos_token": end_token,
            "raise_exception": _raise_template_error,
            "strftime_now": _DATE.strftime,
        }
        try:
            self._template = environment.from_string(source, variables)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"The chat template, line {error.lineno}: {error.message}") from error

    def render_messages(self, chat: Chat, count: int, add_generation_prompt: bool) -> str:
        """The first `count` messages and, optionally, the header of the assistant's next one."""
        try:
            return self._template.render(
                messages=chat.messages[:count],
                tools=chat.tools,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # A template can raise whatever its expressions can.
            raise InputError(f"{chat.location}: the chat template failed: {error}") from error

    def split_turns(self, chat: Chat, first_index: int) -> Iterator[Turn]:
        """A turn for each message of the assistant from `first_index` on, as in generation."""
        for index in range(max(1, first_index), len(chat.messages)):
            if chat.messages[index]["role"] == "assistant":
                prompt = self.render_messages(chat, index, add_generation_prompt=True)
                text = self.render_messages(chat, index + 1, add_generation_prompt=False)
                end = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
                yield Turn(text[:end], text[end:].rstrip())

    def find_reply_suffix(self) -> str:
        """The text with which the template ends a message of the assistant."""
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\ue000"}]
        text = self.render_messages(Chat("A chat of two messages", messages), 2, False)
        return text.rpartition("\ue000")[2].strip()
