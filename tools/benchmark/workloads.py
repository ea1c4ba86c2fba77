"""The benchmark's workloads: their sizes and their examples."""

import dataclasses
import itertools
import math
import pydoc_data.topics
import re
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

CLASS_COUNT = 10
WORD_VOCABULARY_SIZES = {"gpt2": 50257, "bert": 30522}
XLA_LENGTH_STEP = 64  # XLA compiles each shape, so the baselines give it few.
VARIABLE_COUNTS = 250, 500, 1000, 2000
PRESETS = {"roberta": "hf://FacebookAI/roberta-base", "distilgpt2": "hf://distilbert/distilgpt2"}


class Loop(NamedTuple):
    """What a candidate does with a workload."""

    train: Callable[[int], None]  # Takes a number of updates.
    save_model: Callable[[str], None]  # Takes a path.


@dataclasses.dataclass(frozen=True)
class Workload:
    architecture: str
    size: str
    micro_batch_size: int  # Per replica.
    steps: int  # Micro-batches in an update.
    width: int
    depth: int = 1
    length: int = 0  # The image's side, the tokens, or the table's rows.
    dropout: float = 0.0
    is_packed: bool = False  # Whether each text is repeated to fill `length`.
    prompt_fraction: float = 0.0  # Of each text, whose tokens have no loss.
    has_batch_norm: bool = False
    is_tied: bool = False  # Whether a text's logits come from its embedding table. Keras only.
    vocabulary_size: int = 256  # Above 256, a text's tokens are words, and otherwise its bytes.

    @property
    def name(self) -> str:
        return f"{self.architecture}-{self.size}"

    @property
    def updates_per_epoch(self) -> int:
        """The updates after which the examples repeat."""
        return 2 if self.is_padded or self.is_mixed_precision or self.steps > 16 else 8

    @property
    def is_padded(self) -> bool:
        return self.architecture in ("text", "bert", *PRESETS)

    @property
    def is_mixed_precision(self) -> bool:
        return self.architecture in ("gpt2", "bert", "resnet")

    @property
    def predicts_tokens(self) -> bool:
        return self.architecture in ("text", "distilgpt2", "gpt2")


