"""`python -m tfga.train` and `python -m tfga.launch`, as real processes."""

import fcntl
import json
import math
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios
import time
import zipfile

import psutil
import pytest
import tensorflow as tf

from tests import small_task
from tests.cli.helpers import LAUNCH, SLOW, TRAIN, assert_one_error, wait_for_update
from tests.helpers import list_checkpoints, read_metrics_log
from tests.markers import distributed
from tests.processes import ROOT, wait_until
from tests.reference import assert_all_close
from tfga.cli import tf_config
from tfga.errors import InputError


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_the_default_task_trains_from_any_directory_with_a_bar_on_a_terminal(tmp_path, model_dir):
    sizes = "UPDATES=12", "BATCH_SIZE=16", "LENGTH=16", "EVAL_EVERY=6", "byte_transformer.depth=1"
    command = [
        *TRAIN,
        "--gin_file=configs/tiny_lm.gin",
        f"--model_dir={model_dir}",
        "--gin_param=UPDATES=1",
    ]
    command += [f"--gin_bindings={binding}" for binding in (*sizes, "byte_corpus.held_out=0.01")]
    master_fd, slave_fd = pty.openpty()
    fcntl.ioctl(slave_fd, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    env = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    subprocess.run(
        [sys.executable, *command],
        stdout=slave_fd,
        stderr=slave_fd,
        cwd=tmp_path,
        env=env,
        check=True,
        timeout=200,
    )
    time.sleep(0.1)
    output = os.read(master_fd, 1 << 16).decode()
    assert output.startswith("Devices: 1 x CPU.")
    assert "\nBatch of 16 = 1 replica x 1 micro-batch x 16 examples" in output
    assert all(
        word in output for word in ("update 12/12 |", " left, loss", "examples/s", "Sample: The")
    )
    lines = read_metrics_log(model_dir)
    assert [line["update"] for line in lines] == [6, 10, 12]
    assert lines[2]["eval_loss"] < lines[0]["eval_loss"]
    assert "UPDATES = 12" in (model_dir / "config.gin").read_text()
    load_script = (
        "import keras, sys; keras.models.load_model(sys.argv[1]); assert 'tfga' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", load_script, model_dir / "model.keras"], check=True)


@distributed
def test_a_run_moves_from_two_workers_to_one_to_three(network, create_flags, model_dir):
    chief, other_worker = network.start_workers(2, *TRAIN, *create_flags(SLOW))
    wait_for_update(model_dir, 1, chief)
    other_worker.terminate()
    assert "Run the same command again to resume" in chief.wait_for_exit(75, timeout_seconds=10)
    assert other_worker.wait_for_exit(75) == ""

    single_worker = network.start(
        *TRAIN, *create_flags("loss_fn.delay_seconds=0.4", "MICRO_BATCH_SIZE=2")
    )
    wait_for_update(model_dir, len(read_metrics_log(model_dir)) + 1, single_worker)
    single_worker.send_signal(signal.SIGINT)
    assert "MICRO_BATCH_SIZE: 1 -> 2" in single_worker.wait_for_exit(75)
    assert not list_checkpoints(model_dir)[-1].name.endswith(
        "-000000000.npz"
    )  # It is inside a window.

    output = network.start(*LAUNCH, "--workers=3", *create_flags()).wait_for_exit()
    assert "3 replicas x 4 micro-batches x 1 example" in output
    assert "inside the next window" in output
    assert [line["update"] for line in read_metrics_log(model_dir)] == [1, 2, 3, 4, 5, 6]
    assert_all_close(small_task.load_exported_model(model_dir), small_task.train_expected_model(6))


@distributed
def test_memory_settings_together_resume_on_other_replica_counts(network, create_flags, model_dir):
    settings = ["Task.loss_fn=@compute_chunked_loss", "Tuning.recompute=True"]
    sharded = [*settings, "Tuning.shard_optimizer=True"]
    chief, other_worker = network.start_workers(
        2, *TRAIN, *create_flags(*sharded, "compute_chunked_loss.delay_seconds=0.15")
    )
    wait_for_update(model_dir, 1, chief)
    other_worker.terminate()
    for worker in (chief, other_worker):
        worker.wait_for_exit(75)
    for replica_count, bindings, updates in ((3, sharded, 3), (2, settings, 4), (2, sharded, 5)):
        flags = create_flags(*bindings, f"UPDATES={updates}")
        network.start(*TRAIN, *flags, f"--cpu_replicas={replica_count}").wait_for_exit()
    network.start(*LAUNCH, "--workers=3", *create_flags(*sharded)).wait_for_exit()
    network.start(*TRAIN, *create_flags(*sharded, "UPDATES=7")).wait_for_exit()
    assert [line["update"] for line in read_metrics_log(model_dir)] == [1, 2, 3, 4, 5, 6, 7]
    assert_all_close(small_task.load_exported_model(model_dir), small_task.train_expected_model(7))


