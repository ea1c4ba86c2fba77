"""Patching a method or a function for a while, in one thread."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from tfga.compat.private_api import get_private_attribute

_LOCK = threading.Lock()


class _ThreadLocalPatch:
    """Replaces a callable. Replicas share objects, but each traces in a thread of its own."""

    autograph_info__ = None  # AutoGraph calls an object with this attribute unconverted.

    def __init__(self, owner: Any, name: str) -> None:
        self.original = get_private_attribute(owner, name)
        self.was_inherited = name not in vars(owner)
        self.hooks_by_thread: dict[int, list[Callable[..., Any]]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if hooks := self.hooks_by_thread.get(threading.get_ident()):
            return hooks[-1](self.original, *args, **kwargs)
        return self.original(*args, **kwargs)

    def __get__(self, instance: Any, _: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)


def _set_attribute(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type):
        setattr(owner, name, value)
    else:
        vars(owner)[name] = value  # Keras's `__setattr__` would track or forward it.


@contextlib.contextmanager
def patch_method(owner: Any, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    """Routes this thread's `owner.name(*args)` to `hook(original, *args)`.

    `owner` is an object, a module, or the class that defines the method. The innermost patch wins.
    """
    thread = threading.get_ident()
    with _LOCK:
        if not isinstance(vars(owner).get(name), _ThreadLocalPatch):
            _set_attribute(owner, name, _ThreadLocalPatch(owner, name))
        patch = vars(owner)[name]
        patch.hooks_by_thread.setdefault(thread, []).append(hook)
    try:
        yield
    finally:
        with _LOCK:
            patch.hooks_by_thread[thread].pop()
            if not patch.hooks_by_thread[thread]:
                del patch.hooks_by_thread[thread]
            if not patch.hooks_by_thread and patch.was_inherited:
                del vars(owner)[name]
            elif not patch.hooks_by_thread:
                _set_attribute(owner, name, patch.original)


@functools.cache
def _expose_getter(cls: type, name: str) -> Any:
    """Makes a property call `holder.get_value`, which `patch_method` can replace."""
    original = vars(cls)[name]
    holder = types.SimpleNamespace(get_value=original.fget)
    setattr(cls, name, original.getter(lambda instance: holder.get_value(instance)))
    return holder


def patch_property(cls: type, name: str, value: Any) -> contextlib.AbstractContextManager[None]:
    """Gives this thread `value` for a property that `cls` defines."""
    with _LOCK:
        holder = _expose_getter(cls, name)
    return patch_method(holder, "get_value", lambda *_: value)


@contextlib.contextmanager
def patch_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an instance attribute meanwhile, for all threads, without Keras tracking it."""
    previous = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(previous)
