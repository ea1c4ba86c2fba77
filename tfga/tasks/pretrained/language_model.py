"""Fine-tuning a pretrained language model on chats, on prompts with completions, or on text."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfga.arguments import validate_integer
from tfga.tasks import text
from tfga.tasks.corpus import DEFAULT_CORPUS_NAME, Corpus, load_corpus
from tfga.tasks.io.rows import Row
from tfga.tasks.prediction import split_into_chunks
from tfga.tasks.pretrained import presets
from tfga.tasks.pretrained.chat_template import load_chat_template
from tfga.tasks.pretrained.instructions import Columns, RowKind
from tfga.tasks.pretrained.row_tokenizer import RowTokenizer, remove_target_marks
from tfga.tasks.records import RecordEncoder

_MAX_LISTED_ROWS = 5


@dataclasses.dataclass
class _TruncationReport:
    """The counts of a file's rows: by kind, truncated, and dropped."""

    kind_counts: collections.Counter[RowKind] = dataclasses.field(
        default_factory=collections.Counter
    )
    truncated_count: int = 0
    dropped_count: int = 0
    dropped_locations: list[str] = dataclasses.field(default_factory=list)

    def format_lines(self, name: str, length: int) -> Iterator[str]:
        kinds = ", ".join(f"{count} {kind}" for kind, count in self.kind_counts.items())
        yield f"{name}: {kinds or 'no text'}, {self.truncated_count} truncated to {length} tokens."
        if self.dropped_count:
            more = "; ..." if self.dropped_count > len(self.dropped_locations) else ""
            yield (
                f"Left out {self.dropped_count} rows that have no target token within "
                f"LENGTH={length}: {'; '.join(self.dropped_locations)}{more}. Raise LENGTH."
            )


def _truncate_examples(
    row: Row, examples: list[list[int]], length: int, report: _TruncationReport
) -> list[list[int]]:
    """Each ends with a target, and is left out if it has none."""
    truncated = [tokens[: length + 1] for tokens in examples]
    for tokens in truncated:
        while tokens and tokens[-1] < 0:
            tokens.pop()
    kept = [tokens for tokens in truncated if len(tokens) > 1]
    if not kept:
        report.dropped_count += 1
        if report.dropped_count <= _MAX_LISTED_ROWS:
            report.dropped_locations.append(row.location)
    elif kept != examples:
        report.truncated_count += 1
    return kept


def _encode_rows(
    tokenizer: RowTokenizer, rows: Sequence[Row], length: int, report: _TruncationReport
) -> Iterator[Sequence[int]]:
    kinds = [tokenizer.columns.classify_row(row, needs_completion=True) for row in rows]
    report.kind_counts.update(kinds)
    by_row = [tokenizer.create_examples(*pair, length) for pair in zip(rows, kinds, strict=True)]
    tokenized = iter(tokenizer.tokenize_examples([x for examples in by_row for x in examples]))
    for row, kind, examples in zip(rows, kinds, by_row, strict=True):
        sequences = [next(tokenized) for _ in examples]
        if kind is RowKind.TEXT:
            yield from text.split_tokens(remove_target_marks(sequences[0]), length)
        else:
            yield from _truncate_examples(row, sequences, length, report)


def _create_example(record: tf.Tensor) -> dict[str, tf.Tensor]:
    tokens = tf.maximum(record, -1 - record)
    return text.create_next_token_example(tokens) | {"counts": record[1:] >= 0}


@functools.cache
def hub_lm_corpus(
    path: str | None,
    preset: str,
    text_column: str | None = None,
    length: int = 128,
    encoding: str | None = None,
    held_out: float = 0.1,
    split_by: str = "content",
    validation_path: str | None = None,
    prompt_column: str = "prompt",
    completion_column: str = "completion",
    messages_column: str = "messages",
    chat_template: str | None = None,
) -> Corpus:
    """Rows or paragraphs as tokens. Long plain texts are split, and other long rows truncated.

    Args:
        text_column: if set, a row that has this column is plain text, whatever its others.
        chat_template: the path of a Jinja file, in place of the preset's template.
    """
    validate_integer("length", length)
    columns = Columns(messages_column, prompt_column, completion_column, text_column)

    def read_rows(file: str | None) -> Iterator[Row]:
        column_sets = list(columns.list_sets(needs_completion=True).values())
        return text.read_text_rows(file, column_sets, columns.plain_text, encoding)

    for file in filter(None, (path, validation_path)):
        next(read_rows(file), None)  # A wrong path or header is reported before any download.
    hub_tokenizer = presets.import_keras_hub().tokenizers.Tokenizer.from_preset(preset)
    template_source = load_chat_template(preset, chat_template)
    tokenizer = RowTokenizer(hub_tokenizer, columns, template_source)

    def encode_file(file: str | None, log_lines: list[str]) -> Iterator[Sequence[int]]:
        report = _TruncationReport()
        for rows in split_into_chunks(read_rows(file), presets.TEXTS_PER_TOKENIZER_CALL):
            yield from _encode_rows(tokenizer, rows, length, report)
        log_lines += report.format_lines(file or DEFAULT_CORPUS_NAME, length)

    prediction = {
        "task": "text_generation",
        "columns": columns._asdict(),
        "length": length,
        "chat_template": template_source,
    }
    settings = [prediction, encoding, *presets.describe_tokenizer(hub_tokenizer)]
    encoder = RecordEncoder(encode_file, settings)
    corpus = load_corpus(encoder, _create_example, path, validation_path, held_out, split_by)
    return dataclasses.replace(corpus, prediction=prediction)


def hub_lm(
    preset: str, length: int = 128, lora_rank: int | None = None, train_lora_biases: bool = False
) -> Any:
    model = presets.import_keras_hub().models.CausalLM.from_preset(preset, compile=False)
    if lora_rank is not None:
        presets.enable_lora(model, lora_rank, train_lora_biases)
    presets.check_sequence_length(model, length)
    return model


def hub_lm_loss(model: Any, batch: dict[str, tf.Tensor], training: bool) -> tuple[Any, ...]:
    # Every example ends with a target, so only padding has none at or after its position.
    later_target_counts = tf.cumsum(tf.cast(batch["counts"], tf.int32), axis=1, reverse=True)
    inputs = {"token_ids": batch["inputs"], "padding_mask": tf.minimum(later_target_counts, 1)}
    return text.compute_next_token_loss(model, inputs, batch, training)
