"""Gradient accumulation: however a batch is split, the update is that of the full batch."""

import sys

__version__ = "0.1.0"

# The commands set TensorFlow's log level before importing it, and `tfga.launch` never imports it.
if not (
    sys.argv[:1] == ["-m"] and {"tfga.launch", "tfga.predict", "tfga.train"} & set(sys.orig_argv)
):
    from tfga.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        import importlib

        if name in ("api", "errors"):
            raise AttributeError(name)
        return getattr(importlib.import_module("tfga.api"), name)
