"""Listing this host's NVIDIA GPUs without TensorFlow."""

import os
import shutil
import subprocess


def list_visible_gpus() -> list[str]:
    """The entries of `CUDA_VISIBLE_DEVICES` or, if it is unset, the UUID of every GPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return list_installed_gpus()
    # CUDA ignores an invalid entry, such as -1 or Slurm's NoDevFiles, and all that follow it.
    gpus = []
    for entry in map(str.strip, visible.split(",")):
        if not (entry.isdigit() or entry.startswith(("GPU-", "MIG-"))):
            break
        gpus.append(entry)
    return gpus


def list_installed_gpus() -> list[str]:
    """The UUID of every GPU that the driver reports."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    result = subprocess.run(query, capture_output=True, text=True)
    return result.stdout.split() if result.returncode == 0 else []
