"""Loading keras-hub's presets, adding LoRA, and saving the fine-tuned model as a preset."""

import json
import logging
import pathlib
from typing import Any

import xxhash

from tfga.arguments import validate_integer
from tfga.compat.keras_hub import save_preset
from tfga.errors import InputError
from tfga.tasks.classes import save_corpus_labels
from tfga.tasks.corpus import Corpus

CHAT_TEMPLATE_NAME = "chat_template.jinja"
TEXTS_PER_TOKENIZER_CALL = 256
log = logging.getLogger("tfga")


def import_keras_hub() -> Any:
    try:
        import keras_hub
    except ImportError as error:
        raise InputError('Pretrained models need the extra `hub`: pip install ".[hub]"') from error
    return keras_hub


def describe_tokenizer(tokenizer: Any) -> list[Any]:
    """JSON values that change with its behavior. The files behind a preset's name may change."""
    config = tokenizer.get_config()
    options = {name: x for name, x in config.items() if isinstance(x, bool | int)}
    tokens = [*tokenizer.get_vocabulary(), *(getattr(tokenizer, "merges", None) or ())]
    return [
        import_keras_hub().__version__,
        type(tokenizer).__name__,
        options,
        [tokenizer.start_token_id, tokenizer.end_token_id],
        xxhash.xxh3_128_hexdigest(json.dumps(tokens).encode()),
    ]


def get_max_length(model: Any) -> int | None:
    """The number of positions that the model has embeddings for, if it has a limit."""
    return getattr(model.backbone, "max_sequence_length", None)


def check_sequence_length(model: Any, length: int) -> None:
    if length > (max_length := get_max_length(model) or length):
        raise InputError(f"LENGTH is {length}, but the model takes {max_length} tokens at most.")


def enable_lora(model: Any, rank: int, trains_biases: bool = False) -> None:
    """keras-hub leaves the adapted layers' biases trainable, though its adapter file omits them."""
    model.backbone.enable_lora(validate_integer("lora_rank", rank))
    factors, others = _split_trainable_variables(model)
    if not factors:
        raise InputError(f"LoRA has no layer to adapt in {type(model.backbone).__name__}.")
    for variable in () if trains_biases else others:
        variable.trainable = False


def _split_trainable_variables(model: Any) -> tuple[list[Any], list[Any]]:
    """The backbone's LoRA factors, and its other variables that train."""
    variables = model.backbone.trainable_variables
    return (
        [variable for variable in variables if variable.name.startswith("lora_")],
        [variable for variable in variables if not variable.name.startswith("lora_")],
    )


def save_hub_preset(model: Any, directory: pathlib.Path, corpus: Corpus) -> None:
    """Writes `preset/` and, with LoRA, `adapter.lora.h5` and a classifier's `head.weights.h5`."""
    preset = directory / "preset"
    save_preset(model, preset)
    if corpus.labels:
        save_corpus_labels(model, preset, corpus)
    if template := (corpus.prediction or {}).get("chat_template"):
        (preset / CHAT_TEMPLATE_NAME).write_text(template, "utf-8")
    factors, others = _split_trainable_variables(model)
    if factors and others:
        log.warning("No adapter was saved, because it could not hold %s.", others[0].path)
    elif factors:
        model.backbone.save_lora_weights(str(directory / "adapter.lora.h5"))
        if model.has_task_weights():
            model.save_task_weights(str(directory / "head.weights.h5"))
