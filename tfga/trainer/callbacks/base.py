"""`Callback`: what the outer loop calls, on every worker at the same point."""

from tfga.engine.train_runner import UpdateRecord
from tfga.objectives.metrics import Results


class Callback:
    """Each hook does nothing by default. Hooks run in the order of `Trainer`'s list.

    Attributes:
        interval: a call into TensorFlow ends whenever the update count is a multiple of it.
    """

    interval: int | None = None

    def on_update(self, record: UpdateRecord) -> None:
        """For each update of a finished call, so the weights may be those of a later one."""

    def on_pause(self) -> None:
        """Before each call into TensorFlow, and after the last. It may be inside a window."""

    def on_steps_begin(self) -> None:
        """After `on_pause`, once it is certain that a call into TensorFlow follows."""

    def on_evaluation(self, results: Results) -> None:
        """After the validation set was evaluated."""

    def should_stop(self) -> bool:
        """It must give the same answer on all workers."""
        return False

    def on_train_end(self) -> None:
        """At the end of the call or, with `epochs`, of each epoch."""

    def on_abort(self, error: BaseException) -> None:
        """After a signal or a data error, either of which leaves the run consistent."""
