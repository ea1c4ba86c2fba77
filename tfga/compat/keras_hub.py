"""keras-hub's preset files, and what its `get_config` methods leave out."""

import contextlib
import inspect
import pathlib
import sys
from collections.abc import Iterator
from typing import Any

import keras

from tfga.compat import layers
from tfga.compat.patching import patch_attribute, patch_method
from tfga.compat.private_api import get_private_attribute

# `Llama3Tokenizer` requires these unless it is given a set of others, which JSON cannot hold.
_LLAMA3_HEADER_TOKENS = ("<|start_header_id|>", "<|end_header_id|>")


def read_preset_file(preset: str, name: str) -> str | None:
    """The text of a preset's file, from its hub or its directory. None if it has no such file."""
    from keras_hub.src.utils.preset_utils import get_file

    try:
        return pathlib.Path(get_file(preset, name)).read_text("utf-8")
    except FileNotFoundError:
        return None


def save_preset(model: Any, directory: pathlib.Path) -> None:
    """Without a mixed precision policy, whose name `from_preset` would reject."""
    policy = get_private_attribute(model.backbone, "_dtype_policy")
    if policy.name.startswith("mixed_"):
        policy = keras.DTypePolicy(policy.variable_dtype)
    with patch_attribute(model.backbone, "_dtype_policy", policy):
        model.save_to_preset(str(directory))


@contextlib.contextmanager
def complete_saved_configs(model: Any) -> Iterator[None]:
    """Makes the keras-hub parts of `model` save all that they need to load again."""
    keras_hub: Any = sys.modules.get("keras_hub")
    with contextlib.ExitStack() as stack:
        for layer in _list_saved_layers(model) if keras_hub else ():
            if isinstance(layer, keras_hub.models.Backbone):
                stack.enter_context(_extend_config(layer, _find_omitted_arguments(layer)))
            elif isinstance(layer, keras_hub.tokenizers.Llama3Tokenizer):
                tokens = {"bos_token": layer.start_token, "eos_token": layer.end_token}
                stack.enter_context(_extend_config(layer, tokens))
                stack.enter_context(patch_attribute(layer, "vocabulary", _add_header_tokens(layer)))
        yield


def _list_saved_layers(model: Any) -> list[Any]:
    tokenizer = getattr(getattr(model, "preprocessor", None), "tokenizer", None)
    return list(
        {id(part): part for part in (model, tokenizer, *layers.list_layers(model))}.values()
    )


def _extend_config(layer: Any, entries: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    return patch_method(layer, "get_config", lambda get_config: get_config() | entries)


def _find_omitted_arguments(backbone: Any) -> dict[str, Any]:
    """Those of its constructor, such as `tie_word_embeddings`, that differ from their default."""
    config, omitted = backbone.get_config(), {}
    for name, parameter in inspect.signature(type(backbone).__init__).parameters.items():
        value = getattr(backbone, name, None)
        is_plain = isinstance(value, bool | int | float | str)
        if is_plain and name not in config and value != parameter.default:
            omitted[name] = value
    return omitted


def _add_header_tokens(tokenizer: Any) -> dict[str, int]:
    """After the last ID. No merge makes them, so no text is tokenized differently."""
    vocabulary = dict(tokenizer.vocabulary)
    for token in _LLAMA3_HEADER_TOKENS:
        vocabulary.setdefault(token, max(vocabulary.values()) + 1)
    return vocabulary
