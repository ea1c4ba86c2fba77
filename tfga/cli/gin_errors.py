"""Classifying the exceptions that gin and configurables raise."""

import contextlib
import http
import pathlib
import re
import site
import sys
import traceback
from collections.abc import Iterator

from tfga.errors import InputError, RunError, classify_read_error

_PACKAGE_DIRECTORY = pathlib.Path(__file__).parent.parent


@contextlib.contextmanager
def translate_config_errors() -> Iterator[None]:
    """Converts a failure to parse a config, or to build its objects, to InputError or RunError.

    An exception that indicates a bug propagates unchanged, with its traceback.
    """
    try:
        yield
    except (InputError, RunError) as error:
        error_class = InputError if isinstance(error, InputError) else RunError
        raise error_class(str(error).split("\n  In ")[0]) from error
    except SyntaxError as error:
        if str(error.filename).endswith(".py"):
            raise
        location = f"{error.filename}, line {error.lineno}"
        raise InputError(f"Syntax error in {location}: {error.msg.splitlines()[0]}") from error
    except Exception as error:
        message = " ".join(str(error).split())
        if any(map(_is_transient, _list_causes(error))):
            raise RunError(message) from error
        if _is_bug(error):
            raise
        if "'tfa." in message or "@tfa." in message:
            message += " TensorFlow Addons needs the extra `addons`."
        raise InputError(message) from error


def _list_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _is_transient(error: BaseException) -> bool:
    """Whether `error` is a failed download or an I/O error, which may not recur after a restart."""
    status = getattr(getattr(error, "response", None), "status_code", getattr(error, "code", None))
    if isinstance(status, int):
        return status >= 500 or status == http.HTTPStatus.TOO_MANY_REQUESTS
    # HTTP clients share no exception base class, but use similar class names.
    is_network_error = any(
        re.search("Connect|Timeout|URLError", cls.__name__) for cls in type(error).__mro__
    )
    return is_network_error or classify_read_error(error) is RunError


def _is_bug(error: Exception) -> bool:
    """False where gin or a library rejects a value of the config, or a file that it names."""
    filenames = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    library_prefixes = ("<", sys.base_prefix, *site.getsitepackages(), site.getusersitepackages())
    has_user_frame = any(
        not name.startswith((*library_prefixes, str(_PACKAGE_DIRECTORY))) for name in filenames
    )
    if isinstance(error, OSError):
        return False
    is_raised_in_tfga = filenames[-1].startswith(str(_PACKAGE_DIRECTORY))
    return (
        has_user_frame
        or is_raised_in_tfga
        or not isinstance(error, ValueError | TypeError | ImportError)
    )
