"""Deferring the gradients of dense kernels that a micro-batch gives only a few rows.

Such a gradient is a low-rank product, and adding it costs several passes over the kernel. Stacking
the factors of many micro-batches gives their sum in one product.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tfga.accumulation.buffer_keys import BufferKey, GradientKey
from tfga.accumulation.buffers import AccumulationBuffers
from tfga.compat.patching import patch_method
from tfga.compat.variables import get_byte_count
from tfga.distribute.tracing import run_if

_MAX_RANK = 32  # With more rows, the arithmetic hides the passes.
_MAX_STACKED_ROWS, _MAX_STACKED_BYTES = 512, 32 << 20


class Factors(NamedTuple):
    """A kernel's gradient is `inputs` transposed, times `upstream`."""

    inputs: tf.Tensor
    upstream: tf.Tensor


@dataclasses.dataclass
class CapturedGradients:
    """What one trace of a micro-batch did with its gradients.

    Attributes:
        memory_bound_bytes: of weights that see few rows, so that reading them is their main cost.
    """

    deferred: dict[GradientKey, Factors] = dataclasses.field(default_factory=dict)
    memory_bound_bytes: int = 0

    def get_max_stack_size(self) -> float:
        """How many micro-batches' factors may wait together."""
        tensors = [tensor for factors in self.deferred.values() for tensor in factors]
        if not tensors:
            return math.inf
        row_count, byte_count = max(x.shape[0] for x in tensors), sum(map(get_byte_count, tensors))
        return min(_MAX_STACKED_ROWS // row_count, _MAX_STACKED_BYTES // byte_count)


@contextlib.contextmanager
def capture_gradients(buffers: AccumulationBuffers, defers: bool) -> Iterator[CapturedGradients]:
    """Inspects the gradients added to `buffers`. With `defers`, keeps the low-rank ones."""
    captured = CapturedGradients()

    def add_or_defer(
        original: Any, key: BufferKey, value: Any, factor: tf.Tensor | None = None
    ) -> None:
        if isinstance(key, GradientKey):
            factors = find_low_rank_factors(value)
            if factors or isinstance(value, tf.IndexedSlices):
                captured.memory_bound_bytes += get_byte_count(buffers.variables[key])
            if factors and defers and factor is None:
                captured.deferred[key] = factors
                return
        original(key, value, factor)

    with patch_method(buffers, "add", add_or_defer):
        yield captured


def add_stacked_products(
    buffers: AccumulationBuffers, stacked: dict[GradientKey, Factors], was_empty: tf.Tensor
) -> None:
    """Adds the products of factors that are stacked along a new first axis.

    If the buffers were empty before their micro-batches, they replace its zeros, at no cost.
    """

    def store_products(store: Callable[[GradientKey, tf.Tensor], Any]) -> None:
        for key, factors in stacked.items():
            inputs, upstream = (tf.reshape(tensor, [-1, tensor.shape[-1]]) for tensor in factors)
            store(key, tf.matmul(inputs, upstream, transpose_a=True))

    run_if(
        was_empty,
        lambda: store_products(lambda key, product: buffers.get(key).assign(product)),
        lambda: store_products(buffers.add),
    )


def find_low_rank_factors(gradient: Any) -> Factors | None:
    op = gradient.op if tf.is_symbolic_tensor(gradient) else None
    if op is None or op.type != "MatMul" or gradient.dtype.size < 4:
        return None
    factors = Factors(*op.inputs)
    is_kernel_gradient = op.get_attr("transpose_a") and not op.get_attr("transpose_b")
    if not is_kernel_gradient or not all(tensor.shape.is_fully_defined() for tensor in factors):
        return None
    is_smaller = 4 * sum(map(get_byte_count, factors)) <= get_byte_count(gradient)
    return factors if is_smaller and 0 < factors.inputs.shape[0] <= _MAX_RANK else None
