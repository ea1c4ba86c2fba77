"""Exiting a command on an error or a signal."""

import os
import signal
import sys
from typing import NoReturn

from tfga import errors


def exit_with_error(message: str, status: int) -> NoReturn:
    """Skips interpreter shutdown, which would block on workers that may have exited."""
    sys.stdout.flush()
    print(f"error: {message}", file=sys.stderr, flush=True)
    os._exit(status)


def install_exit_handlers() -> None:
    """Exits immediately on SIGTERM and SIGINT. Outside training there is no state to save."""

    def handle_signal(*_: object) -> NoReturn:
        print("Stopped. Run the same command again to resume.", file=sys.stderr, flush=True)
        os._exit(errors.INTERRUPTED)

    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, handle_signal)