@distributed
def test_the_launcher_saves_despite_repeated_signals(network, create_flags, model_dir):
    launcher = network.start(*LAUNCH, "--workers=2", *create_flags(SLOW, "UPDATES=1000"))
    wait_for_update(model_dir, 1, launcher)
    for _ in range(3):  # `timeout` sends two.
        launcher.terminate()
        time.sleep(0.02)
    assert "and saved" in launcher.wait_for_exit(75, timeout_seconds=20)
    assert list_checkpoints(model_dir)


@pytest.mark.parametrize(
    ("target_worker", "signal_number"), [(0, signal.SIGKILL), (1, signal.SIGSTOP)]
)
@distributed
def test_a_lost_worker_ends_the_others_with_one_line(
    network, create_flags, model_dir, target_worker, signal_number
):
    workers = network.start_workers(2, *TRAIN, *create_flags(SLOW, "UPDATES=1000"))
    wait_for_update(model_dir, 1, workers[0])
    if signal_number == signal.SIGSTOP:
        assert_one_error(
            network.start(*TRAIN, *create_flags()).wait_for_exit(2), "in use by another run"
        )
    workers[target_worker].send_signal(signal_number)
    assert_one_error(
        workers[1 - target_worker].wait_for_exit(1, timeout_seconds=30),
        "Lost contact with another worker",
    )


@distributed
def test_a_worker_that_never_starts_is_reported(network, create_flags):
    config = network.create_tf_configs(2)[0]
    chief = network.start(*TRAIN, *create_flags("Runtime.worker_wait_seconds=2"), TF_CONFIG=config)
    assert_one_error(
        chief.wait_for_exit(1), f"at {json.loads(config)['cluster']['worker'][1]} did not come up"
    )


@pytest.mark.parametrize("difference", ["config", "checkpoint"])
@distributed
def test_workers_that_disagree_stop_before_training(
    network, create_flags, model_dir, tmp_path, difference
):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/checkpoints").symlink_to(ROOT / "tests/fixtures/format-1")
    extra = "--gin_bindings=SEED=1" if difference == "config" else "--model_dir=other"
    first, second = network.create_tf_configs(2)
    workers = (
        network.start(*TRAIN, *create_flags(), TF_CONFIG=first),
        network.start(*TRAIN, *create_flags(), extra, TF_CONFIG=second),
    )
    for worker in workers:
        assert_one_error(
            worker.wait_for_exit(2),
            "disagree on SEED" if difference == "config" else "different checkpoints",
        )
    assert not (model_dir / "metrics.jsonl").exists()


@distributed
def test_a_failing_worker_waits_until_the_others_receive_the_cause(network, create_flags, tmp_path):
    for worker in network.start_workers(
        2, *TRAIN, *create_flags("Task.dataset=@raise_missing_data()")
    ):
        assert_one_error(worker.wait_for_exit(2), "There is no data")
        assert (tmp_path / "late").exists()


def test_a_full_disk_leaves_earlier_checkpoints_intact(tmp_path, create_flags, model_dir):
    model_dir.mkdir()
    train = " ".join(
        [sys.executable, *TRAIN, *create_flags("CHECKPOINT_EVERY=1", "Saving.keep=99")]
    )
    script = f"mount -t tmpfs -o size=48k none run && {train}; echo status $?; cp -r run kept"
    result = subprocess.run(
        ["unshare", "-rmn", "sh", "-c", script],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=200,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    )
    assert "status 1" in result.stdout
    assert_one_error(result.stderr, "No space left on device")
    checkpoint_paths = sorted((tmp_path / "kept/checkpoints").iterdir())
    assert checkpoint_paths
    assert all(zipfile.ZipFile(path).testzip() is None for path in checkpoint_paths)


