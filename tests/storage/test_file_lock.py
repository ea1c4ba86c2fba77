"""The lock of a directory that several nodes share, where `flock` does not exclude them."""

import time

import pytest

from tests.markers import distributed
from tests.storage.writer import LEASE_SECONDS, Writer
from tfga.errors import RunError
from tfga.storage.selection import open_directory

DAY_SECONDS = 86400


@distributed
@pytest.mark.parametrize(("flock", "skew"), [("ENOSYS", 1), ("ENOLCK", -1), ("node_local", 1)])
def test_another_node_is_refused_until_the_owner_is_killed(tmp_path, flock, skew):
    other_node = f"--flock={flock}", "--hostname=node-b", f"--skew={skew * DAY_SECONDS}"
    with Writer(tmp_path, f"--flock={flock}", "--hostname=node-a") as owner:
        assert owner.read_status() == "locked"
        with Writer(tmp_path, *other_node) as refused:
            assert refused.read_status() == f"InputError: {tmp_path} is in use by another run."
        assert owner.write_file(1) == "written"
    start_time = time.monotonic()
    with Writer(tmp_path, *other_node) as successor:
        assert successor.read_status() == "locked"
        assert LEASE_SECONDS < time.monotonic() - start_time < LEASE_SECONDS + 5
        assert successor.write_file(2) == "written"


@distributed
def test_a_suspended_owner_writes_nothing_after_a_takeover(tmp_path):
    with Writer(tmp_path, "--flock=ENOSYS", "--hostname=node-a") as former_owner:
        assert former_owner.read_status() == "locked"
        former_owner.suspend()
        with Writer(tmp_path, "--flock=ENOSYS", "--hostname=node-b") as owner:
            assert owner.read_status() == "locked"
            assert owner.write_file(2) == "written"
            assert "RunError: This run lost its lock" in former_owner.resume_and_write(1)
            assert (tmp_path / "file").stat().st_size == 2
            assert owner.write_file(3) == "written"


@distributed
def test_a_restart_on_the_same_host_does_not_wait(tmp_path, caplog):
    with Writer(tmp_path) as killed:
        assert killed.read_status() == "locked"
    assert (tmp_path / ".leases/1").exists()
    with open_directory(tmp_path).lock.hold_lease():
        assert not caplog.text


def test_a_lease_that_is_lost_during_a_write_prevents_every_modification(tmp_path):
    directory = open_directory(tmp_path)
    (tmp_path / "file").write_text("old")
    with directory.lock.hold_lease():
        with (
            pytest.raises(RunError, match="lost its lock"),
            directory.write_atomically("file") as path,
        ):
            path.write_text("new")
            (tmp_path / ".leases/2").write_text("another run")
        for modify in (
            lambda: directory.remove_file("file"),
            lambda: directory.rename_file("file", "other"),
            directory.remove_partial_files,
            directory.create_working_copy([]).edit_files().__enter__,
        ):
            with pytest.raises(RunError, match="lost its lock"):
                modify()
    assert (tmp_path / "file").read_text() == "old"
