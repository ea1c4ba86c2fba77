"""The `predict` command's flags. It imports TensorFlow lazily."""

import argparse
import gc
import signal
import sys

from tfga import __version__
from tfga.arguments import validate_integer
from tfga.cli.console import configure_logging, exit_on_error, suppress_startup_logs
from tfga.errors import INTERRUPTED


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tfga.predict",
        description="Writes each input row, in order, with the trained model's prediction.",
        epilog="Exit status: 0 done, 1 failed, 2 bad input, 75 stopped by a signal.",
        allow_abbrev=False,
    )
    add_flag = parser.add_argument
    add_flag("--model_dir", required=True, metavar="DIR", help="that of a run of tfga.train")
    add_flag("--input", required=True, metavar="PATH", help="a file, or a directory of images")
    add_flag("--output", required=True, metavar="FILE", help="a .jsonl, .csv or .tsv file")
    add_flag(
        "--model_file",
        metavar="NAME",
        help="in model_dir; by default best.keras if it exists, and otherwise model.keras",
    )
    add_flag("--micro_batch_size", type=int, metavar="N", help="by default that of the run")
    add_flag("--max_new_tokens", type=int, metavar="N", help="by default the run's LENGTH")
    add_flag("--encoding", metavar="NAME", help="of the input, unless it is UTF-8, -16 or -32")
    add_flag("--version", action="version", version=f"tfga {__version__}")
    return parser


def main() -> None:
    flags = create_parser().parse_args()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: sys.exit(INTERRUPTED))  # Removes the partial file.
    with exit_on_error():
        for name in ("micro_batch_size", "max_new_tokens"):
            if getattr(flags, name) is not None:
                validate_integer(f"--{name}", getattr(flags, name))
        configure_logging(is_verbose=True)
        with suppress_startup_logs():
            from tfga.cli import inference
        gc.freeze()  # Tracing triggers many collections, which would traverse all of TensorFlow.
        inference.run_inference(flags)
    sys.exit(0)
