"""A variable of a Keras optimizer whose value only one replica stores."""

from collections.abc import Callable
from typing import Any, NoReturn

import tensorflow as tf

from tfga.compat.private_api import get_private_attribute
from tfga.errors import InputError

_CHECKPOINT_KEY = "VARIABLE_VALUE"  # That of any variable.


class ShardedVariable(tf.Variable):
    """Replaces a mirrored variable, and frees every component but that of replica `owner`.

    Keras and `tf.train.Checkpoint` save and restore it like any other.

    Args:
        local_owner: the index of that replica in this process, or None on another worker.
        broadcast_value: takes the value, or None on another worker, and returns it on all.
    """

    def __init__(
        self,
        mirrored: Any,
        owner: int,
        local_owner: int | None,
        broadcast_value: Callable[[tf.Tensor | None], tf.Tensor],
    ) -> None:
        self.values: tuple[tf.Variable, ...] = tuple(get_private_attribute(mirrored, "values"))
        self.owner, self._mirrored, self._broadcast_value = owner, mirrored, broadcast_value
        self.stored = None if local_owner is None else self.values[local_owner]
        for component in self.values:
            if component is not self.stored:
                empty = tf.zeros([0], component.dtype)
                tf.raw_ops.AssignVariableOp(resource=component.handle, value=empty)

    __setattr__ = object.__setattr__  # Its components are not children in a checkpoint.

    name = property(lambda self: self._mirrored.name)
    dtype = property(lambda self: self._mirrored.dtype)
    shape = property(lambda self: self._mirrored.shape)
    trainable = property(lambda self: False)
    synchronization = property(lambda self: self._mirrored.synchronization)
    distribute_strategy = property(lambda self: self._mirrored.distribute_strategy)

    def __repr__(self) -> str:
        return f"<ShardedVariable {self.name!r} shape={self.shape} on replica {self.owner}>"

    def value(self) -> tf.Tensor:
        """All workers must call it together."""
        return self._broadcast_value(None if self.stored is None else self.stored.value())

    read_value = value

    def numpy(self) -> Any:
        return self.value().numpy()

    def __tf_tensor__(self, dtype: Any = None, name: Any = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.value(), dtype)

    def assign(self, value: Any, *_: Any, **__: Any) -> "ShardedVariable":
        value = tf.convert_to_tensor(value, self.dtype)  # On every worker, as it may be a read.
        if self.stored is not None:
            self.stored.assign(value, read_value=False)
        return self

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {_CHECKPOINT_KEY: self.value()}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> None:
        self.assign(restored_tensors[_CHECKPOINT_KEY])

    def _reject_update(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "This optimizer's state is sharded, by shard_optimizer=True, so only tfga can step it. "
            "Use tfga, or a new optimizer."
        )

    assign_add = assign_sub = scatter_add = scatter_sub = scatter_update = _reject_update


def replace_value(keras_variable: Any, create: Callable[[Any], ShardedVariable]) -> None:
    """Gives a Keras variable `create(mirrored variable)` in place of the latter."""
    vars(keras_variable)["_value"] = create(get_private_attribute(keras_variable, "_value"))
