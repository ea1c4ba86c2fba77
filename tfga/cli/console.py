"""A command's output and exit status. It does not import TensorFlow."""

import contextlib
import io
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator

from tfga import errors
from tfga.cli.exits import exit_with_error


@contextlib.contextmanager
def suppress_startup_logs() -> Iterator[None]:
    """Hides what TensorFlow prints before it reads its log level, unless the user has set one."""
    if "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        yield
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    warnings.filterwarnings("ignore", module="tensorflow")
    saved_stderr = os.dup(2)
    try:
        with open(os.devnull, "w") as null_device:
            os.dup2(null_device.fileno(), 2)
        yield
    finally:
        os.dup2(saved_stderr, 2)
    logging.getLogger("tensorflow").setLevel(logging.ERROR)


def configure_logging(is_verbose: bool) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal may not encode users' text.
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("tfga")
    log.addHandler(logging.StreamHandler(sys.stdout))
    log.setLevel(logging.INFO if is_verbose else logging.ERROR)
    log.propagate = False


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except errors.InputError as error:
        exit_with_error(str(error), errors.BAD_INPUT)
    except errors.RunError as error:
        exit_with_error(str(error), errors.FAILED)
    except Exception as error:
        traceback.print_exc()
        exit_with_error(f"Stopped by the {type(error).__name__} above.", errors.FAILED)
