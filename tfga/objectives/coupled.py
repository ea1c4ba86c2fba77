"""Losses that compare a batch's examples with each other, by gradient caching."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfga.compat import graphs
from tfga.compat.layers import Model
from tfga.compat.variables import unwrap_variable
from tfga.distribute.cluster import Cluster
from tfga.forward.context import ForwardContext
from tfga.objectives.base import LossResult, Objective
from tfga.objectives.gradient_cache import CachingPass, GradientCache


@dataclasses.dataclass(frozen=True)
class CoupledLoss:
    """A loss over the whole batch, such as SimCLR's or CLIP's. Pass it to `Trainer` as `loss_fn`.

    Attributes:
        encode: `(model, batch, training)` -> tensors with a row per example.
        loss: those outputs, for the whole batch -> its mean loss. Variables that it uses train too.
    """

    encode: Callable[[Any, Any, bool], Any]
    loss: Callable[[Any], Any]

    def __call__(self, model: Model, batch: Any, training: bool) -> tuple[Any, Any]:
        """The summed loss and the weight of a batch that fits in one pass."""
        outputs = self.encode(model, batch, training)
        size = tf.cast(tf.shape(tf.nest.flatten(outputs)[0])[0], tf.float32)
        return tf.cast(self.loss(outputs), tf.float32) * size, size


class CoupledObjective(Objective):
    def __init__(
        self, loss: CoupledLoss, cluster: Cluster, context: ForwardContext, training: bool
    ) -> None:
        self._loss, self._model, self._training = loss, context.model, training
        self.first_pass = self._pass = CachingPass(
            cluster, context, self._collect_outputs, training, gives_totals=True
        )

    def find_extra_variables(self) -> list[tf.Variable]:
        in_model = {id(unwrap_variable(variable)) for variable in self._model.variables}
        return [x for x in self._pass.caches[0].find_variables() if id(x) not in in_model]

    def call_model(self, batch: Any) -> Any:
        return graphs.convert_with_autograph(self._loss.encode)(self._model, batch, self._training)

    def _compute_mean_loss(self, outputs: Any) -> tuple[tf.Tensor, tf.Tensor]:
        loss = graphs.convert_with_autograph(self._loss.loss)(outputs)
        return tf.convert_to_tensor(loss), tf.zeros([0], tf.float64)

    def _collect_outputs(self, batch: Any, ids: tf.Tensor) -> None:
        outputs = self.call_model(batch)
        if not self._pass.caches:
            GradientCache(self._pass, self._compute_mean_loss, outputs)
        self._pass.caches[0].add_rows(outputs, ids)

    def compute_loss(self, batch: Any, ids: tf.Tensor) -> LossResult:
        total, linear = self._pass.caches[0].get_share(self.call_model(batch), ids)
        return LossResult(total, tf.cast(tf.size(ids), tf.float32), {}, check_value=linear)
