"""Storing a model's frozen variables once, in files that a run's checkpoints refer to."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import xxhash

from tfga.checkpoint.manager import FROZEN_DIRECTORY, Checkpoint, CheckpointManager
from tfga.errors import InputError

# Below either, as with moving statistics alone, a checkpoint stays complete by itself.
_MIN_FILE_BYTES, _MIN_MODEL_FRACTION = 1 << 16, 0.02

# By a variable's index in the model, as text: the name of a file, and the value's digest there.
References = dict[str, list[str]]


class FrozenVariable(NamedTuple):
    index_in_model: int
    identity: int
    read_value: Callable[[], np.ndarray]


def compute_digest(array: np.ndarray) -> str:
    digest = xxhash.xxh3_128(f"{array.dtype} {array.shape}".encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


class FrozenStore:
    """Compares values at each save, since a frozen variable can still be assigned."""

    def __init__(self, manager: CheckpointManager) -> None:
        self._manager = manager
        self._file_by_digest: dict[str, str] = {}
        self._verified_names: set[str] = set()
        self._previous_digests: dict[int, str] = {}

    def reuse_files(self, checkpoint: Checkpoint) -> None:
        self._file_by_digest = {
            digest: name for name, digest in checkpoint.frozen_references.values()
        }

    def _find_usable_names(self) -> set[str]:
        """A file of an earlier process is read once, so that a damaged one is written again."""
        names = set(self._file_by_digest.values()) & set(self._manager.list_frozen_names())
        unverified = names - self._verified_names
        self._verified_names |= set(filter(self._manager.is_frozen_file_intact, unverified))
        return names & self._verified_names

    def store_variables(self, variables: list[FrozenVariable], model_bytes: int) -> References:
        """Writes the values that no file has yet. The checkpoint must hold those left out."""
        usable_names = self._find_usable_names()
        files = {key: name for key, name in self._file_by_digest.items() if name in usable_names}
        digests, new_variables, new_bytes = {}, {}, 0
        for variable in variables:
            value = variable.read_value()
            digests[variable.identity] = digest = compute_digest(value)
            is_constant = self._previous_digests.get(variable.identity, digest) == digest
            if is_constant and digest not in files:
                new_variables[digest], new_bytes = variable, new_bytes + value.nbytes
        if new_bytes >= max(_MIN_FILE_BYTES, _MIN_MODEL_FRACTION * model_bytes):
            name = self._manager.write_frozen_file(
                xxhash.xxh3_64_hexdigest("".join(new_variables).encode()),
                ((digest, variable.read_value()) for digest, variable in new_variables.items()),
            )
            self._verified_names.add(name)
            files |= dict.fromkeys(new_variables, name)
        self._file_by_digest, self._previous_digests = files, digests
        return {
            str(variable.index_in_model): [files[digest], digest]
            for variable in variables
            if (digest := digests[variable.identity]) in files
        }


class FrozenReader:
    """Opens a checkpoint's frozen files only for values that the model does not have already."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._arrays_by_file: dict[str, Mapping[str, np.ndarray]] = {}

    def read_value(self, index: int, current_value: np.ndarray) -> np.ndarray:
        name, digest = self._checkpoint.frozen_references[str(index)]
        if compute_digest(current_value) == digest:
            return current_value
        if name not in self._arrays_by_file:
            file = self._checkpoint.open_frozen_file(name)
            if file is None:
                raise InputError(
                    f"Cannot resume from {self._checkpoint.path}: {name}, which has its frozen "
                    "weights, is missing or corrupt. Put that file back beside it, or build the "
                    "model with the same frozen weights."
                )
            self._arrays_by_file[name] = file.get_arrays(FROZEN_DIRECTORY)
        return self._arrays_by_file[name][digest]
