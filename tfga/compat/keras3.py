"""The operations whose implementation depends on the major version of Keras."""

import pathlib
import tempfile
import types
import zipfile
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfga.compat.patching import patch_method


class KerasAdapter:
    """The current Keras. `keras2.py` overrides what differs for TensorFlow Addons."""

    # Whether `scale_loss` of an unbuilt optimizer traces its initial scale as a constant.
    traces_initial_loss_scale = True

    def __init__(self) -> None:
        if keras.backend.backend() != "tensorflow":
            raise ImportError(
                f"tfga needs Keras on TensorFlow, not {keras.backend.backend()}. "
                "Set KERAS_BACKEND=tensorflow."
            )

    def check_fit_is_supported(self, feature: str) -> None:
        """Raises if this Keras cannot run the integration with `fit`."""

    def get_symbolic_ops(self) -> Any:
        """The module whose functions apply to the symbolic tensors of a functional model."""
        return keras.ops

    def list_optimizer_modules(self) -> dict[str, types.ModuleType]:
        """The modules with optimizers and schedules, by their name in gin."""
        return {
            "keras.optimizers": keras.optimizers,
            "keras.optimizers.schedules": keras.optimizers.schedules,
        }

    def is_variable(self, value: Any) -> bool:
        """Whether it is Keras's wrapper around a `tf.Variable`."""
        return isinstance(value, keras.Variable)

    def list_variables(self, model: Any) -> list[Any]:
        return list(model.variables)

    def save_model(self, model: Any, path: pathlib.Path) -> None:
        """Writes a `.keras` file. By itself Keras would first copy all the weights in memory."""
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=path.name) as directory:
            unzipped = pathlib.Path(directory, "model")
            model.save(str(unzipped), zipped=False)
            with zipfile.ZipFile(path, "w") as archive:
                for member in sorted(unzipped.rglob("*")):
                    archive.write(member, member.relative_to(unzipped))

    def can_capture_moments(self, batch_norm: Any) -> bool:
        """Not with `renorm`, whose output needs the updated averages."""
        return batch_norm.built and not getattr(batch_norm, "renorm", False)

    def is_seed_generator(self, value: Any) -> bool:
        return isinstance(value, keras.random.SeedGenerator)

    def create_seed_hooks(
        self, get_next_seed: Callable[[Hashable, Any], tf.Tensor]
    ) -> dict[tuple[Any, str], Callable[..., Any]]:
        """By `(owner, name)`, the patches that take Keras's own seeds from `get_next_seed`."""
        from keras.src.random import seed_generator

        unseeded = types.SimpleNamespace(next=lambda ordered: get_next_seed(None, None))
        return {
            (seed_generator, "global_seed_generator"): lambda _: unseeded,
            (keras.random.SeedGenerator, "next"): lambda _, self, **__: get_next_seed(
                id(self), self.state.value[0]
            ),
        }

    def scale_loss(self, optimizer: Any, loss: tf.Tensor) -> tf.Tensor:
        return optimizer.scale_loss(loss)

    def build_optimizer(self, optimizer: Any, variables: Sequence[Any]) -> None:
        if not optimizer.built:
            with keras.name_scope(optimizer.name):
                optimizer.build(list(variables))
            optimizer.built = True

    def check_rebuild_is_supported(self) -> None:
        """Raises if a built optimizer cannot take more variables."""

    def get_learning_rate(self, optimizer: Any) -> Any:
        return getattr(optimizer, "learning_rate", None)

    def list_optimizer_state(self, optimizer: Any) -> list[Any]:
        return list(optimizer.variables)

    def apply_gradients(self, optimizer: Any, pairs: list[tuple[Any, Any]]) -> None:
        """As `fit` does, through `apply_gradients`, which a subclass may override.

        Both calls go through the class, since the integration with `fit` patches instances.
        """
        cls = type(optimizer)
        with patch_method(optimizer, "apply", lambda _, *a, **k: cls.apply(optimizer, *a, **k)):
            cls.apply_gradients(optimizer, pairs)

    def assign_averages(self, optimizer: Any, variables: Sequence[Any]) -> None:
        optimizer.finalize_variable_values(list(variables))

    def is_stock_adam(self, optimizer: Any) -> bool:
        is_stock = type(optimizer) in (keras.optimizers.Adam, keras.optimizers.AdamW)
        return is_stock and not optimizer.amsgrad
