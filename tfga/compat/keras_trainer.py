"""The internals of Keras's `fit`, and of the optimizers that it wraps."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfga.compat import optimizers
from tfga.compat.optimizers import Optimizer
from tfga.compat.patching import patch_method
from tfga.compat.private_api import get_private_attribute
from tfga.compat.variables import run_outside_graph_and_strategy


def find_wrapping_loss_scaler(inner: Optimizer) -> Optimizer | None:
    """The `LossScaleOptimizer` around `inner` whose constructor is among the callers, if any.

    It tells an inner optimizer nothing, except that it sets its `loss_scale_factor`.
    """
    for caller in _list_callers("__init__"):
        if optimizers.scales_loss(caller) and vars(caller).get("inner_optimizer") is inner:
            return caller
    return None


def _list_callers(*method_names: str) -> Iterator[Any]:
    """The objects whose method of one of those names is running, the innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in method_names:
            yield frame.f_locals.get("self")


def clone_loss_scale_optimizer(scaler: Optimizer, inner: Optimizer) -> Optimizer:
    """A `LossScaleOptimizer` with the state of `scaler`, around another optimizer."""
    copy = object.__new__(type(scaler))
    vars(copy).update(vars(scaler), inner_optimizer=inner)
    return copy


def remove_own_settings(wrapper: Optimizer) -> None:
    """Removes the attributes that a new optimizer has for a step of its own."""
    clipping = "clipnorm", "clipvalue", "global_clipnorm"
    averaging = "use_ema", "ema_momentum", "ema_overwrite_frequency"
    variables = "_trainable_variables", "_trainable_variables_indices"
    for name in ("weight_decay", "loss_scale_factor", *clipping, *averaging, *variables):
        get_private_attribute(wrapper, name)
        wrapper.__dict__.pop(name)


def get_variable_indices(optimizer: Optimizer, variables: list[Any]) -> list[int]:
    """The index of each variable among those that the optimizer was built for."""
    get_private_attribute(optimizer, "_check_variables_are_known")(variables)
    return [
        get_private_attribute(optimizer, "_get_variable_index")(variable) for variable in variables
    ]


def patch_symbolic_build(model: keras.Model) -> None:
    """Builds from one replica's batch, and reads none if the layers are built.

    Under a strategy Keras averages the replicas' batches, which fails on workers or if uneven.
    """
    original = get_private_attribute(model, "_maybe_symbolic_build")

    def build(iterator: Any = None, data_batch: Any = None) -> None:
        strategy = model.distribute_strategy
        if strategy.num_replicas_in_sync == 1:
            return original(iterator=iterator, data_batch=data_batch)
        if iterator is not None and not model.built:
            for *_, batches in iterator:
                original(data_batch=strategy.experimental_local_results(next(batches))[0])
                break
        if model.built and model.optimizer is not None:  # A callback would do so outside the scope.
            with strategy.scope():
                optimizers.build_optimizer(model.optimizer, model.trainable_variables)
        return None

    vars(model)["_maybe_symbolic_build"] = build


@contextlib.contextmanager
def patch_epoch_iterators(
    model: keras.Model,
    keeps_distribution: Callable[[Any], bool],
    agree_on_batch_count: Callable[[int | None], int | None],
    wrap_iterator: Callable[[Any, int | None, int | None], Iterator[Any]],
    on_epoch_end: Callable[[], None],
) -> Iterator[None]:
    """Changes the input of the model's `fit`, `evaluate` and `predict` meanwhile.

    Args:
        keeps_distribution: takes the argument `x`. If it returns False, each worker gets every
            batch whole, and not its replicas' parts.
        agree_on_batch_count: takes the batches of a distributed input that this worker has. Keras
            would end each worker's epoch after its own number.
        wrap_iterator: takes a new iterator, the batches per epoch and the batches in the data.
        on_epoch_end: called after the callbacks of an epoch's last batch, before Keras reads the
            metrics.
    """
    from keras.src.backend.tensorflow import trainer

    def create_epoch_iterator(original: Any, **arguments: Any) -> Any:
        if next(_list_callers("fit", "evaluate", "predict"), None) is not model:
            return original(**arguments)  # A callback runs another model.
        is_distributed = keeps_distribution(arguments["x"])
        if not is_distributed:
            arguments["distribute_strategy"] = run_outside_graph_and_strategy(
                tf.distribute.get_strategy
            )
        epochs = original(**arguments)
        if is_distributed:
            adapter = epochs.data_adapter
            members = {"num_batches": agree_on_batch_count(adapter.num_batches)}
            adapter.__class__ = type(type(adapter).__name__, (type(adapter),), members)
        get_dataset = get_private_attribute(epochs, "_get_iterator")
        catch_stop_iteration = epochs.catch_stop_iteration

        def create_iterator() -> Iterator[Any]:
            # Keras runs whole executions, even past `steps_per_epoch`.
            step_count = epochs.steps_per_epoch
            step_count = step_count and step_count + -step_count % epochs.steps_per_execution
            return wrap_iterator(
                iter(get_dataset()), step_count, get_private_attribute(epochs, "_num_batches")
            )

        @contextlib.contextmanager
        def run_epoch() -> Iterator[None]:
            with catch_stop_iteration():
                yield
            on_epoch_end()

        vars(epochs).update(_get_iterator=create_iterator, catch_stop_iteration=run_epoch)
        stack.callback(vars(epochs).clear)  # The patches form a cycle, which would keep the data.
        return epochs

    with (
        contextlib.ExitStack() as stack,
        patch_method(trainer, "TFEpochIterator", create_epoch_iterator),
    ):
        yield


def replace_step_function(
    model: keras.Model, mode: str, wrap: Callable[[Callable[[], Any]], Any]
) -> None:
    """Makes `wrap(create_stock_function)` the function that runs each batch.

    Args:
        mode: "train", "test" or "predict".
    """
    name = f"{mode}_function"
    original = getattr(model, f"make_{name}")

    def create_stock_function() -> Any:
        current = getattr(model, name)
        original(force=True)
        created = getattr(model, name)
        vars(model)[name] = current
        return created

    def make_function(force: bool = False) -> None:
        if force or getattr(model, name) is None:
            vars(model)[name] = wrap(create_stock_function)

    vars(model).update({f"make_{name}": make_function, name: None})