@distributed
def test_replicas_eval_only_and_initial_weights(network, create_flags, model_dir, tmp_path):
    validation = (
        "Task.validation=@Validation()",
        "Validation.dataset=@held_out/create_sentences()",
        "held_out/create_sentences.epochs=1",
    )
    output = network.start(
        *TRAIN, *create_flags(*validation, "Runtime.seed=0"), "--cpu_replicas=2"
    ).wait_for_exit()
    assert output.startswith("Devices: 2 x CPU.\nBatch of 12 = 2 replicas x 6 micro-batches x 1 ex")
    assert_all_close(small_task.load_exported_model(model_dir), small_task.train_expected_model(6))
    before = read_files(model_dir)
    weights = f"Task.initial_weights='{model_dir}/model.keras'"
    evaluators = [
        network.start(
            *TRAIN, f"--gin_file={model_dir}/config.gin", f"--model_dir={model_dir}", "--eval_only"
        ),
        network.start(*TRAIN, *create_flags(*validation, weights), "--eval_only"),
    ]
    for evaluator in evaluators:
        assert json.loads(evaluator.wait_for_exit())["loss"] == pytest.approx(
            read_metrics_log(model_dir)[-1]["eval_loss"]
        )
    # The given weights, not the checkpoint's.
    assert json.loads(evaluators[1].output)["update"] == 0
    other_optimizer = network.start(*TRAIN, *create_flags("Task.optimizer=@keras.optimizers.SGD()"))
    assert_one_error(other_optimizer.wait_for_exit(2), "Cannot resume", "optimizer")
    other_data = network.start(*TRAIN, *create_flags("create_sentences.count=50"))
    assert_one_error(other_data.wait_for_exit(2), "other data")
    assert read_files(model_dir) == before


@pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="CUDA loads here")
def test_a_gpu_without_cuda_stops_the_command_unless_the_cpu_was_chosen(
    network, create_flags, tmp_path
):
    driver = tmp_path / "nvidia-smi"
    driver.write_text("#!/bin/sh\necho GPU-0\n")
    driver.chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    gpu_run = network.start(*TRAIN, *create_flags(), PATH=path)
    cpu_run = network.start(
        *TRAIN, *create_flags("create_sentences.count=0"), PATH=path, CUDA_VISIBLE_DEVICES=""
    )
    assert_one_error(
        gpu_run.wait_for_exit(2), "cannot load CUDA", ".[cuda]", "CUDA_VISIBLE_DEVICES=-1"
    )
    assert cpu_run.wait_for_exit(2).startswith("Devices: 1 x CPU.")


BAD_INPUT = {
    "--gin_file=configs/nope.gin": "Cannot find the gin file configs/nope.gin",
    "--gin_file=broken.gin": "broken.gin, line 2",
    "--gin_bindings=UPDATES=(": "Syntax error in the binding 'UPDATES=('",
    "--gin_bindings=UPDATE=5": "Did you mean UPDATES?",
    "--gin_bindings=SEED=%SEEDS": "SEEDS",
    "--gin_bindings=held_out/create_sentences.count=1\nTask.dataset=@heldout/create_sentences()": (
        "mean heldout?"
    ),
    "--gin_bindings=Trainer.batch_sise=5": "batch_sise",
    "--gin_bindings=Task.optimizer=@Adamm()": "Adamm",
    "--gin_bindings=MICRO_BATCH_SIZE=0": "micro_batch_size must be a whole number",
    "--gin_bindings=create_sentences.count=0": "The dataset is empty",
    "--gin_file=configs/finetune_classifier.gin": "needs DATA_FILE",
}


def test_bad_input_gets_one_message(network, create_flags, model_dir, tmp_path):
    (tmp_path / "broken.gin").write_text("SEED = 1\nUPDATES = = 2\n")
    # Forks of one process, to load TensorFlow once.
    forks = network.start(
        ROOT / "tests/fork_commands.py", json.dumps([[*create_flags(), flag] for flag in BAD_INPUT])
    )
    for (status, output), message in zip(
        json.loads(forks.wait_for_exit().splitlines()[-1]), BAD_INPUT.values(), strict=True
    ):
        assert status == 2, output
        assert_one_error(output, message)
    assert not (model_dir / "config.gin").exists()


