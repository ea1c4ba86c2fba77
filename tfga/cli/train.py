"""The `train` command's flags, messages and exit status. It imports TensorFlow lazily."""

import argparse
import gc
import sys

from tfga import __version__, errors
from tfga.arguments import validate_integer
from tfga.cli import tf_config
from tfga.cli.console import configure_logging, exit_on_error, suppress_startup_logs
from tfga.cli.exits import install_exit_handlers


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tfga.train",
        description="Trains what gin files describe. Run the same command again to resume.",
        epilog="Exit status: 0 done, 1 failed, 2 bad input, 75 stopped by a signal and resumable.",
        allow_abbrev=False,
    )
    add_flag = parser.add_argument
    add_flag(
        "--gin_file",
        action="append",
        required=True,
        metavar="FILE",
        help="repeatable; later files override earlier ones",
    )
    add_flag(
        "--gin_bindings",
        "--gin_param",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="repeatable; they override the files",
    )
    add_flag(
        "--gin_search_paths",
        action="append",
        default=[],
        metavar="DIR,DIR",
        help="where to look for gin files first",
    )
    add_flag(
        "--model_dir",
        metavar="DIR",
        help="a path, or an s3:// or gs:// URL, for checkpoints, logs and model.keras",
    )
    add_flag("--cpu_replicas", type=int, metavar="N", help="train on N logical CPU replicas")
    add_mode = parser.add_mutually_exclusive_group().add_argument
    add_mode("--eval_only", action="store_true", help="evaluate the newest checkpoint, and stop")
    add_mode(
        "--verify",
        action="store_true",
        help="check that micro-batching does not change the gradient, and stop",
    )
    add_mode("--fetch_only", action="store_true", help="download what the config needs, and stop")
    add_flag("--version", action="version", version=f"tfga {__version__}")
    return parser


def main() -> None:
    flags = create_parser().parse_args()
    install_exit_handlers()
    with exit_on_error():
        if not (flags.model_dir or flags.verify or flags.fetch_only):
            raise errors.InputError("Pass --model_dir, the directory for checkpoints and logs.")
        if flags.cpu_replicas is not None:
            validate_integer("--cpu_replicas", flags.cpu_replicas)
        is_single_process = flags.verify or flags.fetch_only
        cluster = None if is_single_process else tf_config.read_tf_config()
        if cluster and cluster.index is None:
            print("The workers evaluate together, so this evaluator has nothing to do.")
            sys.exit(0)
        is_quiet = flags.fetch_only or flags.eval_only  # The latter prints one JSON object.
        configure_logging(is_verbose=not is_quiet and (cluster is None or cluster.is_chief))
        with suppress_startup_logs():
            from tfga.cli import experiment
        gc.freeze()  # Tracing triggers many collections, which would traverse all of TensorFlow.
        status = experiment.run_experiment(flags, cluster)
    sys.exit(status)
