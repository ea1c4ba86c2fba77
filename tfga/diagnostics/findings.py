"""What the start-up check can find, the remedy for each, and which findings stop a run."""

import dataclasses
import enum

from tfga.errors import InputError
from tfga.objectives.base import NotSeparableError


class Cause(enum.StrEnum):
    """Why a split changes the result. The values are those of `Verdict.cause`."""

    MEAN_LOSS = "mean loss"
    WRONG_WEIGHT = "wrong weight"
    PADDING = "padding"
    BATCH_NORMALIZATION = "batch normalization"
    BATCH_STATISTICS = "batch statistics"
    COUPLED_EXAMPLES = "coupled examples"
    METRIC = "metric"
    STATE = "state"
    NOT_REPEATABLE = "not repeatable"


REMEDY_BY_CAUSE = {
    Cause.MEAN_LOSS: "`loss_fn` returns a mean. Return the sum over the batch, and the number of "
    "examples or tokens in it as the weight: tfga divides once per update.",
    Cause.WRONG_WEIGHT: "The weight that `loss_fn` returns does not add up over micro-batches. "
    "Return the number of examples or unmasked tokens, not a constant or a padded size.",
    Cause.PADDING: "Padding changes the loss, so `Trainer` adds none, and only examples of equal "
    "shape share a micro-batch. To train faster, mask the padded positions, in the loss and in any "
    "attention, pooling or recurrence.",
    Cause.BATCH_NORMALIZATION: "BatchNormalization normalises each micro-batch by itself. Freeze "
    "it, use GroupNormalization or LayerNormalization, or keep the micro-batch size fixed.",
    Cause.BATCH_STATISTICS: "{subject} takes statistics over the batch, and sees one micro-batch "
    "at a time. Keep the micro-batch size fixed.",
    Cause.COUPLED_EXAMPLES: "The loss of a batch is not the sum of its examples' losses. For a "
    "loss that compares examples use `tfga.CoupledLoss`. Otherwise look for a mean over the batch, "
    "or a penalty that is not multiplied by the weight: tfga adds `model.losses` by itself.",
    Cause.METRIC: "The metric {subject!r} is not a sum over the batch. Return its sum, which tfga "
    "divides by the weight, or a `tfga.Ratio`.",
    Cause.STATE: "The forward pass writes {subject}, by a change that is neither a mean nor a sum "
    "over the examples, as in a stateful RNN. Set `micro_batch_size` to `batch_size` on one "
    "device, or write the variable outside the model.",
    Cause.NOT_REPEATABLE: "Two passes over the same examples differ, because a Python function in "
    "the model or the loss is random or has state. Draw with `tf.random` or `keras.random`, or "
    "move the function into the dataset.",
}
_FAULTS_OF_ANY_BATCH = {Cause.MEAN_LOSS, Cause.WRONG_WEIGHT, Cause.METRIC, Cause.NOT_REPEATABLE}
_FAULTS_OF_A_SPLIT = {Cause.COUPLED_EXAMPLES, Cause.STATE}


@dataclasses.dataclass
class CheckResult:
    """What the check found.

    Attributes:
        findings: by cause, the metric, layer or variable concerned. The most specific comes first.
        unpadded_axes: the axes of unknown length along which padding is not known to be harmless.
        is_conclusive: False if the model rejected every sample.
    """

    findings: dict[Cause, str] = dataclasses.field(default_factory=dict)
    unpadded_axes: tuple[int, ...] = ()
    is_conclusive: bool = True
    padding_changes_only_weight: bool = False

    @property
    def is_additive(self) -> bool:
        """Whether a micro-batch without padding gives the sum of its parts."""
        return self.is_conclusive and self.findings.keys() <= {Cause.PADDING}

    def get_remedy(self, cause: Cause) -> str:
        return REMEDY_BY_CAUSE[cause].format(subject=self.findings.get(cause))

    def raise_on_fault(self, splits_batches: bool) -> None:
        is_split = splits_batches or Cause.PADDING in self.findings
        for cause in self.findings:
            if cause in _FAULTS_OF_ANY_BATCH or (is_split and cause in _FAULTS_OF_A_SPLIT):
                is_about_state = cause in (Cause.STATE, Cause.NOT_REPEATABLE)
                raise (InputError if is_about_state else NotSeparableError)(self.get_remedy(cause))
