"""A run's directory: its lock, and saving the whole state into it."""

import contextlib
import itertools
from collections.abc import Iterator

from tfga.accumulation.buffers import AccumulationBuffers
from tfga.accumulation.serialization import export_buffers, restore_buffers
from tfga.checkpoint.frozen import FrozenStore, References
from tfga.checkpoint.manager import CHECKPOINT_DIRECTORY, Checkpoint, CheckpointManager
from tfga.checkpoint.schema import encode_state
from tfga.checkpoint.state import RunState
from tfga.checkpoint.variables import VariableStore
from tfga.distribute.cluster import Cluster
from tfga.storage.directory import Directory

_WINDOW_DIRECTORY = "window"


class ModelDir:
    def __init__(self, directory: Directory, cluster: Cluster, keep_count: int) -> None:
        self.directory, self._cluster = directory, cluster
        self.checkpoints = CheckpointManager(directory, cluster, keep_count)
        self._frozen_store = FrozenStore(self.checkpoints)
        self._known_names: set[str] | None = None

    @contextlib.contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Keeps other runs out. The lock of a killed process expires."""

        def acquire_lock() -> None:
            stack.enter_context(self.directory.lock.hold_lease())
            for subdirectory in ("", CHECKPOINT_DIRECTORY):
                self.directory.remove_partial_files(subdirectory)

        with contextlib.ExitStack() as stack:
            self._cluster.run_on_chief(acquire_lock)
            yield

    def _list_names(self) -> set[str]:
        """The chief's listing, since the others' view of a network file system may lag."""
        list_names = self.checkpoints.list_names if self._cluster.is_chief else list
        names = self._cluster.run_with_error_broadcast(list_names)
        return set(self._cluster.all_gather_object(names)[0])

    def has_unknown_checkpoints(self) -> bool:
        """True at first, and if another run has saved since this object last loaded or saved."""
        return self._known_names is None or not self._list_names() <= self._known_names

    def load_checkpoint(self) -> Checkpoint | None:
        checkpoint = self.checkpoints.find_latest_checkpoint()
        self._known_names = self._list_names()
        if checkpoint:
            self._frozen_store.reuse_files(checkpoint)
        return checkpoint

    def save_checkpoint(
        self, state: RunState, store: VariableStore, buffers: AccumulationBuffers
    ) -> None:
        position = state.position
        self._cluster.run_with_error_broadcast(store.check_values_are_finite)
        totals = export_buffers(buffers) if position.is_inside_window else iter(())
        window = ((f"{_WINDOW_DIRECTORY}/{name}", array) for name, array in totals)
        frozen: References = {}  # Filled on the chief, before the first array is read.
        arrays = itertools.chain(store.export_arrays(frozen), window)

        def write_on_chief() -> None:
            try:
                if self._cluster.is_chief:
                    frozen.update(store.save_frozen_variables(self._frozen_store))
                    stored = encode_state(state)
                    stored |= {"variables": store.describe_variables(), "frozen": frozen}
                    count = (
                        position.next_example
                        - position.window_start
                        + len(position.completed_examples)
                    )
                    self.checkpoints.write_checkpoint(position.update, count, stored, arrays)
            finally:
                for _ in arrays:  # Some are collectives, which all workers must join in any case.
                    pass

        self._cluster.run_with_error_broadcast(write_on_chief)
        self._known_names = self._list_names()


def restore_window(checkpoint: Checkpoint, buffers: AccumulationBuffers) -> None:
    restore_buffers(buffers, checkpoint.get_arrays(_WINDOW_DIRECTORY))