def test_a_bug_keeps_its_traceback_and_a_failed_download_can_be_retried(network, create_flags):
    commands = [
        create_flags(f"Task.dataset=@{name}_dataset()") for name in ("create_buggy", "download")
    ]
    forks = network.start(ROOT / "tests/fork_commands.py", json.dumps(commands))
    (bug_status, bug), (download_status, download) = json.loads(
        forks.wait_for_exit().splitlines()[-1]
    )
    assert (bug_status, download_status) == (1, 1)
    assert 'in create_buggy_dataset\n    return create_sentences().batch(int("twelve"))' in bug
    assert_one_error(download, "Connection refused")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", 'no "cluster"'),
        ('{"cluster": {"worker": ["a:1"]}}', 'no "task"'),
        ('{"cluster": {"worker": ["a"]}, "task": {}}', "not host:port"),
        ('{"cluster": {"ps": ["a:1"]}, "task": {}}', '"ps" job'),
        (
            '{"cluster": {"worker": ["a:1"]}, "task": {"type": "worker", "index": 1}}',
            "not in its cluster",
        ),
    ],
)
def test_a_malformed_tf_config_raises_a_descriptive_error(monkeypatch, text, message):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(InputError, match=message):
        tf_config.read_tf_config()


LISTENER = """
import json, os, pathlib, socket, sys, time
config = json.loads(os.environ["TF_CONFIG"])
index = config["task"]["index"]
port = int(config["cluster"]["worker"][index].split(":")[1])
server = socket.create_server(("", port))  # On every interface, as TensorFlow does.
socket.create_connection(("127.0.0.1", port))
if index and not pathlib.Path("failed").exists():
    pathlib.Path("failed").touch()
    sys.exit("first attempt")
if pathlib.Path("failed").exists() and index:
    pathlib.Path("port").write_text(f"{port}\\n")
time.sleep(100)
"""
CONNECT = "import socket, sys; socket.create_connection(('127.0.0.1', int(sys.argv[1])), 2)"


@pytest.mark.parametrize("isolated", [True, False])
def test_the_launcher_isolates_restarts_and_leaves_no_orphan(network, tmp_path, isolated):
    (tmp_path / "listener.py").write_text(LISTENER)
    options = ["--workers=2", "--max_restarts=1", *["--allow_network"] * (not isolated)]
    launcher = network.start(*LAUNCH, *options, "listener.py")
    port = tmp_path / "port"
    wait_until(lambda: port.exists() and port.read_text().endswith("\n"))
    assert "[worker 1] first attempt\nRestarting the workers (1 of 1)" in launcher.output
    network.start("-c", CONNECT, port.read_text()).wait_for_exit(1 if isolated else 0)
    workers = psutil.Process(launcher.pid).children()
    assert len(workers) == 2
    launcher.send_signal(signal.SIGKILL if isolated else signal.SIGTERM)
    launcher.wait_for_exit(-signal.SIGKILL if isolated else 75)
    wait_until(
        lambda: all(not w.is_running() or w.status() == psutil.STATUS_ZOMBIE for w in workers), 10
    )


def test_without_namespaces_the_launcher_needs_a_flag(tmp_path):
    (tmp_path / "script.py").write_text("print('ran')")
    limits = "for kind in net user; do echo 0 > /proc/sys/user/max_${kind}_namespaces; done"
    script = f"{limits}; {sys.executable} -m tfga.launch --workers=1 script.py"
    result = subprocess.run(
        ["unshare", "-rn", "sh", "-c", script],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (result.returncode, result.stdout) == (2, "")
    assert_one_error(result.stderr, "--allow_network")


def test_epochs_replace_updates_and_set_the_schedule(network, tmp_path):
    (tmp_path / "text.txt").write_text("\n\n".join(f"Paragraph {n}." for n in range(30)))
    bindings = "EPOCHS=3", "BATCH_SIZE=10", "LOG_EVERY=1", "WARMUP_UPDATES=0", "LENGTH=16"
    bindings += "TEXT_FILE='text.txt'", "byte_transformer.depth=1", "Tuning.jit_compile=False"
    flags = [f"--gin_bindings={binding}" for binding in bindings]
    process = network.start(*TRAIN, "--gin_file=configs/tiny_lm.gin", "--model_dir=run", *flags)
    count = int(re.search(r"(\d+) examples to train on", process.wait_for_exit())[1])
    lines = read_metrics_log(tmp_path / "run")
    ends = [count * epoch + min(end, count) for epoch in range(3) for end in (10, 20, 30)]
    assert [line["examples"] for line in lines] == ends
    assert ["eval_loss" in line for line in lines] == [False, False, True] * 3
    decay = 0.1 + 0.9 * (1 + math.cos(math.pi * 8 / 9)) / 2
    assert lines[-1]["learning_rate"] == pytest.approx(0.01 * decay, rel=1e-4)
