"""The failures that tfga explains in one message, and the exit status of each."""

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 75


class InputError(ValueError):
    """A setting, a file or the data is wrong. Running again unchanged will not help."""


class RunError(RuntimeError):
    """The run cannot continue for now, as when the disk is full."""


class DataError(Exception):
    """The dataset failed to give its next examples. The updates before are valid."""


class InvalidDataError(DataError, InputError):
    """The dataset has a malformed example, or names a file that does not exist."""


class DataUnavailableError(DataError, RunError):
    """The dataset could not be read this time, as after an I/O error."""


class Interrupted(SystemExit):
    """SIGTERM or Ctrl-C stopped training between two calls. Uncaught, it exits with status 75."""

    def __init__(self) -> None:
        super().__init__(INTERRUPTED)


def classify_read_error(error: BaseException) -> type[InputError | RunError]:
    """A wrong path or wrong contents are bad input. Any other OS error may be transient."""
    wrong_path = FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError
    is_transient = isinstance(error, OSError) and error.errno and not isinstance(error, wrong_path)
    return RunError if is_transient else InputError
