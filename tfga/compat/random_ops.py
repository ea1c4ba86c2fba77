"""Replacing stateful random ops while they are traced, at any depth of functions and loops."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import (
    gen_image_ops,
    gen_logging_ops,
    gen_random_ops,
    gen_script_ops,
    gen_stateful_random_ops,
    random_ops_util,
)
from tensorflow.python.ops import gen_stateless_random_ops as stateless_v1
from tensorflow.python.ops import gen_stateless_random_ops_v2 as stateless_v2

from tfga.compat.keras2 import keras_adapter
from tfga.compat.patching import patch_method
from tfga.compat.private_api import get_private_attribute

_NO_OP_SEED = -1  # TensorFlow reduces every real seed modulo 2**31 - 1.


class SeedSource(Protocol):
    def get_next_seed(self, owner: Hashable, stream: Any) -> tf.Tensor:
        """An int32 `[stream, counter]`. Each `owner` counts its draws from the same start.

        An `owner` of None is a draw of its own, and a `stream` of None asks for an unused one.
        """


def _draw_gamma(seed: tf.Tensor, shape: Any, alpha: Any) -> tf.Tensor:
    key, counter, algorithm = get_private_attribute(random_ops_util, "get_key_counter_alg")(
        seed, "auto_select"
    )
    shape = tf.concat([tf.cast(shape, tf.int32), tf.shape(alpha)], 0)
    return stateless_v2.stateless_random_gamma_v3(shape, key, counter, algorithm, alpha)


def _draw_poisson(seed: tf.Tensor, shape: Any, rate: Any, dtype: Any = tf.int64) -> tf.Tensor:
    shape = tf.concat([tf.cast(shape, tf.int32), tf.shape(rate)], 0)
    return stateless_v1.stateless_random_poisson(shape, seed, rate, dtype)


# By the generated function of a stateful op: the same draw from a seed and its other arguments.
_STATELESS_FORMS: dict[str, Callable[..., Any]] = {
    "random_uniform": lambda seed, shape, dtype: tf.random.stateless_uniform(
        shape, seed, dtype=dtype
    ),
    "random_uniform_int": lambda seed, shape, minval, maxval: tf.random.stateless_uniform(
        shape, seed, minval, maxval, minval.dtype
    ),
    "random_standard_normal": lambda seed, shape, dtype: tf.random.stateless_normal(
        shape, seed, dtype=dtype
    ),
    "truncated_normal": lambda seed, shape, dtype: tf.random.stateless_truncated_normal(
        shape, seed, dtype=dtype
    ),
    "parameterized_truncated_normal": lambda seed, shape, stdevs, **others: (
        stateless_v1.stateless_parameterized_truncated_normal(shape, seed, stddevs=stdevs, **others)
    ),
    "multinomial": lambda seed, **others: stateless_v1.stateless_multinomial(seed=seed, **others),
    "random_shuffle": lambda seed, value: tf.random.experimental.stateless_shuffle(value, seed),
    "random_gamma": _draw_gamma,
    "random_poisson_v2": _draw_poisson,
}

# By the generated function of a stateless op: its result with randomness off. That is a constant,
# or the name of an argument. At 0.99 dropout keeps every unit.
_DETERMINISTIC_RESULTS: dict[tuple[Any, str], float | str] = {
    (stateless_v2, "stateless_random_uniform_v2"): 0.99,
    (stateless_v2, "stateless_random_uniform_int_v2"): "minval",
    (stateless_v2, "stateless_random_uniform_full_int_v2"): 0,
    (stateless_v2, "stateless_random_normal_v2"): 0,
    (stateless_v2, "stateless_truncated_normal_v2"): 0,
    (stateless_v2, "stateless_random_gamma_v3"): 1,
    (stateless_v1, "stateless_multinomial"): 0,
    (stateless_v1, "stateless_random_poisson"): 1,
    (stateless_v1, "stateless_random_binomial"): 0,
    (stateless_v1, "stateless_parameterized_truncated_normal"): 0,
}

_get_signature = functools.cache(inspect.signature)


def get_global_seed() -> int | None:
    """What `tf.random.set_seed` or `keras.utils.set_random_seed` last set."""
    return get_private_attribute(context, "global_seed")()


@contextlib.contextmanager
def _patch_functions(hooks: dict[tuple[Any, str], Callable[..., Any]]) -> Iterator[None]:
    """Patches each `(owner, name)`, except for what a trace runs eagerly, such as initializers."""
    is_tracing = not tf.executing_eagerly()

    def call(hook: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
        if is_tracing and tf.executing_eagerly():
            return original(*args, **kwargs)
        return hook(original, **_get_signature(original).bind(*args, **kwargs).arguments)

    with contextlib.ExitStack() as stack:
        for (owner, name), hook in hooks.items():
            stack.enter_context(patch_method(owner, name, functools.partial(call, hook)))
        yield


def separate_nested_traces(key: Hashable) -> contextlib.AbstractContextManager[None]:
    """Gives nested `tf.function`s a cache entry for `key`, so that they see the current patches."""

    def make_context(original: Any, *args: Any) -> Any:
        result = original(*args)
        return result._replace(context=(result.context, key))

    return patch_method(function_context, "make_function_context", make_context)


def make_random_ops_stateless(source: SeedSource) -> contextlib.AbstractContextManager[None]:
    """Seeds `tf.random`, `tf.random.Generator` and `keras.random` from `source`."""

    def mark_missing_seed(_: Any, op_seed: int | None) -> tuple[int, int]:
        return 0, _NO_OP_SEED if op_seed is None else op_seed % tf.int32.max

    def draw_stateless(
        form: Any, _: Any, seed: int = 0, seed2: int = _NO_OP_SEED, name: Any = None, **others: Any
    ) -> Any:
        # Ops with equal seeds draw equal values, as when an image and its mask are flipped alike.
        return form(source.get_next_seed(None, None if seed2 == _NO_OP_SEED else seed2), **others)

    def draw_box(seed: tf.Tensor, **others: Any) -> Any:
        return gen_image_ops.stateless_sample_distorted_bounding_box(seed=seed, **others)

    def read_generator(_: Any, resource: tf.Tensor, **__: Any) -> tf.Tensor:
        state = tf.raw_ops.ReadVariableOp(resource=resource, dtype=tf.int64)
        counter = tf.cast(source.get_next_seed(id(resource), 0)[1], tf.int64)
        return tf.ensure_shape(tf.pad(state, [[0, 3 - tf.size(state)]]), [3]) + counter * 2**32

    hooks: dict[tuple[Any, str], Callable[..., Any]] = {
        (random_seed, "get_seed"): mark_missing_seed,
        (gen_stateful_random_ops, "rng_read_and_skip"): read_generator,
        (gen_image_ops, "sample_distorted_bounding_box_v2"): functools.partial(
            draw_stateless, draw_box
        ),
    }
    for name, form in _STATELESS_FORMS.items():
        hooks[gen_random_ops, name] = functools.partial(draw_stateless, form)
    hooks |= keras_adapter.create_seed_hooks(source.get_next_seed)
    return _patch_functions(hooks)


def add_trial_switch(is_trial: Callable[[], tf.Tensor]) -> contextlib.AbstractContextManager[None]:
    """Turns randomness and logging ops off at run time, whenever `is_trial()` is true.

    One trace then serves both training and the passes that must be repeatable and leave no output.
    """

    def draw_sample(result: float | str, original: Any, **arguments: Any) -> tf.Tensor:
        sample = original(**arguments)
        constant = arguments[result] if isinstance(result, str) else result
        return tf.where(is_trial(), tf.cast(constant, sample.dtype), sample)

    def shuffle_rows(original: Any, value: Any, **arguments: Any) -> tf.Tensor:
        # A batch keeps its order. A fixed pool gives one element to whichever example indexes it.
        value = tf.convert_to_tensor(value)
        is_pool = value.shape.rank and value.shape[0]
        constant = value[:1] if is_pool else value
        return tf.where(is_trial(), constant, original(value, **arguments))

    def draw_box(original: Any, seed: tf.Tensor, **arguments: Any) -> Any:
        return original(seed=tf.where(is_trial(), tf.zeros_like(seed), seed), **arguments)

    def run_logging_op(original: Any, **arguments: Any) -> Any:
        if arguments.get("Tout") or tf.executing_eagerly():  # It has results, so it must run.
            return original(**arguments)

        def run_original() -> tf.Tensor:
            original(**arguments)
            return tf.constant(False)

        return tf.cond(is_trial(), lambda: tf.constant(True), run_original).op

    hooks: dict[tuple[Any, str], Callable[..., Any]] = {
        target: functools.partial(draw_sample, result)
        for target, result in _DETERMINISTIC_RESULTS.items()
    }
    hooks[gen_image_ops, "stateless_sample_distorted_bounding_box"] = draw_box
    hooks[stateless_v2, "stateless_shuffle"] = shuffle_rows
    hooks[gen_logging_ops, "print_v2"] = run_logging_op
    hooks[gen_script_ops, "py_func"] = hooks[gen_script_ops, "eager_py_func"] = run_logging_op
    return _patch_functions(hooks)
