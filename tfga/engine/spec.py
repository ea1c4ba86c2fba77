"""What the user asked for, and how it is run."""

import dataclasses
import enum
import math
from typing import NamedTuple

from tfga.arguments import is_bfloat16, normalize_integer_fields, validate_boolean, validate_integer
from tfga.compat import layers
from tfga.compat.layers import Model
from tfga.data.partitioning import ceil_divide
from tfga.data.schedules import BatchSize
from tfga.distribute.cluster import Cluster
from tfga.objectives.base import LossFn
from tfga.objectives.compiled.objective import CompiledStep


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Speed and memory settings for `Trainer` and `prepare`. Only the two dtypes change the update.

    Attributes:
        jit_compile: whether micro-batches run under XLA. Left out, tfga chooses.
        lanes: under XLA, the equal parts of a micro-batch that run side by side. Left out, 2 for a
            small model on a CPU.
        regroup: whether examples of unequal length are sorted within a window, to save padding.
        micro_batch_tokens: the most examples x padded length in a micro-batch.
        memory_budget_mb: the GPU's or the process's memory that a chosen micro-batch keeps within.
        recompute: whether activations are recomputed in the backward pass. Left out, only if the
            micro-batch size is automatic and one example does not fit otherwise.
        shard_optimizer: whether each replica keeps and steps only a part of the optimizer's state.
        buffer_dtype: "bfloat16" halves the buffers' memory, and rounds them without bias.
        wire_dtype: "bfloat16" halves the all-reduce, and rounds what is sent.
    """

    jit_compile: bool | None = None
    lanes: int | None = None
    regroup: bool = True
    micro_batch_tokens: int | None = None
    memory_budget_mb: int | None = None
    buffer_dtype: str | None = None
    wire_dtype: str | None = None
    recompute: bool | None = None
    shard_optimizer: bool = False

    def __post_init__(self) -> None:
        normalize_integer_fields(self, "lanes", "micro_batch_tokens", "memory_budget_mb")
        is_automatic = self.jit_compile in (None, "auto")  # The latter as in `compile`.
        jit_compile = None if is_automatic else validate_boolean("jit_compile", self.jit_compile)
        object.__setattr__(self, "jit_compile", jit_compile)
        optional = [] if self.recompute is None else ["recompute"]
        for name in ("regroup", "shard_optimizer", *optional):
            object.__setattr__(self, name, validate_boolean(name, getattr(self, name)))
        is_bfloat16("buffer_dtype", self.buffer_dtype)
        is_bfloat16("wire_dtype", self.wire_dtype)


@dataclasses.dataclass(frozen=True)
class TrainingSpec:
    """The arguments that training and evaluation share."""

    cluster: Cluster
    model: Model
    loss_fn: LossFn | CompiledStep
    batch_size: BatchSize
    micro_batch_size: int | None
    tuning: Tuning

    def __post_init__(self) -> None:
        self.get_batch_size(0)
        normalize_integer_fields(self, "micro_batch_size")

    @property
    def is_compiled(self) -> bool:
        return isinstance(self.loss_fn, CompiledStep)

    @property
    def has_batch_schedule(self) -> bool:
        return callable(self.batch_size)

    def get_batch_size(self, update: int) -> int:
        size = self.batch_size(update) if callable(self.batch_size) else self.batch_size
        return validate_integer("batch_size", size)

    def get_per_replica_size(self, batch_size: int) -> int:
        """The most examples of a batch that one replica takes."""
        return ceil_divide(batch_size, self.cluster.replica_count)

    @property
    def splits_batches(self) -> bool:
        """False if the settings put every batch into one micro-batch, whatever the memory."""
        if (
            self.has_batch_schedule
            or self.cluster.replica_count > 1
            or self.tuning.micro_batch_tokens
        ):
            return True
        return (self.micro_batch_size or 0) < self.get_batch_size(0)

    @property
    def sorts_by_length(self) -> bool:
        # Batch statistics would be those of examples of one length.
        return self.tuning.regroup and not layers.list_batch_norms(self.model)


@dataclasses.dataclass(frozen=True)
class Choices:
    """`Trainer.choices`: what tfga has selected so far. A checkpoint keeps it."""

    micro_batch_size: int | None = None
    safe_length: int | None = None
    jit_compile: bool | None = None
    lanes: int | None = None


class XlaMode(enum.Enum):
    ENABLED = True
    DISABLED = False
    POSTPONED = None  # The run is too short so far to repay compiling.


class XlaConfig(NamedTuple):
    """The static shape of the rounds that XLA runs."""

    micro_batch_size: int
    max_round_count: int  # In one segment.
    lane_count: int


@dataclasses.dataclass(frozen=True)
class ExecutionConfig:
    """Everything that a runner needs to know about how to split and run a batch.

    Attributes:
        max_safe_length: the longest examples of which `micro_batch_size` are known to fit.
        unpadded_axes: the axes of unknown length along which padding is not known to be harmless.
    """

    micro_batch_size: int
    max_safe_length: float = math.inf
    unpadded_axes: tuple[int, ...] = ()
    xla_mode: XlaMode = XlaMode.DISABLED
    max_round_count: int = 1
    lane_count: int = 1

    def get_xla_config(self) -> XlaConfig | None:
        if self.xla_mode is not XlaMode.ENABLED:
            return None
        return XlaConfig(self.micro_batch_size, self.max_round_count, self.lane_count)

    def get_choices(self) -> Choices:
        return Choices(
            self.micro_batch_size,
            int(self.max_safe_length) if math.isfinite(self.max_safe_length) else None,
            self.xla_mode.value,
            self.lane_count if self.xla_mode is XlaMode.ENABLED else None,
        )
