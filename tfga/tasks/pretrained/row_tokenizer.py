"""A language model's rows as tokens, each marked as a target of the loss or not."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tfga.errors import InputError
from tfga.tasks.io.rows import Row
from tfga.tasks.pretrained.chat_template import Chat, ChatTemplate
from tfga.tasks.pretrained.instructions import Columns, RowKind, count_messages, read_chat


class Segment(NamedTuple):
    """Text, or the ID of a token. Each is tokenized alone, as a prompt is in generation."""

    content: str | int
    is_target: bool


class RowTokenizer:
    """Gives training and generation the same tokens for the same prompt."""

    def __init__(self, tokenizer: Any, columns: Columns, template_source: str | None) -> None:
        self.tokenizer, self.columns, self._template_source = tokenizer, columns, template_source
        self._start_token = getattr(tokenizer, "start_token", None) or ""
        self._start = [Segment(tokenizer.start_token_id, False)] if self._start_token else []
        self._end = Segment(tokenizer.end_token_id, True)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        assert self._template_source
        return ChatTemplate(self._template_source, self._start_token, self.tokenizer.end_token)

    @functools.cached_property
    def reply_suffix(self) -> str:
        return self._template.find_reply_suffix()

    @functools.cached_property
    def reply_end_id(self) -> int | None:
        """The template's token for the end of a reply, if it has one."""
        (tokens,) = self.tokenize_examples([self._split_rendered_text(self.reply_suffix, True)])
        return tokens[0] if len(tokens) == 1 else None

    def _read_chat(self, row: Row, *columns: str) -> Chat:
        chat = read_chat(row, *columns)
        if not self._template_source:
            raise InputError(
                f"{row.location} is a chat, but the preset has no chat template. Use an instruct "
                "model, set CHAT_TEMPLATE to a Jinja file, or use prompt and completion columns."
            )
        return chat

    def _split_rendered_text(self, text: str, is_target: bool) -> list[Segment]:
        """A SentencePiece tokenizer would not recognize its start and end tokens in text."""
        tokenizer = self.tokenizer
        ids: dict[str, int] = (
            {self._start_token: tokenizer.start_token_id} if self._start_token else {}
        )
        ids[tokenizer.end_token] = tokenizer.end_token_id
        parts = re.split(f"({'|'.join(map(re.escape, ids))})", text)
        return [Segment(ids.get(part, part), is_target) for part in parts if part]

    def create_examples(self, row: Row, kind: RowKind, max_length: int) -> list[list[Segment]]:
        """The training examples of a row."""
        messages, prompt, completion, _ = self.columns
        if kind is RowKind.TEXT:
            return [[*self._start, Segment(row.get_text(self.columns.plain_text), True), self._end]]
        if kind is RowKind.CHAT:
            return self._split_chat(self._read_chat(row, messages), 0, max_length)
        if prompt_count := count_messages(row, prompt):
            chat = self._read_chat(row, prompt, completion)
            return self._split_chat(chat, prompt_count, max_length)
        target = Segment(row.get_text(completion, strip=False), True)
        return [[*self.create_prompt(row, kind)[0], target, self._end]]

    def _split_chat(self, chat: Chat, first_index: int, max_length: int) -> list[list[Segment]]:
        """One example, or more if the template renders a reply differently once it is history."""
        examples, text = list[list[Segment]](), None
        previous_length = growth_count = 0
        for prompt, reply in self._template.split_turns(chat, first_index):
            if text is None or not prompt.startswith(text):
                examples.append([])
                text = ""
            examples[-1] += self._split_rendered_text(prompt[len(text) :], False)
            examples[-1] += self._split_rendered_text(reply, True)
            text = prompt + reply
            if self.reply_end_id is None:
                examples[-1].append(self._end)
                text = None
            # A template may drop past turns, so count consecutive turns that lengthen `prompt`.
            growth_count = growth_count + 1 if len(prompt) > previous_length else 0
            previous_length = len(prompt)
            if growth_count > max_length:  # Later turns would be truncated, at a quadratic cost.
                break
        if not examples:
            raise InputError(f"{chat.location}: the chat has no reply of the assistant to learn.")
        return examples

    def create_prompt(self, row: Row, kind: RowKind) -> tuple[list[Segment], bool]:
        """What the model continues, and whether it is a chat. A last reply is left out."""
        columns = self.columns
        if kind is RowKind.TEXT:
            return [*self._start, Segment(row.get_text(columns.plain_text), False)], False
        if kind is RowKind.COMPLETION and not count_messages(row, columns.prompt):
            return [*self._start, Segment(row.get_text(columns.prompt, strip=False), False)], False
        chat = self._read_chat(row, columns.messages if kind is RowKind.CHAT else columns.prompt)
        count = len(chat.messages) - (1 if chat.messages[-1]["role"] == "assistant" else 0)
        if count == 0:
            raise InputError(f"{chat.location}: the chat has no message to reply to.")
        text = self._template.render_messages(chat, count, add_generation_prompt=True)
        return self._split_rendered_text(text, False), True

    def tokenize_examples(self, examples: Sequence[Sequence[Segment]]) -> list[list[int]]:
        """A token that is not a target is stored as `~id`, which is negative."""
        texts = [x.content for example in examples for x in example if isinstance(x.content, str)]
        tokenized = iter(self.tokenizer(texts) if texts else ())

        def generate_tokens(example: Sequence[Segment]) -> Iterator[int]:
            for content, is_target in example:
                for token in next(tokenized) if isinstance(content, str) else [content]:
                    yield int(token) if is_target else ~int(token)

        return [list(generate_tokens(example)) for example in examples]


def remove_target_marks(tokens: Sequence[int]) -> list[int]:
    return [max(token, ~token) for token in tokens]
