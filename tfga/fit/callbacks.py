"""What `prepare` adds to the callbacks of a call of `fit`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from tfga.distribute.cluster import Cluster
from tfga.engine.keras_callbacks import has_batch_hooks, list_callbacks, redirect_paths
from tfga.errors import InputError


class ControlCallback(keras.callbacks.Callback):
    """Follows the user's callbacks, so it sees what they change. Workers stop together.

    Args:
        start_epoch: takes the number of batches that are known to remain in the call.
    """

    def __init__(self, cluster: Cluster, start_epoch: Callable[[int], None]) -> None:
        super().__init__()
        self._cluster, self._start_epoch = cluster, start_epoch
        self.follows_batch_hooks = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if len(set(self._cluster.all_gather_object(epoch))) > 1:
            raise InputError(
                "The workers have restored different epochs. Copy the chief's backup directory "
                "over each other worker's."
            )
        self._synchronize_stop()
        params = self.params or {}
        self._start_epoch((params.get("epochs", 1) - epoch) * (params.get("steps") or 0))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Overriding it also keeps Keras from handing each batch's logs to a thread."""
        if self.follows_batch_hooks:
            self._synchronize_stop()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._synchronize_stop()

    def _synchronize_stop(self) -> None:
        if self._cluster.worker_count > 1:
            self.model.stop_training = self._cluster.is_true_on_any(self.model.stop_training)


def list_user_callbacks(callbacks: Any) -> list[Any]:
    return [x for x in list_callbacks(callbacks) if not isinstance(x, ControlCallback)]


@contextlib.contextmanager
def arrange_callbacks(
    user_callbacks: Any, control: ControlCallback, model: keras.Model, cluster: Cluster
) -> Iterator[Any]:
    callbacks = list_user_callbacks(user_callbacks)
    control.follows_batch_hooks = has_batch_hooks(callbacks, "train")
    control.set_model(model)
    with redirect_paths(callbacks, cluster.worker_index):
        if isinstance(user_callbacks, keras.callbacks.CallbackList):
            control.set_params(user_callbacks.params)
            user_callbacks.callbacks = [*callbacks, control]
            yield user_callbacks
        else:
            yield [*callbacks, control]
    cluster.all_gather_object(None)  # No worker goes on before the chief's files are complete.
