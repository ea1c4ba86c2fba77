"""Adding what the engine has computed to the variables of a model's metrics."""

import numpy as np
import tensorflow as tf

from tfga.compat.variables import (
    get_components,
    is_summed_on_read,
    run_outside_graph_and_strategy,
)
from tfga.distribute.cluster import Cluster
from tfga.objectives.compiled.metrics import MetricLayout


class MetricVariables:
    """Each worker adds its share to its first replica, so reading the state needs no collective."""

    def __init__(self, cluster: Cluster, layout: MetricLayout) -> None:
        self._cluster, self._layout = cluster, layout
        function = tf.function(self._trace_addition, autograph=False)
        self._add_change = run_outside_graph_and_strategy(
            lambda: function.get_concrete_function(tf.TensorSpec([layout.size], tf.float64))
        )

    def add_change(self, change: np.ndarray) -> np.ndarray:
        """Returns the new state."""
        return self._add_change(tf.constant(change, tf.float64)).numpy()

    def _trace_addition(self, change: tf.Tensor) -> tf.Tensor:
        totals = []
        for variable, amount in self._layout.unpack_state(change):
            components = get_components(variable)
            is_shared = isinstance(variable.value, tf.distribute.DistributedValues)
            if is_shared and not is_summed_on_read(variable):
                for component in components:
                    component.assign_add(amount)
                totals.append((variable, components[0].read_value()))
                continue
            share_count = self._cluster.worker_count if is_shared else 1
            if amount.dtype.is_floating:
                amount /= share_count
            else:
                amount = (amount + self._cluster.worker_index % share_count) // share_count
            components[0].assign_add(amount)
            totals.append((variable, tf.add_n([x.read_value() for x in components]) * share_count))
        return self._layout.pack_state(totals)
