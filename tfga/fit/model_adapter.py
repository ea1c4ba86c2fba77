"""`prepare`: the patches on a Keras model that run its batches on the engine."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras
import tensorflow as tf

from tfga.accumulation.sharded_state import shard_optimizer
from tfga.arguments import validate_integer
from tfga.compat import keras_trainer, layers
from tfga.compat.keras2 import keras_adapter
from tfga.compat.optimizer_shards import swap_averages_by_assignment
from tfga.distribute.cluster import Cluster
from tfga.engine.keras_callbacks import has_batch_hooks
from tfga.engine.spec import Tuning
from tfga.fit.batch_iterator import BatchIterator
from tfga.fit.callbacks import ControlCallback, arrange_callbacks, list_user_callbacks
from tfga.fit.data_order import check_workers_shuffle_alike, get_max_batch_count, is_divided_by_user
from tfga.fit.evaluate_runner import EvaluateRunner
from tfga.fit.fit_runner import FitRunner
from tfga.fit.optimizer_window import find_wrapper
from tfga.fit.step_functions import PredictFunction, StepFunction
from tfga.fit.step_runner import FitOptions
from tfga.objectives.compiled.gradients import list_optimizers

Model = TypeVar("Model", bound=keras.Model)


def prepare(
    model: Model, micro_batch_size: int | str | None = None, *, tuning: Tuning | None = None
) -> Model:
    """Makes `fit`, `evaluate` and `predict` split each batch, with the result of the whole one.

    Returns the same model, compiled yet or not. Saved files hold no trace of this, so prepare a
    loaded model again.

    Args:
        micro_batch_size: the most examples that pass through one replica at once. With "auto",
            tfga chooses. With None, a batch is split only among the replicas.
    """
    keras_adapter.check_fit_is_supported("tfga.prepare")
    if not isinstance(model, keras.Model):
        raise TypeError(f"`prepare` takes a Keras model, not {type(model).__name__}.")
    if micro_batch_size not in (None, "auto"):
        micro_batch_size = validate_integer("micro_batch_size, unless 'auto',", micro_batch_size)
    options = FitOptions(micro_batch_size, tuning or Tuning())
    adapter = getattr(model.fit, "__self__", None)
    if not isinstance(adapter, KerasModelAdapter):
        adapter = KerasModelAdapter(model, options)
    elif options not in (adapter.options, FitOptions(None, Tuning())):
        adapter.options = options
        vars(model).update(train_function=None, test_function=None, predict_function=None)
    adapter.mark_optimizers()
    return model


class KerasModelAdapter:
    """Wraps a model's own methods. Keras still runs the epochs, the callbacks and the input."""

    def __init__(self, model: keras.Model, options: FitOptions) -> None:
        self._model, self.options = model, options
        self._cluster = Cluster(model.distribute_strategy)
        self._functions: dict[str, StepFunction] = {}
        self._fit, self._evaluate, self._predict = model.fit, model.evaluate, model.predict
        self._mode = "predict"  # Of the innermost running call.
        vars(model).update(fit=self.fit, evaluate=self.evaluate, predict=self.predict)
        keras_trainer.patch_symbolic_build(model)
        for mode in ("train", "test", "predict"):
            wrap = functools.partial(self._create_function, mode)
            keras_trainer.replace_step_function(model, mode, wrap)

    def _create_function(self, mode: str, create_stock_function: Callable[[], Any]) -> Any:
        arguments = self._model, self._cluster, self.options
        if mode == "predict":
            return PredictFunction(*arguments, create_stock_function)
        runner = FitRunner(*arguments) if mode == "train" else EvaluateRunner(*arguments)
        self._functions[mode] = StepFunction(runner, create_stock_function)
        return self._functions[mode]

    def mark_optimizers(self) -> None:
        for optimizer in (
            list_optimizers(self._model) if self.options.tuning.shard_optimizer else ()
        ):
            wrapper = find_wrapper(optimizer)
            shard_optimizer(wrapper.optimizer if wrapper else optimizer, self._cluster.strategy)
        for wrapper in filter(None, map(find_wrapper, list_optimizers(self._model))):
            wrapper.is_prepared, wrapper.requires_prepare = True, False
            wrapper.window_length.is_retraced_on_change = True

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        arguments = _name_arguments(self._fit, args, kwargs)
        check_workers_shuffle_alike(self._cluster, arguments)
        self.mark_optimizers()
        if self.options.tuning.shard_optimizer:
            swap_averages_by_assignment(list_user_callbacks(arguments.get("callbacks")))
        control = ControlCallback(self._cluster, self._start_epoch)
        with (
            self._run_call("train", arguments),
            arrange_callbacks(arguments.get("callbacks"), control, self._model, self._cluster) as x,
        ):
            if "callbacks" in arguments and "callbacks" not in kwargs:
                index = list(arguments).index("callbacks")
                return self._fit(*args[:index], x, *args[index + 1 :], **kwargs)
            return self._fit(*args, **kwargs | {"callbacks": x})

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._run_call("test", _name_arguments(self._evaluate, args, kwargs)):
            return self._evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._run_call("predict", {}):
            return self._predict(*args, **kwargs)

    def _get_step_function(self, mode: str) -> StepFunction | None:
        getattr(self._model, f"make_{mode}_function")()
        return self._functions.get(mode)

    @contextlib.contextmanager
    def _run_call(self, mode: str, arguments: dict[str, Any]) -> Iterator[None]:
        if self._model.compiled and (function := self._get_step_function(mode)):
            callbacks = list_user_callbacks(arguments.get("callbacks"))
            function.may_run_ahead = not has_batch_hooks(callbacks, mode)
            function.runner.layer_settings = layers.get_settings(self._model)
        outer_mode, self._mode = self._mode, mode
        try:
            with keras_trainer.patch_epoch_iterators(
                self._model,
                self._keeps_distribution,
                functools.partial(get_max_batch_count, self._cluster),
                functools.partial(BatchIterator, self._cluster),
                self._finish_epoch,
            ):
                yield
        finally:
            self._mode = outer_mode

    def _keeps_distribution(self, data: Any) -> bool:
        is_distributed = isinstance(data, tf.distribute.DistributedDataset)
        return is_distributed or (
            self._mode != "predict" and is_divided_by_user(self._cluster, data)
        )

    def _get_fit_runner(self) -> FitRunner | None:
        function = self._get_step_function("train") if self._mode == "train" else None
        return function.runner if function and isinstance(function.runner, FitRunner) else None

    def _start_epoch(self, batch_count: int) -> None:
        if runner := self._get_fit_runner():
            runner.layer_settings = layers.get_settings(self._model)
            runner.expected_batch_count = batch_count
            runner.start_epoch()

    def _finish_epoch(self) -> None:
        if runner := self._get_fit_runner():
            runner.flush_windows()


def _name_arguments(method: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The positional ones come first. An override that takes `*args` passes them on to Keras."""
    parameters = inspect.signature(method).parameters
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values()):
        stock_method = getattr(keras.Model, method.__name__)
        return dict(zip(list(inspect.signature(stock_method).parameters)[1:], args)) | kwargs  # noqa: B905
    return dict(zip(parameters, args, strict=False)) | kwargs
