"""Atomic writes where the file system lacks something."""

import errno
import os
import stat

from tfga.storage.atomic_write import write_atomically


def test_a_directory_that_cannot_be_synced_takes_files(tmp_path, monkeypatch):
    """No local file system rejects this call, so the test does."""
    fsync = os.fsync

    def sync_only_files(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", sync_only_files)
    with write_atomically(tmp_path / "file") as partial:
        partial.write_text("complete")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["complete"]
