"""How much memory a GPU has, and how much a pass takes, by TensorFlow's allocator."""

from collections.abc import Callable

import tensorflow as tf

from tfga.compat.devices import get_memory_limit_bytes

# The rest is for fragmentation, the all-reduce, the inputs and the cached casts.
_SAFETY_FACTOR = 0.8


class GpuMemory:
    is_shared = False

    def __init__(self, device: str) -> None:
        self._device = device

    def get_used_bytes(self) -> int:
        return tf.config.experimental.get_memory_info(self._device)["current"]

    def get_free_bytes(self) -> int:
        return get_memory_limit_bytes(self._device) - self.get_used_bytes()

    def get_budget_bytes(self) -> int:
        return self.get_used_bytes() + int(self.get_free_bytes() * _SAFETY_FACTOR)

    def measure_peak_bytes(self, action: Callable[[], object]) -> int:
        action()  # On a new shape cuDNN tries every algorithm, with gigabytes of scratch memory.
        tf.config.experimental.reset_memory_stats(self._device)
        action()
        return tf.config.experimental.get_memory_info(self._device)["peak"]
