"""The internals of a compiled Keras model: its losses, metrics and masks."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfga.compat.patching import patch_method, patch_property
from tfga.compat.private_api import get_private_attribute

# Cross-entropy takes the input of these ops for its logits.
_ACTIVATIONS = {"Sigmoid": tf.sigmoid, "Softmax": tf.nn.softmax}


def is_overridden(model: keras.Model, name: str) -> bool:
    """Whether the model's class or the model itself replaces Keras's method."""
    return name in vars(model) or getattr(type(model), name) is not getattr(keras.Model, name)


def get_compiled_loss(model: keras.Model) -> Any:
    """The object whose `call` sums the losses given to `compile`, or None."""
    return get_private_attribute(model, "_compile_loss")


def is_loss_tracker(model: keras.Model, metric: Any, includes_total: bool) -> bool:
    """Whether it is Keras's own mean of one output's loss or, with `includes_total`, of the sum."""
    trackers = list(getattr(get_compiled_loss(model), "metrics", ()))
    trackers += [get_private_attribute(model, "_loss_tracker")] if includes_total else []
    return any(metric is tracker for tracker in trackers)


def list_leaf_metrics(model: keras.Model) -> list[Any]:
    """The model's metrics, with those given to `compile` in place of their container."""
    container = get_private_attribute(model, "_compile_metrics")
    metrics = [m for metric in model.metrics for m in _expand_container(metric, container)]
    return list({id(metric): metric for metric in metrics}.values())


def _expand_container(metric: Any, container: Any) -> list[Any]:
    return container.metrics if metric is container else [metric]


def build_losses_and_metrics(model: keras.Model, batch_specs: Any) -> None:
    """Creates the variables of those given to `compile`, but not those of the optimizer."""
    with contextlib.ExitStack() as stack:
        if model.optimizer is not None:
            stack.enter_context(patch_method(model.optimizer, "build", lambda *_: None))
        get_private_attribute(model, "_symbolic_build")(data_batch=batch_specs)


def clear_added_losses(model: keras.Model) -> None:
    """Leaves only the regularizers in `model.losses`."""
    get_private_attribute(model, "_clear_losses")()


def split_annotations(tensor: tf.Tensor) -> dict[str, tf.Tensor]:
    """The tensors that Keras's losses can reach through `tensor`: its mask and its logits."""
    from keras.src.backend.common import masking

    parts = {
        "value": tensor,
        "mask": get_private_attribute(masking, "get_keras_mask")(tensor),
        "logits": getattr(tensor, "_keras_logits", None),
    }
    if parts["logits"] is None and tensor.op.type in _ACTIVATIONS:
        parts |= {"value": None, tensor.op.type: tensor.op.inputs[0]}
    return {name: part for name, part in parts.items() if part is not None}


def join_annotations(parts: dict[str, tf.Tensor]) -> tf.Tensor:
    """The inverse of `split_annotations`, for parts that stand in for those that it gave."""
    from keras.src.backend.common import masking

    activated = [apply(parts[name]) for name, apply in _ACTIVATIONS.items() if name in parts]
    tensor = activated[0] if activated else parts["value"]
    if "logits" in parts:
        tensor._keras_logits = parts["logits"]
    if "mask" in parts:
        get_private_attribute(masking, "set_keras_mask")(tensor, parts["mask"])
    return tensor


def patch_loss_reduction(hook: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Routes each `Loss`'s reduction to `hook(original, values, sample_weight=, mask=, ...)`."""
    from keras.src.losses import loss

    return patch_method(loss, "reduce_weighted_values", hook)


def hide_replica_count() -> contextlib.AbstractContextManager[None]:
    """Keeps Keras, `tf.nn` and the user's code from dividing a loss by the number of replicas."""
    name = "num_replicas_in_sync"
    owner = next(cls for cls in tf.distribute.Strategy.__mro__ if name in vars(cls))
    return patch_property(owner, name, 1)


def is_default_hook(method: Any) -> bool:
    """Whether it is a method of `keras.callbacks.Callback` that no subclass has replaced."""
    return getattr(method, "_is_default", False)
