"""The `Objective` for what a user passes as `loss_fn`."""

from typing import Any

from tfga.data.examples import ExampleSpec
from tfga.distribute.cluster import Cluster
from tfga.forward.context import ForwardContext
from tfga.objectives.base import Objective
from tfga.objectives.compiled.objective import CompiledObjective, CompiledStep
from tfga.objectives.coupled import CoupledLoss, CoupledObjective
from tfga.objectives.summed import SummedObjective


def create_objective(
    loss_fn: Any, cluster: Cluster, context: ForwardContext, spec: ExampleSpec, training: bool
) -> Objective:
    if isinstance(loss_fn, CompiledStep):
        return CompiledObjective(cluster, context, spec, training)
    if isinstance(loss_fn, CoupledLoss):
        return CoupledObjective(loss_fn, cluster, context, training)
    return SummedObjective(loss_fn, context.model, training)
