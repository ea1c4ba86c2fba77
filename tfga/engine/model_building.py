"""Creating a model's variables from a dataset's first example."""

import contextlib
from collections.abc import Hashable, Iterator

import tensorflow as tf

from tfga.compat import datasets, layers
from tfga.compat.keras2 import keras_adapter
from tfga.data.reader import DatasetReader
from tfga.engine.spec import TrainingSpec
from tfga.errors import InputError
from tfga.forward.model_state import restore_variables_on_exit


def build_model(spec: TrainingSpec, reader: DatasetReader) -> None:
    """Calls a model that has not been called yet. A compiled one's objective does that."""
    if not callable(spec.loss_fn):
        return
    model, variables = spec.model, keras_adapter.list_variables(spec.model)
    if not variables or not all(layer.built for layer in layers.list_layers(model)):
        batch = reader.spec.pack_leaves(reader.spec.gather_micro_batch(reader.sample, [0]))
        with (
            translate_shape_errors(reader),
            spec.cluster.strategy.scope(),
            restore_variables_on_exit(variables),
        ):
            spec.loss_fn(model, batch, False)
    if not model.trainable_variables:
        raise InputError("The model has no trainable variables.")


def get_model_settings(spec: TrainingSpec) -> Hashable:
    """Changes when a trace of the model goes out of date. Each `compile` creates a new metric."""
    return layers.get_settings(spec.model), spec.is_compiled and spec.model.metrics[0]


@contextlib.contextmanager
def translate_shape_errors(reader: DatasetReader) -> Iterator[None]:
    """Names the usual cause, should the model reject the shapes of the reader's examples."""
    try:
        yield
    except (ValueError, tf.errors.InvalidArgumentError) as error:
        if isinstance(error, InputError) or not datasets.is_batched(reader.dataset):
            raise
        shapes = [spec.shape.as_list() for spec in reader.spec.leaf_specs]
        raise InputError(
            "The dataset must give single examples, but it is batched. Remove its `.batch()`. "
            f"The model got the shapes {shapes}, and said: {' '.join(str(error).split())[-400:]}"
        ) from error
