"""The public names, which `tfga` exports."""

from tfga.accumulation.accumulator import GradientAccumulator
from tfga.data.reader import Seekable
from tfga.data.schedules import batch_steps, batch_warmup
from tfga.diagnostics.verify import Verdict, verify
from tfga.distribute.proxy import bypass_proxy_for_workers
from tfga.engine.spec import Tuning
from tfga.errors import InputError, Interrupted, RunError
from tfga.fit.model_adapter import prepare
from tfga.fit.optimizer import AccumulationOptimizer
from tfga.objectives.chunked import chunked_cross_entropy
from tfga.objectives.coupled import CoupledLoss
from tfga.objectives.metrics import Ratio
from tfga.trainer.options import Saving, Validation
from tfga.trainer.trainer import Trainer

bypass_proxy_for_workers()  # On import, since a program creates its own strategy.

__all__ = [
    "AccumulationOptimizer",
    "CoupledLoss",
    "GradientAccumulator",
    "InputError",
    "Interrupted",
    "Ratio",
    "RunError",
    "Saving",
    "Seekable",
    "Trainer",
    "Tuning",
    "Validation",
    "Verdict",
    "batch_steps",
    "batch_warmup",
    "chunked_cross_entropy",
    "prepare",
    "verify",
]
