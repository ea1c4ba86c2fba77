"""`Objective`: what the engine needs from a kind of loss."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tfga.accumulation.buffers import AccumulationBuffers, WindowTotals
from tfga.accumulation.update import GradientTransform
from tfga.compat.variables import Variable
from tfga.errors import InputError
from tfga.objectives.metrics import Ratio, Results, Transform, compute_results

LossFn = Callable[[Any, Any, bool], Any]


class NotSeparableError(InputError):
    """A loss or a metric is not made of sums over the examples.

    Attributes:
        call_indices: of such losses and metrics among the calls of a compiled step, if known.
    """

    call_indices: frozenset[int] = frozenset()


class LossParts(NamedTuple):
    """The rest of a loss that its objective has taken apart, `model.losses` included.

    Attributes:
        other_terms: by name, the sums that have another divisor than the primary one.
        penalties: values that do not depend on the batch.
        activities: values of the micro-batch, whose reduction the start-up check finds.
        variables: those to differentiate by, if not all.
        stop_gradients: tensors that count as constants.
    """

    other_terms: Mapping[str, Ratio] = {}
    penalties: Sequence[tf.Tensor] = ()
    activities: Sequence[tf.Tensor] = ()
    variables: Sequence[Variable] | None = None
    stop_gradients: Sequence[tf.Tensor] = ()


class LossResult(NamedTuple):
    """The loss of one micro-batch. Without `parts`, the model's added losses are still to come.

    Attributes:
        total: summed over `weight` examples or tokens.
        check_value: a sum over the examples that the start-up check compares, if `total` is none.
        statistics: vectors that are summed over the window. The check expects them to add up.
        secondary: the loss of each further optimizer.
    """

    total: tf.Tensor
    weight: tf.Tensor
    metrics: dict[str, Ratio]
    check_value: tf.Tensor | None = None
    parts: LossParts | None = None
    statistics: Mapping[str, tf.Tensor] = {}
    unchecked_statistics: Mapping[str, tf.Tensor] = {}
    secondary: Sequence[Any] = ()


class FirstPass(Protocol):
    """A forward pass over a whole window, which must finish before any gradient is computed.

    Its results are not saved, so an interrupted window starts again.

    Attributes:
        gives_totals: whether an evaluation needs no second pass.
    """

    buffers: AccumulationBuffers
    gives_totals: bool

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether its buffers keep their shapes within a window, as XLA needs."""

    def collect_outputs(self, batch: Any, ids: tf.Tensor) -> None:
        """Traced for a micro-batch. It adds to `buffers`."""

    def finish_window(self) -> WindowTotals:
        """Traced for each replica, to run after the window's last micro-batch."""

    def reset(self, first_id: int, example_count: int) -> None:
        """Prepares for the examples from position `first_id` on."""

    def fill_with_noise(self, example_count: int) -> None:
        """Stands in for a pass from position 0 on, for trials and checks."""


class Objective(abc.ABC):
    """A loss of one model, for training or for evaluation. `ids` are positions in the run.

    Attributes:
        transforms: the last step of each metric that is a `Ratio`, by its name, once traced.
    """

    first_pass: FirstPass | None = None
    transforms: Mapping[str, Transform | None] = {}

    @abc.abstractmethod
    def call_model(self, batch: Any) -> Any:
        """Runs the user's forward pass, with no result of the first pass."""

    @abc.abstractmethod
    def compute_loss(self, batch: Any, ids: tf.Tensor) -> LossResult: ...

    def find_extra_variables(self) -> list[tf.Variable]:
        """The trainable variables outside the model. It is called once `first_pass` is traced."""
        return []

    def extend_caching(self, error: NotSeparableError) -> bool:
        """Moves what raised `error` into a new `first_pass`. Returns whether it could."""
        return False

    def check_optimizer(self, optimizer: Any) -> None:  # noqa: B027
        """Raises if the loss was written for another optimizer."""

    def get_gradient_transform(self, index: int) -> GradientTransform | None:
        """What the update does to a window's gradients before optimizer `index` gets them."""
        return None

    def list_result_names(self) -> list[str]:
        return ["loss", *self.transforms]

    def complete_totals(self, windows: Sequence[WindowTotals]) -> list[WindowTotals]:
        """Adds whatever needs a whole window. The results add up over windows."""
        return list(windows)

    def compute_results(self, windows: Sequence[WindowTotals]) -> list[Results]:
        """For each of some completed totals, the loss and then the metrics."""
        return [compute_results(totals, self.transforms) for totals in windows]
