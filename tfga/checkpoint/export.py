"""Exporting the model, with averaged weights if the optimizer keeps any."""

import logging
import pathlib
import shutil
from collections.abc import Callable

from tfga.checkpoint.variables import VariableStore
from tfga.compat import optimizers
from tfga.compat.keras2 import keras_adapter
from tfga.compat.keras_hub import complete_saved_configs
from tfga.compat.layers import Model
from tfga.compat.variables import is_sharded_variable, is_sync_on_read
from tfga.distribute.cluster import Cluster
from tfga.storage.directory import Directory
from tfga.storage.local import LocalDirectory
from tfga.storage.os_errors import translate_write_errors
from tfga.storage.staging import create_staging_directory

log = logging.getLogger("tfga")

WriteFiles = Callable[[Model, pathlib.Path], None]


def export_model(cluster: Cluster, store: VariableStore, directory: Directory, name: str) -> None:
    """Writes the `.keras` file `name`."""
    _run_export(cluster, store, directory, lambda target: _save_model(store.model, target, name))


def export_files(
    cluster: Cluster, store: VariableStore, directory: Directory, write_files: WriteFiles
) -> None:
    """Moves what `write_files` puts into an empty directory to `directory`, file by file."""

    def save_files(target: Directory) -> None:
        with target.create_staging_directory() as local_path:
            with translate_write_errors(local_path):
                write_files(store.model, local_path)
            _move_files(local_path, target)

    _run_export(cluster, store, directory, save_files)


def _run_export(
    cluster: Cluster, store: VariableStore, directory: Directory, save: Callable[[Directory], None]
) -> None:
    cluster.run_with_error_broadcast(store.check_values_are_finite)
    with store.use_averages(), complete_saved_configs(store.model):
        if cluster.worker_count > 1 and _is_read_collectively(store.model):
            # To local files first. If the chief failed between two reads, the others would wait.
            with create_staging_directory() as local_path:
                cluster.run_with_error_broadcast(lambda: save(LocalDirectory(local_path)))
                cluster.run_on_chief(lambda: _move_files(local_path, directory))
        else:
            cluster.run_on_chief(lambda: save(directory))


def _is_read_collectively(model: Model) -> bool:
    optimizer = getattr(model, "optimizer", None)  # Keras saves that of a compiled model.
    state = [] if optimizer is None else optimizers.list_state_variables(optimizer)
    return any(map(is_sync_on_read, model.variables)) or any(map(is_sharded_variable, state))


def _move_files(source: pathlib.Path, directory: Directory) -> None:
    for path in sorted(filter(pathlib.Path.is_file, source.rglob("*"))):
        with directory.write_atomically(path.relative_to(source).as_posix()) as partial:
            shutil.move(path, partial)


def _save_model(model: Model, directory: Directory, name: str) -> None:
    try:
        with directory.write_atomically(name) as partial:
            keras_adapter.save_model(model, partial)
    except (NotImplementedError, TypeError) as error:
        name = pathlib.PurePath(name).with_suffix(".weights.h5").name
        with directory.write_atomically(name) as partial:
            model.save_weights(str(partial))
        cause, path = str(error).strip().splitlines()[0], directory.get_location(name)
        log.warning(
            "Keras cannot serialise the model (%s), so %s has its weights alone.", cause, path
        )
