"""What Keras's callbacks need from a compiled loop, and from several workers."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfga.compat.compiled_models import is_default_hook

_PATH_ATTRIBUTES = {
    keras.callbacks.ModelCheckpoint: "filepath",
    keras.callbacks.CSVLogger: "filename",
    keras.callbacks.TensorBoard: "log_dir",
}
_PERIODIC_CALLBACKS = keras.callbacks.ModelCheckpoint, keras.callbacks.BackupAndRestore


def list_callbacks(callbacks: Any) -> list[Any]:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return list(callbacks.callbacks)
    return [callback for callback in tf.nest.flatten(callbacks or []) if callback is not None]


def has_batch_hooks(callbacks: Sequence[Any], mode: str) -> bool:
    """Whether a callback must see the model after each batch, so that none may run ahead.

    Args:
        mode: "train" or "test".
    """
    prefixes = [f"on_{mode}_batch", *(["on_batch"] if mode == "train" else [])]
    names = [f"{prefix}_{edge}" for prefix in prefixes for edge in ("begin", "end")]
    return any(
        not is_default_hook(getattr(callback, name))
        for callback in callbacks
        if type(callback) is not keras.callbacks.ProgbarLogger
        if type(callback) not in _PERIODIC_CALLBACKS or callback.save_freq != "epoch"
        for name in names
    )


@contextlib.contextmanager
def redirect_paths(callbacks: Sequence[Any], worker: int) -> Iterator[None]:
    """Keeps other workers from writing the chief's files. They must still save, as that reduces."""
    with contextlib.ExitStack() as stack:
        for callback in callbacks if worker else ():
            moved = {}
            for cls, name in _PATH_ATTRIBUTES.items():
                if isinstance(callback, cls):
                    directory = stack.enter_context(tempfile.TemporaryDirectory())
                    moved[name] = os.path.join(directory, os.path.basename(getattr(callback, name)))
            if isinstance(callback, keras.callbacks.BackupAndRestore):
                # Its own copy, since it may not see the chief's disk when it starts again.
                directory = f"{os.fspath(callback.backup_dir).rstrip('/')}-worker-{worker}"
                paths = vars(keras.callbacks.BackupAndRestore(directory))
                moved = {k: v for k, v in paths.items() if str(v).startswith(directory)}
            stack.callback(vars(callback).update, {name: getattr(callback, name) for name in moved})
            vars(callback).update(moved)
        yield
