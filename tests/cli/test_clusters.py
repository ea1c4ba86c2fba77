"""What schedulers and cloud services give a worker, and what they expect of it."""

import json
import os
import pathlib
import signal
import sys

import pytest

from tests import small_task
from tests.cli.helpers import LAUNCH, SLOW, TRAIN, assert_one_error, wait_for_update
from tests.markers import distributed
from tests.processes import ROOT
from tests.reference import assert_all_close
from tfga.cli.tf_config import read_tf_config
from tfga.devices.cpu.memory import list_cgroup_limits

EXAMPLES = ROOT / "examples/clusters"
PATH = f"{pathlib.Path(sys.executable).parent}:{os.environ['PATH']}"


@pytest.mark.parametrize(
    ("cluster", "task_type", "index"),
    [
        ({"worker": ["b:1"], "master": ["a:1"], "ps": []}, "master", 0),
        ({"chief": ["a:1"], "worker": ["b:1"], "evaluator": ["c:1"]}, "worker", 1),
        ({"chief": ["a:1"], "worker": ["b:1"]}, "evaluator", None),
    ],
)
def test_tf_config_is_read_as_services_write_it(monkeypatch, cluster, task_type, index):
    task = {"type": task_type, "index": 0, "trial": "7"}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task, "job": {}}))
    assert vars(read_tf_config()) == {"addresses": ["a:1", "b:1"], "index": index}


@distributed
def test_a_master_and_a_worker_train_behind_a_proxy_setting(network, create_flags, model_dir):
    cluster = {"master": ["127.0.0.1:21000"], "worker": ["localhost:21001"], "ps": []}
    processes = [
        network.start(
            *TRAIN,
            *create_flags(),
            TF_CONFIG=json.dumps({"cluster": cluster, "task": {"type": job, "index": 0}}),
            https_proxy="http://127.0.0.1:9",  # Nothing listens there, in the tests' own network.
            no_proxy="example.test",
        )
        for job in ("evaluator", "master", "worker")
    ]
    assert "nothing to do" in processes[0].wait_for_exit()
    for process in processes:
        process.wait_for_exit(timeout_seconds=120)
    assert_all_close(small_task.load_exported_model(model_dir), small_task.train_expected_model(6))


@pytest.mark.parametrize(
    ("membership", "directory", "name"),
    [("0::", "", "memory.max"), ("4:cpu,memory:", "memory", "memory.limit_in_bytes")],
)
def test_the_limits_of_a_nested_cgroup_and_its_ancestors_count(
    tmp_path, membership, directory, name
):
    for group, limit in {"": "max", "job": 2**30, "job/step": 2**31, "other": 1}.items():
        (tmp_path / directory / group).mkdir(exist_ok=True)
        (tmp_path / directory / group / name).write_text(f"{limit}\n")
    memberships = f"2:cpuset:/other\n{membership}/job/step/task\n"
    assert list_cgroup_limits(memberships, tmp_path) == [2**31, 2**30]


@distributed
def test_a_size_trial_that_runs_out_of_memory_ends_workers_that_communicate(network, create_flags):
    flags = create_flags(
        "MICRO_BATCH_SIZE=None",
        "Task.model=@build_synchronized_tagger()",
        "Task.loss_fn=@exhaust_memory_on_chief",
    )
    chief, other = network.start_workers(2, *TRAIN, *flags)
    assert_one_error(chief.wait_for_exit(1, timeout_seconds=120), "Out of memory in a trial")
    other.wait_for_exit(1, timeout_seconds=60)


def test_the_launcher_leaves_no_gpu_idle(network, create_flags):
    launcher = network.start(*LAUNCH, "--workers=2", *create_flags(), CUDA_VISIBLE_DEVICES="0,1,2")
    assert_one_error(launcher.wait_for_exit(2), "cannot share 3 GPUs")


@distributed
def test_the_tfjob_script_restarts_after_a_signal_but_not_after_bad_input(
    network, create_flags, model_dir
):
    def start_script(*bindings):
        flags = create_flags(*bindings)
        return network.start(EXAMPLES / "tfjob_entry.sh", *flags, program="bash", PATH=PATH)

    script = start_script(SLOW)
    wait_for_update(model_dir, 1, script)
    script.terminate()
    assert "and saved" in script.wait_for_exit(143)
    start_script("BATCH_SIZE=0").wait_for_exit(2)


# Stand-ins for Slurm's commands, for a job of one node.
SCONTROL = """#!/bin/bash
if [ "$1" = show ]; then echo 127.0.0.1; else echo "scontrol $*"; fi
"""
SRUN = """#!/bin/bash
SLURM_PROCID=0 "$@" & echo $! >task
wait $!
"""


@distributed
def test_the_slurm_script_requeues_after_a_signal_but_not_after_bad_input(
    network, create_flags, model_dir, tmp_path
):
    for name, text in {"scontrol": SCONTROL, "srun": SRUN}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def start_script(*bindings):
        options = {"program": "bash", "PATH": f"{tmp_path}:{PATH}", "SLURM_JOB_ID": "42"}
        return network.start(EXAMPLES / "slurm.sbatch", *create_flags(*bindings), **options)

    script = start_script(SLOW)
    wait_for_update(model_dir, 1, script)
    os.kill(int((tmp_path / "task").read_text()), signal.SIGTERM)
    assert "scontrol requeue 42" in script.wait_for_exit(75)
    assert "requeue" not in start_script("BATCH_SIZE=0").wait_for_exit(2)