# Without dropout and BatchNormalization, so that each can be compared with the full batch.
EXACT_WORKLOADS = [
    Workload("mlp", "small", 16, 16, 256, 2),
    Workload("cnn", "small", 16, 8, 32, 2, 28),
    Workload("transformer", "small", 4, 8, 128, 2, 64),
    Workload("wide", "small", 8, 8, 1024, 6),
    Workload("embedding", "small", 64, 16, 32, length=200_000),
    Workload("text", "small", 16, 8, 64, 2, 256),
    Workload("mlp", "large", 32, 64, 512, 3),
    Workload("cnn", "large", 8, 4, 48, 3, 64),
    Workload("transformer", "large", 4, 8, 256, 4, 64),
    Workload("wide", "large", 8, 4, 2048, 8),
    Workload("embedding", "large", 128, 16, 64, length=500_000),
    Workload("text", "large", 8, 16, 128, 2, 512),
]
GPU_WORKLOADS = [
    Workload("gpt2", "small", 8, 8, 768, 12, 1024, 0.1),
    Workload("bert", "base", 64, 8, 768, 12, 256, 0.1),
    Workload("resnet", "50", 64, 4, 0, length=224),
]
OTHER_WORKLOADS = [
    Workload("unequal", "1GB", 4, 4, 2816, 24),
    Workload("wide", "wire", 8, 8, 1024, 4),
    Workload("transformer", "4096", 32, 128, 128, 2, 32),
    Workload("transformer", "dropout", 4, 8, 128, 2, 64, 0.1),
    Workload("mlp", "dropout", 16, 16, 256, 2, dropout=0.1),
    Workload("wide", "dropout", 32, 4, 1024, 3, dropout=0.1),
    Workload("wide", "512MB", 8, 2, 2048, 32),
    Workload("transformer", "300MB", 2, 2, 1024, 6, 16),
    Workload("text", "tied", 2, 4, 512, 1, 32, is_tied=True, vocabulary_size=50257),
    Workload("cnn", "wide", 8, 4, 96, 2, 32),
    *(Workload("mlp", f"{n}-variables", 4, 4, 16, n // 2 - 1) for n in VARIABLE_COUNTS),
    Workload("roberta", "base", 8, 8, 0, length=128),
    Workload("distilgpt2", "1024", 1, 2, 0, length=1024, is_packed=True),
    Workload("distilgpt2", "16", 1, 2, 0, length=16, is_packed=True),
    Workload("distilgpt2", "82M", 8, 8, 0, length=128),
    Workload("distilgpt2", "instructions", 8, 4, 0, length=128, prompt_fraction=0.5),
]
_BY_NAME = {
    workload.name: workload for workload in EXACT_WORKLOADS + GPU_WORKLOADS + OTHER_WORKLOADS
}
# By architecture and size, the options for the micro-batch size, steps, width, depth and length.
_SIZE_OPTIONS = {
    ("mlp", "small"): ([8, 16, 32], [8, 12, 16], range(128, 385, 16), [2, 3], [0]),
    ("cnn", "small"): ([8, 12, 16], [4, 6, 8], range(16, 41, 4), [2, 3], range(24, 37)),
    ("transformer", "small"): ([2, 4, 6], [6, 8, 12], range(64, 145, 16), [2], range(32, 81)),
    ("wide", "small"): ([4, 8, 16], [4, 8, 12], range(768, 1281, 32), [3, 4, 6], [0]),
    ("embedding", "small"): ([32, 64], [8, 16], [16, 24, 32], [1], range(100_000, 300_000)),
    ("text", "small"): ([4, 8, 12], [4, 6, 8], range(48, 97, 16), [1, 2], range(96, 161)),
    ("mlp", "large"): ([32, 48, 64], [24, 32, 64], range(448, 769, 32), [3, 4], [0]),
    ("cnn", "large"): ([4, 8], [4, 6], range(32, 65, 8), [3, 4], range(56, 81)),
    ("transformer", "large"): ([2, 4], [4, 8], range(192, 321, 32), [3, 4], range(64, 129)),
    ("wide", "large"): ([4, 8, 16], [4, 6], range(1792, 2305, 64), [6, 8], [0]),
    ("embedding", "large"): ([96, 128], [12, 16], [48, 64], [1], range(400_000, 800_000)),
    ("text", "large"): ([4, 8], [8, 12], range(128, 193, 16), [2, 3], range(192, 321)),
}


def list_drawn_names(sizes: tuple[str, ...] = ("small", "large")) -> list[str]:
    """Each has a field `{seed}` to fill in."""
    return [f"{kind}-{size}-{{seed}}" for kind, size in _SIZE_OPTIONS if size in sizes]


def get_workload(name: str) -> Workload:
    """A fixed one or, for `ARCHITECTURE-SIZE-SEED`, one whose sizes are drawn from that seed."""
    if name in _BY_NAME:
        return _BY_NAME[name]
    architecture, size, seed = name.split("-")
    rng = np.random.default_rng([int(seed), zlib.crc32(f"{architecture} {size}".encode())])
    return Workload(
        architecture,
        f"{size}-{seed}",
        *(int(rng.choice(options)) for options in _SIZE_OPTIONS[architecture, size]),
        dropout=0.1,
        has_batch_norm=architecture == "cnn",
        vocabulary_size=int(rng.integers(4000, 8000)) * (1 if size == "small" else 3),
    )


def generate_examples(workload: Workload, count: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Inputs and labels. Those of the text differ in length; label 0 is padding."""
    rng, architecture = np.random.default_rng(0), workload.architecture
    if workload.is_padded:
        text = "\n\n".join(pydoc_data.topics.topics.values())
        paragraphs = [paragraph for paragraph in text.split("\n\n") if len(paragraph) > 1]
        sequences = _tokenize_texts(
            workload, [paragraphs[i] for i in rng.integers(len(paragraphs), size=count)]
        )
        if workload.is_packed:
            sequences = [np.resize(token_ids, workload.length + 1) for token_ids in sequences]
        sequences = [
            np.array(token_ids[: workload.length + 1], np.int32) for token_ids in sequences
        ]
        classes = rng.integers(CLASS_COUNT, size=count, dtype=np.int32)
        targets = [
            np.where(np.arange(1, len(x)) < workload.prompt_fraction * len(x), 0, x[1:])
            for x in sequences
        ]
        labels = targets if workload.predicts_tokens else list(classes)
        return [x[:-1] for x in sequences], labels
    if architecture == "gpt2":
        shape = count, workload.length + 1
        tokens = rng.integers(1, WORD_VOCABULARY_SIZES[architecture], shape, np.int32)
        return list(tokens[:, :-1]), list(tokens[:, 1:])
    if architecture == "resnet":
        inputs = rng.integers(0, 256, (count, workload.length, workload.length, 3), np.uint8)
    elif architecture in ("transformer", "embedding"):
        vocabulary_size, length = (
            (workload.vocabulary_size, workload.length)
            if architecture == "transformer"
            else (workload.length, 16)
        )
        inputs = rng.integers(1, vocabulary_size, (count, length), np.int32)
    else:
        shape = {"mlp": [784], "cnn": [workload.length] * 2 + [1]}.get(
            architecture, [workload.width]
        )
        inputs = rng.random((count, *shape), np.float32)
    return list(inputs), list(rng.integers(CLASS_COUNT, size=count, dtype=np.int32))


def _tokenize_texts(workload: Workload, texts: list[str]) -> list[list[int]]:
    architecture = workload.architecture
    size = WORD_VOCABULARY_SIZES.get(architecture, workload.vocabulary_size)
    if size > 256:  # A token per word or punctuation mark.
        words = [["[CLS]", *re.findall(r"\w+|\S", text), "[SEP]"] for text in texts]
        return [[1 + zlib.crc32(word.encode()) % (size - 1) for word in row] for row in words]
    if architecture not in PRESETS:
        return [list(text.encode()) for text in texts]
    import tokenizers  # Both keras-hub and Transformers install it.

    tokenizer = tokenizers.Tokenizer.from_pretrained(PRESETS[architecture].removeprefix("hf://"))
    encodings = tokenizer.encode_batch(texts, add_special_tokens=False)
    return [[token for token in encoding.ids if token] + [2, 2] for encoding in encodings]


def create_micro_batches(workload: Workload, length_step: int = 1) -> list[tuple[np.ndarray, ...]]:
    """Those of an epoch."""
    size = workload.micro_batch_size
    columns = generate_examples(workload, workload.updates_per_epoch * workload.steps * size)
    return stack_micro_batches(columns, size, length_step if workload.is_padded else 0)


def stack_micro_batches(columns, size: int, length_step: int = 1) -> list[tuple[np.ndarray, ...]]:
    """Unless `length_step` is 0, each is padded to its longest example and on to a multiple."""

    def stack_rows(rows: list[np.ndarray]) -> np.ndarray:
        if not length_step or not rows[0].ndim:
            return np.stack(rows)
        length = math.ceil(max(map(len, rows)) / length_step) * length_step
        return np.stack([np.pad(row, (0, length - len(row))) for row in rows])

    return [
        tuple(stack_rows(column[start : start + size]) for column in columns)
        for start in range(0, len(columns[0]), size)
    ]


def get_dense_widths(workload: Workload) -> list[int]:
    # Layers of equal shapes would share constants, and so look leaner than real models.
    growth = 36 if workload.architecture == "unequal" else 0
    return list(itertools.islice(itertools.count(workload.width, growth), workload.depth))
