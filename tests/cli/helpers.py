"""Starting the commands, and reading their output."""

from tests.processes import wait_until

TRAIN, LAUNCH = ("-m", "tfga.train"), ("-m", "tfga.launch")
SLOW = "loss_fn.delay_seconds=0.15"


def wait_for_update(model_dir, update, chief):
    log = model_dir / "metrics.jsonl"
    wait_until(lambda: chief.poll() or (log.exists() and log.read_text().count("\n") >= update))
    assert chief.poll() is None, chief.output


def assert_one_error(output, *substrings):
    assert "Traceback" not in output
    (error,) = [line for line in output.splitlines() if line.startswith("error: ")]
    assert all(word in error for word in substrings), error
