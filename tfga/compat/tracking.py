"""Explicit control of what `tf.train.Checkpoint` stores, and under which names."""

import types
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import tensorflow as tf

from tfga.compat.private_api import get_private_attribute

T = TypeVar("T")
CreateVariable = Callable[[str, tf.TensorShape, tf.DType], tf.Variable]


class UntrackedReference(Generic[T]):
    """Holds a value that `tf.Module` and Keras must not save as a part of the holder."""

    __slots__ = ("value",)

    def __init__(self, value: T) -> None:
        self.value = value


class CheckpointNode(tf.__internal__.tracking.Trackable):
    """Stores `get_children()` by their keys, so that no attribute name is part of the format.

    Args:
        get_children: returns the variables or nodes to save.
        on_restore: called with a child's name, before any value below this node is restored.
        create_variable: creates a variable that the checkpoint has and this node lacks. TensorFlow
            would defer its value instead, and omit it from the next save.
    """

    def __init__(
        self,
        get_children: Callable[[], Mapping[str, Any]],
        on_restore: Callable[[str], None] | None = None,
        create_variable: CreateVariable | None = None,
    ) -> None:
        self._get_children, self._on_restore = get_children, on_restore
        self._create_variable = create_variable

    def _trackable_children(self, *_: Any, **__: Any) -> dict[str, Any]:
        return dict(self._get_children())

    def _lookup_dependency(self, name: str, *_: Any) -> Any:
        if self._on_restore:
            self._on_restore(name)
        return self._get_children().get(name)

    @property
    def _deferred_dependencies(self) -> Any:
        """TensorFlow defers a child by `setdefault(name, []).append(checkpoint_position)`."""

        def restore_now(name: str, position: Any) -> None:
            if self._create_variable:
                key = position.object_proto.attributes[0].checkpoint_key
                dtype = tf.as_dtype(get_private_attribute(position.checkpoint, "dtype_map")[key])
                shape = tf.TensorShape(position.value_shape())
                position.restore(self._create_variable(name, shape, dtype))

        def get_queue(name: str, _: Any) -> Any:
            return types.SimpleNamespace(append=lambda position: restore_now(name, position))

        return types.SimpleNamespace(setdefault=get_queue)
