"""Runs `object_store_cases.py` where the servers and their clients can reach nothing else."""

import re
import sys

from tests.markers import distributed
from tests.processes import ROOT

CASES = "tests/storage/object_store_cases.py"


@distributed
def test_object_store_cases_pass(network, tmp_path):
    options = "-q", "-p", "no:cacheprovider", "-p", "no:xdist", f"--basetemp={tmp_path}/cases"
    command = "--mount", sys.executable, "-m", "pytest", *options, CASES
    process = network.start(*command, program="unshare", cwd=ROOT)
    assert re.search(r"\d+ passed", process.wait_for_exit(timeout_seconds=600))
