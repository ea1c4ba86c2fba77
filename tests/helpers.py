"""Configuring and interrupting a `Trainer`, and reading its `model_dir`."""

import json
import os
import signal

import tensorflow as tf

import tfga

NO_XLA = tfga.Tuning(jit_compile=False)


def inject_sigterm(loss_fn, call_number):
    """Wraps `loss_fn` to send this process SIGTERM in training call `call_number`, from 1."""
    calls = []

    def count_call():
        calls.append(None)
        if len(calls) == call_number:
            os.kill(os.getpid(), signal.SIGTERM)

    def compute_loss(model, batch, training):
        if training:
            tf.numpy_function(count_call, [], [])
        return loss_fn(model, batch, training)

    return compute_loss


def read_metrics_log(model_dir):
    return [json.loads(line) for line in (model_dir / "metrics.jsonl").read_text().splitlines()]


def list_checkpoints(model_dir):
    return sorted((model_dir / "checkpoints").glob("update-*.npz"))
