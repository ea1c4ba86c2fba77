"""A pretrained language model's greedy completion of each row."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfga.errors import InputError
from tfga.tasks import text
from tfga.tasks.io.rows import Row
from tfga.tasks.prediction import PredictionRequest, RowPredictor, pad_sequences
from tfga.tasks.pretrained import presets
from tfga.tasks.pretrained.instructions import Columns
from tfga.tasks.pretrained.row_tokenizer import RowTokenizer, remove_target_marks


class _Prompt(list[int]):
    """Tokens, and whether they are those of a chat."""

    is_chat = False


class CompletionPredictor(RowPredictor):
    IS_PRETRAINED = True

    def __init__(self, request: PredictionRequest, model: Any) -> None:
        super().__init__(request, model)
        columns, template = Columns(**self.settings["columns"]), self.settings["chat_template"]
        self._tokenizer = RowTokenizer(model.preprocessor.tokenizer, columns, template)
        self._max_new_tokens = request.max_new_tokens or self.settings["length"]
        self._max_length = presets.get_max_length(model)
        self._stop_ids = {model.preprocessor.tokenizer.end_token_id}
        model.sampler = presets.import_keras_hub().samplers.GreedySampler()
        self._generate_tokens = tf.function(model.generate_step, jit_compile=True)

    @staticmethod
    def read_rows(request: PredictionRequest) -> Iterator[Row]:
        columns = Columns(**request.settings["columns"])
        column_sets = list(columns.list_sets(needs_completion=False).values())
        return text.read_text_rows(
            request.path, column_sets, columns.plain_text, request.encoding, skips_blank=False
        )

    def encode_rows(self, rows: Sequence[Row]) -> list[_Prompt]:
        tokenizer, prompts = self._tokenizer, []
        kinds = [tokenizer.columns.classify_row(row, needs_completion=False) for row in rows]
        segments, are_chats = zip(*map(tokenizer.create_prompt, rows, kinds), strict=True)
        tokenized = tokenizer.tokenize_examples(segments)
        for row, tokens, is_chat in zip(rows, tokenized, are_chats, strict=True):
            if self._max_length and len(tokens) >= self._max_length:
                raise InputError(
                    f"{row.location}: the prompt has {len(tokens)} tokens, but the model takes "
                    f"{self._max_length} with the completion."
                )
            if is_chat and tokenizer.reply_end_id is not None:
                self._stop_ids.add(tokenizer.reply_end_id)
            prompts.append(_Prompt(remove_target_marks(tokens)))
            prompts[-1].is_chat = is_chat
        return prompts

    def _select_buffer_length(self, prompt_length: int) -> int:
        """Each shape is compiled once, so the prompts' part is a power of two."""
        length = max(64, 1 << (prompt_length - 1).bit_length()) + self._max_new_tokens
        return min(length, self._max_length or length)

    def predict_batch(self, examples: Sequence[_Prompt]) -> list[dict[str, Any]]:
        # Prompts repeat up to a fixed batch size, for few compilations.
        prompts = list(itertools.islice(itertools.cycle(examples), self.request.micro_batch_size))
        tokens, mask = pad_sequences(prompts, self._select_buffer_length(max(map(len, prompts))))
        # The sampler would take padding with a stop token's ID for the end of the completion.
        tokens[~mask] = next(index for index in itertools.count() if index not in self._stop_ids)
        inputs = {"token_ids": tokens, "padding_mask": mask}
        generated = self._generate_tokens(inputs, sorted(self._stop_ids))["token_ids"].numpy()
        return [
            {"prediction": self._decode_completion(prompt, row.tolist())}
            for prompt, row in zip(examples, generated, strict=False)
        ]

    def _decode_completion(self, prompt: _Prompt, tokens: list[int]) -> str:
        new_tokens = tokens[len(prompt) : len(prompt) + self._max_new_tokens]
        completion = list(itertools.takewhile(lambda x: x not in self._stop_ids, new_tokens))
        if len(completion) == len(new_tokens):
            self.truncated_count += 1
        decoded = self._tokenizer.tokenizer.detokenize(completion) if completion else ""
        if prompt.is_chat:
            return decoded.removesuffix(self._tokenizer.reply_suffix).strip()
        return decoded
