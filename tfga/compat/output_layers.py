"""Finding the linear projection that makes a model's logits, and the hidden states before it."""

import contextlib
import functools
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfga.compat.patching import patch_method


class OutputProjection(NamedTuple):
    """The logits are `hidden @ kernel + bias`, with the kernel transposed if `is_transposed`."""

    hidden: tf.Tensor
    kernel: Any
    bias: Any
    is_transposed: bool


def call_and_find_projection(
    model: Any, inputs: Any, training: bool
) -> tuple[tf.Tensor, OutputProjection | None]:
    """The model's output and, if a layer computed that as a plain projection, the parts."""
    calls: list[Any] = []

    def record_call(layer: Any, original: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        calls.append((layer, inputs, original(inputs, *args, **kwargs)))
        return calls[-1][-1]

    with contextlib.ExitStack() as stack:
        for layer in filter(_is_linear, getattr(model, "layers", [])):
            stack.enter_context(patch_method(layer, "call", functools.partial(record_call, layer)))
        logits = model(inputs, training=training)
    if not calls or calls[-1][2] is not logits or not calls[-1][1].dtype.is_floating:
        return logits, None
    layer, hidden, _ = calls[-1]
    if type(layer) is keras.layers.Dense:
        return logits, OutputProjection(hidden, layer.kernel, layer.bias, False)
    hidden = tf.cast(hidden, layer.reverse_dtype or layer.compute_dtype)
    kernel = layer.embeddings if layer.tie_weights else layer.reverse_embeddings
    return logits, OutputProjection(hidden, kernel, None, layer.tie_weights)


def _is_linear(layer: Any) -> bool:
    if getattr(layer, "quantization_mode", None):
        return False
    if type(layer) is keras.layers.Dense:
        return layer.activation is keras.activations.linear
    is_reversible = type(layer) is getattr(keras.layers, "ReversibleEmbedding", None)
    return is_reversible and layer.logit_soft_cap is None
