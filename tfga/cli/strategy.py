"""Creating the distribution strategy from the flags, the devices and `TF_CONFIG`."""

import collections
import contextlib
import faulthandler
import os
import socket
import time
from collections.abc import Iterator

import tensorflow as tf

from tfga.cli.exits import install_exit_handlers
from tfga.cli.gpus import list_installed_gpus, list_visible_gpus
from tfga.cli.tf_config import TFConfig
from tfga.compat.coordination import get_worker_count, wait_at_barrier
from tfga.compat.devices import Communication
from tfga.errors import InputError, RunError

_SHUTDOWN_BARRIER_TIMEOUT_SECONDS = 5
_WORKER_FAILURE_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
)


def create_strategy(
    name: str | None,
    tf_config: TFConfig | None,
    cpu_replicas: int | None,
    timeout_seconds: float,
    communication: str,
) -> tf.distribute.Strategy:
    if name not in (None, "one_device", "mirrored", "multi_worker"):
        raise InputError(
            f"The strategy must be 'one_device', 'mirrored' or 'multi_worker', not {name!r}."
        )
    if communication not in ("auto", "nccl", "ring"):
        raise InputError(
            f"Runtime.communication must be 'auto', 'nccl' or 'ring', not {communication!r}."
        )
    if not cpu_replicas:
        check_cuda_is_loaded()
    has_multiple_devices = cpu_replicas or len(tf.config.get_visible_devices("GPU")) > 1
    name = name or (
        "multi_worker" if tf_config else "mirrored" if has_multiple_devices else "one_device"
    )
    if cpu_replicas and name != "mirrored":
        raise InputError(
            f"--cpu_replicas needs the 'mirrored' strategy, not {name!r}. Is TF_CONFIG set?"
        )
    if name == "one_device":
        return tf.distribute.get_strategy()
    if name == "multi_worker":
        if tf_config is None:
            raise InputError(
                "The 'multi_worker' strategy needs TF_CONFIG. See `python -m tfga.launch`."
            )
        if communication == "nccl" and not tf.config.get_visible_devices("GPU"):
            raise InputError("Runtime.communication is 'nccl', but this worker has no GPU.")
        return _create_multi_worker_strategy(tf_config, timeout_seconds, communication)
    if cpu_replicas:
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_visible_devices([], "GPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * cpu_replicas
        )
    # Without an explicit device list, MirroredStrategy would derive one from TF_CONFIG.
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    return tf.distribute.MirroredStrategy([device.name for device in devices])


def check_cuda_is_loaded() -> None:
    """Without its CUDA libraries TensorFlow uses the CPU, and the command hides that warning."""
    if not tf.config.list_physical_devices("GPU") and list_visible_gpus() and list_installed_gpus():
        raise InputError(
            "This host has an NVIDIA GPU, but TensorFlow cannot load CUDA. Install the extra "
            '`cuda`, as in pip install ".[cuda]", or set TF_CPP_MIN_LOG_LEVEL=0 to see the cause. '
            "To use the CPU, set CUDA_VISIBLE_DEVICES=-1."
        )


def select_precision(name: str) -> str:
    """For "auto", mixed precision where every GPU has bfloat16, from compute capability 8 on."""
    if name != "auto":
        return name
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    capability = min((gpu.get("compute_capability", (0, 0)) for gpu in details), default=(0, 0))
    return "mixed_bfloat16" if capability >= (8, 0) else "float32"


def describe_devices(strategy: tf.distribute.Strategy) -> str:
    """The devices that this worker trains on, such as `2 x NVIDIA H100`."""
    gpu_names = [
        tf.config.experimental.get_device_details(gpu).get("device_name", "GPU")
        for gpu in tf.config.get_visible_devices("GPU")
    ]
    worker_count = get_worker_count(strategy)
    replica_count = strategy.num_replicas_in_sync // worker_count
    counts = collections.Counter(gpu_names[:replica_count] or ["CPU"] * replica_count)
    description = ", ".join(f"{count} x {name}" for name, count in counts.items())
    return description + (f" on each of {worker_count} workers" if worker_count > 1 else "")


def _create_multi_worker_strategy(
    tf_config: TFConfig, timeout_seconds: float, communication: str
) -> tf.distribute.Strategy:
    options = tf.distribute.experimental.CommunicationOptions(
        implementation=Communication(communication.upper())
    )
    _wait_for_workers(tf_config, timeout_seconds)
    os.environ["TF_CONFIG"] = tf_config.encode_for_tensorflow()
    # The constructor blocks in native code, where no Python handler runs. Only faulthandler can
    # time it out if a worker has exited since `_wait_for_workers`.
    faulthandler.dump_traceback_later(timeout_seconds + 30, exit=True)
    strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    faulthandler.cancel_dump_traceback_later()
    install_exit_handlers()  # TensorFlow has replaced the SIGTERM handler.
    return strategy


def _wait_for_workers(tf_config: TFConfig, timeout_seconds: float) -> None:
    """Listens on this worker's port until every other worker's port accepts a connection."""
    assert tf_config.index is not None
    local_address = tf_config.addresses[tf_config.index]
    deadline = time.monotonic() + timeout_seconds
    is_dual_stack = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual_stack else socket.AF_INET
    try:
        listener = socket.create_server(
            ("", int(local_address.rsplit(":", 1)[1])), family=family, dualstack_ipv6=is_dual_stack
        )
    except OSError as error:
        raise RunError(
            f"Cannot listen at {local_address}: {os.strerror(error.errno or 0)}."
        ) from error
    unreachable = [address for address in tf_config.addresses if address != local_address]
    with listener:
        while unreachable := [address for address in unreachable if not _is_reachable(address)]:
            if time.monotonic() > deadline:
                raise RunError(
                    f"The worker at {', '.join(unreachable)} did not come up "
                    f"within {timeout_seconds:g} s."
                )
            time.sleep(0.1)


def _is_reachable(address: str) -> bool:
    host, port = address.rsplit(":", 1)
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=1).close()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def handle_worker_failure(tf_config: TFConfig | None) -> Iterator[None]:
    """Converts a lost connection to RunError, and keeps other errors from causing one."""
    try:
        yield
    except (InputError, RunError):
        if tf_config:
            # Exiting now would disconnect a worker that is still reading the last collective.
            wait_at_barrier("tfga-failed", _SHUTDOWN_BARRIER_TIMEOUT_SECONDS)
        raise
    except _WORKER_FAILURE_ERRORS as error:
        if tf_config is None:
            raise
        raise RunError(
            "Lost contact with another worker: it was killed, froze or is cut off. "
            "Start all workers again to resume."
        ) from error
