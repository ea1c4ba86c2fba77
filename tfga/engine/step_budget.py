"""How long each call into TensorFlow lasts, and how workers agree to stop between two."""

import threading
import time

from tfga.distribute.cluster import Cluster
from tfga.errors import Interrupted

_SECONDS_PER_CALL = 0.5
_MAX_GROWTH = 16


class StepBudget:
    """Grants about half a second's steps at a time. Workers synchronize when those are used up.

    Attributes:
        elapsed_seconds: the chief's time at work, as of the last synchronization.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._steps_per_call = 1
        self.elapsed_seconds = 0.0
        self.start_timing(None)

    def start_timing(self, stop_request: threading.Event | None) -> None:
        self._stop_request, self._started = stop_request, time.perf_counter()
        self._consumed_steps = 0

    @property
    def remaining_steps(self) -> int:
        return self._steps_per_call - self._consumed_steps

    def consume_steps(self, step_count: int) -> int:
        """Returns the remaining steps. Raises `Interrupted` on all workers if one must stop."""
        self._consumed_steps += step_count
        if self.remaining_steps <= 0:
            self.synchronize_stop_request()
        return self.remaining_steps

    def finish_call(self, step_count: int) -> None:
        """Sets the next call's steps from those since `start_timing`, however few they are."""
        self._consumed_steps += step_count
        self.synchronize_stop_request()

    def synchronize_stop_request(self) -> None:
        must_stop = bool(self._stop_request and self._stop_request.is_set())
        local = must_stop, time.perf_counter() - self._started
        stops, seconds = zip(*self._cluster.all_gather_object(local), strict=True)
        self.elapsed_seconds += seconds[0]
        if self._consumed_steps:
            step_count = int(self._consumed_steps * _SECONDS_PER_CALL / max(seconds))
            self._steps_per_call = max(1, min(step_count, _MAX_GROWTH * self._steps_per_call))
        self.start_timing(self._stop_request)
        if any(stops):
            raise Interrupted
