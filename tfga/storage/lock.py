"""`Lock`: a reentrant lease that admits one writer to a directory.

Each acquisition creates the file `.leases/N` for the next generation N, on the condition that it
does not exist. The highest generation is the lease. Only its creator rewrites it, to renew or to
release it, so a former owner's late request does not touch the lease of its successor.

`filelock.SoftFileLease` cannot serve: it has no object stores, and it renews by touching an open
file, which other nodes never see on a file system that publishes changes on `close`.
"""

import abc
import contextlib
import itertools
import logging
import secrets
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from tfga.errors import InputError, RunError
from tfga.storage.process_identity import get_process_identity, is_known_dead

# A lease expires once another process has observed no renewal for this long, on its own clock.
LEASE_SECONDS = 20.0
LEASE_DIRECTORY = ".leases"
RELEASED = "released"
_RENEWALS_PER_LEASE = 5
_POLLS_PER_LEASE = 20

log = logging.getLogger("tfga")


class _Lease(NamedTuple):
    """`content` is `RELEASED`, or has a line each for the process, token and renewal count."""

    generation: int
    content: str


class Lock(abc.ABC):
    """A subclass implements the operations on the files in `LEASE_DIRECTORY`."""

    def __init__(self, location: str) -> None:
        self._location, self._depth, self._owner = location, 0, ""

    @abc.abstractmethod
    def _list_files(self) -> list[str]:
        """Their base names."""

    @abc.abstractmethod
    def _read_file(self, name: str) -> bytes:
        """Empty if the file does not exist."""

    @abc.abstractmethod
    def _create_file(self, name: str, content: bytes) -> None:
        """Leaves an existing file unchanged, with or without an exception."""

    @abc.abstractmethod
    def _overwrite_file(self, name: str, content: bytes) -> None:
        """A concurrent reader must see the prefix that the old and the new content share."""

    @abc.abstractmethod
    def _remove_file(self, name: str) -> None:
        """Does nothing if the file does not exist."""

    @abc.abstractmethod
    def _release_file(self, name: str) -> None:
        """Removes the file, or replaces its content with `RELEASED`."""

    @contextlib.contextmanager
    def hold_lease(self) -> Iterator[None]:
        """Raises `InputError` if a live process holds the lease."""
        with contextlib.nullcontext() if self._depth else self._acquire_lease():
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1

    def check_ownership(self) -> None:
        """Inside `hold_lease`, raises `RunError` if the stored lease is not this object's."""
        if self._depth and not self._is_owner():
            raise RunError(
                f"This run lost its lock on {self._location}, so it stops writing. Another run "
                f"takes the lock over after {LEASE_SECONDS:g} s without a renewal."
            )

    def _raise_in_use(self) -> NoReturn:
        raise InputError(f"{self._location} is in use by another run.") from None

    @contextlib.contextmanager
    def _acquire_lease(self) -> Iterator[None]:
        generation = self._wait_for_expiry().generation + 1
        self._create_lease(generation)
        stop_request = threading.Event()
        renewal_thread = threading.Thread(
            target=self._renew_lease, args=(generation, stop_request), daemon=True
        )
        renewal_thread.start()
        try:
            for previous in self._list_generations():
                if previous < generation:
                    self._remove_file(str(previous))
            yield
        finally:
            stop_request.set()
            renewal_thread.join()
            with contextlib.suppress(InputError, RunError):  # Then the lease expires instead.
                if self._is_owner():
                    self._release_file(str(generation))

    def _list_generations(self) -> list[int]:
        return [int(name) for name in self._list_files() if name.isdecimal()]

    def _read_lease(self) -> _Lease:
        generation = max(self._list_generations(), default=0)
        if not generation:
            return _Lease(0, RELEASED)
        return _Lease(generation, self._read_file(str(generation)).decode(errors="replace"))

    def _is_owner(self) -> bool:
        """Reads the stored lease, because the renewal thread may have been suspended too."""
        return self._read_lease().content.startswith(self._owner)

    def _wait_for_expiry(self) -> _Lease:
        """Counts polls, not seconds, since the owner cannot renew during an outage either."""
        first = self._read_lease()
        if first.content == RELEASED or is_known_dead(first.content.partition("\n")[0]):
            return first
        log.warning(
            "%s is locked. If that run is dead, its lock expires in %g s.",
            self._location,
            LEASE_SECONDS,
        )
        for _ in range(_POLLS_PER_LEASE):
            time.sleep(LEASE_SECONDS / _POLLS_PER_LEASE)
            current = self._read_lease()
            if current.content == RELEASED:
                return current
            if current != first and current.content:  # It is empty while it is being removed.
                self._raise_in_use()
        return first

    def _create_lease(self, generation: int) -> None:
        self._owner = f"{get_process_identity()}\n{secrets.token_hex(16)}\n"
        try:
            self._create_file(str(generation), self._owner.encode())
        except (InputError, RunError):
            # Servers differ in how they report a failed condition. It also fails on a retry of this
            # process's own request whose response was lost, so the stored token decides.
            stored = self._read_lease()
            if stored.generation < generation or not stored.content:
                raise
        if not self._is_owner():
            self._raise_in_use()

    def _renew_lease(self, generation: int, stop_request: threading.Event) -> None:
        for renewal_count in itertools.count(1):
            if stop_request.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
                return
            # A failure only allows a takeover, which `check_ownership` detects.
            with contextlib.suppress(InputError, RunError):
                if self._is_owner():
                    self._overwrite_file(str(generation), f"{self._owner}{renewal_count}".encode())
