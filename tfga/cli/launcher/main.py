"""The `launch` command: several local workers that no other host can reach."""

import argparse
import signal
import sys

from tfga import __version__, errors
from tfga.arguments import validate_integer
from tfga.cli import train
from tfga.cli.exits import exit_with_error
from tfga.cli.launcher import processes
from tfga.cli.launcher.network_namespace import enter_network_namespace
from tfga.storage.urls import is_url


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tfga.launch",
        usage="%(prog)s --workers=N [options] (flags of tfga.train | SCRIPT.py [its arguments])",
        description="Runs `python -m tfga.train`, or your own script, as several local workers.",
        allow_abbrev=False,
    )
    add_flag = parser.add_argument
    add_flag("--workers", type=int, required=True, metavar="N", help="the number of workers")
    add_flag(
        "--max_restarts",
        type=int,
        default=0,
        metavar="N",
        help="restarts after a failure (default 0)",
    )
    add_flag(
        "--allow_network",
        action="store_true",
        help="do not isolate the workers, whose ports then take commands from any host",
    )
    add_flag("--version", action="version", version=f"tfga {__version__}")
    return parser


def _launch_workers(arguments: list[str]) -> int:
    script_index = next(
        (
            index
            for index, argument in enumerate(arguments)
            if argument.endswith(".py") and argument[0] != "-"
        ),
        None,
    )
    if script_index is None:
        flags, train_arguments = _create_parser().parse_known_args(arguments)
        model_dir = train.create_parser().parse_args(train_arguments).model_dir
        if is_url(model_dir or "") and not flags.allow_network:
            raise errors.InputError(
                "The workers' private network cannot reach a URL in --model_dir. On a network that "
                "you trust, pass --allow_network."
            )
        command = [sys.executable, "-m", "tfga.train", *train_arguments]
    else:
        flags = _create_parser().parse_args(
            [argument for argument in arguments[:script_index] if argument != "--"]
        )
        command = [sys.executable, *arguments[script_index:]]
    environments = processes.partition_gpus(validate_integer("--workers", flags.workers))
    max_restarts = validate_integer("--max_restarts", flags.max_restarts, minimum=0)
    signals: list[int] = []
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(signal_number, lambda received, _: signals.append(received))
    if not flags.allow_network:
        if script_index is None:
            fetch_command = [
                argument for argument in command if argument not in ("--eval_only", "--verify")
            ]
            fetch_process = processes.start_process([*fetch_command, "--fetch_only"], {})
            if status := processes.supervise_workers([fetch_process], signals):
                return status
        try:
            enter_network_namespace()
        except OSError as error:
            raise errors.InputError(
                f"Cannot give the workers a private network ({error}), and their ports take "
                "commands from any host. On a network that you trust, pass --allow_network."
            ) from error
        environments = [environment | {"HF_HUB_OFFLINE": "1"} for environment in environments]
    restart_count = 0
    while True:
        status = processes.supervise_workers(
            processes.start_workers(command, environments), signals
        )
        if signals and status == errors.FAILED and script_index is not None:
            return errors.INTERRUPTED  # A script need not handle the signal.
        if (
            signals
            or status in (0, errors.BAD_INPUT, errors.INTERRUPTED)
            or restart_count == max_restarts
        ):
            return status
        restart_count += 1
        print(f"Restarting the workers ({restart_count} of {max_restarts}).", file=sys.stderr)


def main() -> None:
    try:
        sys.exit(_launch_workers(sys.argv[1:]))
    except errors.InputError as error:
        exit_with_error(str(error), errors.BAD_INPUT)
