"""Runs the tests marked `on(...)` under real strategies."""

import re

import pytest

from tests.markers import distributed
from tests.processes import ROOT


@pytest.mark.parametrize(
    "topology",
    [pytest.param("2", marks=distributed), "3", pytest.param("workers", marks=distributed)],
)
def test_marked_tests_pass(network, topology):
    command = "-m", "pytest", "-qx", "-p", "no:cacheprovider", "-p", "no:xdist", "tests"
    command += ("--ignore=tests/storage",)  # It has no marked test, and imports the extras.
    options = {"cwd": ROOT, "TFGA_TEST_TOPOLOGY": topology}
    if topology == "workers":
        processes = network.start_workers(2, *command, **options)
    else:
        processes = [network.start(*command, **options)]
    for process in processes:
        assert re.search(r"\d+ passed", process.wait_for_exit(timeout_seconds=2400))
