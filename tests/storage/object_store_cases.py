"""`model_dir` on SeaweedFS and on a Cloud Storage emulator. `test_object_store.py` runs these."""

import concurrent.futures
import contextlib
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import tracemalloc

import fsspec
import keras
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tfga
from tests import small_task
from tests.checkpoint.test_resume import create_scalar_trainer
from tests.cli.helpers import LAUNCH, assert_one_error
from tests.helpers import list_checkpoints, read_metrics_log
from tests.processes import ROOT, Process, wait_until
from tests.reference import assert_all_close, create_scalars
from tests.storage import large_task
from tests.storage.proxy import FaultProxy
from tests.storage.writer import LEASE_SECONDS, Writer
from tfga.storage import lock
from tfga.storage.object_store import client
from tfga.storage.selection import open_directory
from tools.s3_server import BUCKET, PORT, WEED, S3Server, start_isolated_server

GCS_PORT = 9023
DATASET = create_scalars(*range(100))


@pytest.fixture(scope="module", autouse=True)
def s3_server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="module")
def gcs_server(tmp_path_factory):
    os.environ["STORAGE_EMULATOR_HOST"] = f"http://127.0.0.1:{GCS_PORT}"
    os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"  # For the tests' own client.
    fsspec.config.conf["gs"] = {"token": "anon", "project": "test"}
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory"]
    command += ["--host=127.0.0.1", f"--port={GCS_PORT}", f"--default-bucket={BUCKET}"]
    with start_isolated_server(command, GCS_PORT, tmp_path_factory.mktemp("gcs")) as process:
        yield
        process.kill()


@pytest.fixture
def url(request, tmp_path, monkeypatch):
    """An empty prefix. Staging directories go to `tmp_path`."""
    scheme = getattr(request, "param", "s3")
    if scheme == "gs":
        request.getfixturevalue("gcs_server")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(lock, "LEASE_SECONDS", LEASE_SECONDS)
    return f"{scheme}://{BUCKET}/{tmp_path.name}"


@pytest.fixture
def proxy(monkeypatch):
    with FaultProxy(("127.0.0.1", PORT)) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # So that only tfga retries.
        yield proxy


def get_filesystem(url):
    options = {"endpoint_url": f"http://127.0.0.1:{PORT}"} if url.startswith("s3") else {}
    return fsspec.url_to_fs(url, use_listings_cache=False, **options)[0]


def download_directory(url):
    directory = pathlib.Path(tempfile.mkdtemp())
    for path in get_filesystem(url).find(url):
        local_path = directory / path.split("/", 2)[2]
        local_path.parent.mkdir(parents=True, exist_ok=True)
        get_filesystem(url).get_file(path, str(local_path))
    return directory


def get_logged_updates(directory):
    updates = [line["update"] for line in read_metrics_log(directory)]
    events = EventAccumulator(str(directory), purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Scalars("loss")] == updates
    return updates


@pytest.mark.parametrize("url", ["s3", "gs"], indirect=True)
def test_a_trainer_saves_prunes_exports_and_skips_a_corrupt_checkpoint(url, caplog):
    def train(updates):
        trainer = create_scalar_trainer(url, saving=tfga.Saving(every_updates=2, keep=2))
        trainer.train(DATASET, updates, tfga.Validation(create_scalars(1), every=2))
        return trainer

    train(6)
    get_filesystem(url).pipe_file(f"{url}/checkpoints/update-000000006-000000000.npz", b"corrupt")
    assert create_scalar_trainer(url).update == 4
    train(5).export(f"{url}/exports/model.keras")
    assert f"{url}/checkpoints/update-000000006-000000000.npz is corrupt" in caplog.text
    assert "is locked" not in caplog.text
    directory = download_directory(url)
    assert sorted(path.name for path in (directory / "checkpoints").iterdir()) == [
        "update-000000004-000000000.npz",
        "update-000000005-000000000.npz",
        "update-000000006-000000000.corrupt",
    ]
    assert get_logged_updates(directory) == [1, 2, 3, 4, 5]
    for name in ("best.keras", "exports/model.keras"):
        assert_all_close(keras.models.load_model(directory / name), [-sum(range(10)) / 2], 0)
    assert (directory / ".leases/2").read_text() == "released"


@pytest.mark.parametrize("url", ["s3", "gs"], indirect=True)
def test_a_second_writer_is_refused(url):
    with create_scalar_trainer(url).locked(), pytest.raises(tfga.InputError, match="in use"):
        create_scalar_trainer(url).train(DATASET)


def test_the_logs_of_a_failed_run_are_uploaded(url):
    trainer = create_scalar_trainer(url, 1, optimizer=keras.optimizers.SGD(1e30))
    with pytest.raises(tfga.RunError, match="not finite"):
        trainer.train(create_scalars(1, 1e18, *[1] * 99))
    assert len(read_metrics_log(download_directory(url))) == trainer.update > 2


def test_one_of_several_simultaneous_writers_gets_the_lock(url):
    directories = [open_directory(url) for _ in range(6)]
    barrier = threading.Barrier(len(directories), timeout=30)

    def try_lock(directory):
        directory.list_files()  # Creates the client.
        barrier.wait()
        try:
            with directory.lock.hold_lease():
                barrier.wait()
                return "locked"
        except tfga.InputError as error:
            barrier.wait()
            return str(error)

    with concurrent.futures.ThreadPoolExecutor(len(directories)) as pool:
        results = sorted(pool.map(try_lock, directories))
    assert results == ["locked", *[f"{url} is in use by another run."] * 5]


def test_a_late_renewal_of_a_released_lease_does_not_evict_the_next_owner(url, s3_server):
    directory, filesystem = open_directory(url), s3_server.filesystem
    with directory.lock.hold_lease():
        (path,) = filesystem.ls(f"{url}/.leases")
        renewal = filesystem.cat_file(path)
    with directory.lock.hold_lease():
        filesystem.pipe_file(path, renewal)
        with directory.write_atomically("file") as local_path:
            local_path.write_text("new")
    assert filesystem.cat_file(f"{url}/file") == b"new"


def test_a_suspended_owner_writes_nothing_after_a_takeover(url):
    with Writer(url) as former_owner:
        assert former_owner.read_status() == "locked"
        former_owner.suspend()
        directory = open_directory(url)
        with directory.lock.hold_lease():
            assert "RunError: This run lost its lock" in former_owner.resume_and_write(1)
            assert directory.list_files() == []
            directory.lock.check_ownership()


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_an_interrupted_upload_never_replaces_the_file(url, s3_server, tmp_path, fault):
    other_key = f"{tmp_path.name}/nested-run/file"
    with Writer(url, "--hostname=other-host") as writer:
        assert writer.read_status() == "locked"
        assert writer.write_file(3) == "written"
        print(256 << 20, file=writer.stdin)
        wait_until(s3_server.list_incomplete_uploads)
        getattr(writer, fault)()
        other_upload = s3_server.filesystem.call_s3(
            "create_multipart_upload", Bucket=BUCKET, Key=other_key
        )
        with Writer(url) as successor:
            assert successor.read_status() == "locked"
            assert s3_server.list_incomplete_uploads() == [other_key]
            if fault == "suspend":
                assert writer.resume_and_write(1).startswith("RunError")
            assert s3_server.filesystem.size(f"{url}/file") == 3
            assert successor.write_file(4) == "written"
    s3_server.filesystem.abort_mpu(BUCKET, other_key, other_upload["UploadId"])
    assert not list(tmp_path.glob("tfga-staging-*"))


@pytest.mark.skipif(not os.access("/dev/fuse", os.W_OK), reason="needs FUSE")
def test_two_mounts_of_a_network_file_system_admit_one_writer(s3_server, tmp_path):
    """SeaweedFS's client caches metadata, and publishes a file's changes when it is closed."""
    with contextlib.ExitStack() as stack:
        for node in "ab":
            mount_point = tmp_path / node
            mount_point.mkdir()
            command = [WEED, "mount", f"-filer={s3_server.filer_address}", f"-dir={mount_point}"]
            command += [f"-cacheDir={node}-cache", f"-localSocket={node}.sock"]
            process = subprocess.Popen(["setpriv", "--pdeathsig=KILL", *command], cwd=tmp_path)
            stack.enter_context(process)
            stack.callback(subprocess.run, ["umount", "--lazy", mount_point])
            stack.callback(process.kill)
            wait_until(mount_point.is_mount, timeout_seconds=30)
        with Writer(tmp_path / "a/run", "--hostname=a") as owner:
            assert owner.read_status() == "locked"
            with Writer(tmp_path / "b/run", "--hostname=b") as refused:
                assert "in use by another run" in refused.read_status()
            assert owner.write_file(1) == "written"
            owner.suspend()
            with Writer(tmp_path / "b/run", "--hostname=b") as successor:
                assert successor.read_status() == "locked"
                assert successor.write_file(2) == "written"
                assert "lost its lock" in owner.resume_and_write(3)
        assert (tmp_path / "b/run/file").stat().st_size == 2


def test_a_transfer_does_not_hold_the_file_in_memory(url):
    directory, size = open_directory(url), 256 << 20
    directory.list_files()
    tracemalloc.start()
    try:
        with directory.write_atomically("file") as path, path.open("wb") as file:
            file.truncate(size)
        with directory.fetch_file("file") as path:
            assert path.stat().st_size == size
        assert tracemalloc.get_traced_memory()[1] < size / 2
    finally:
        tracemalloc.stop()


def test_transient_errors_are_retried(url, proxy):
    faults = {
        b"If-None-Match": ["lose_response"],  # The retry finds the lease that it created itself.
        b"GET ": ["503", "disconnect"],
        b".npz HTTP": ["503", "disconnect", "lose_response"],
    }
    proxy.select_fault = lambda request: next(
        (pending.pop() for marker, pending in faults.items() if marker in request and pending), None
    )
    create_scalar_trainer(url).train(DATASET, 1)
    assert not any(faults.values())
    faults[b".npz HTTP"] = ["503", "disconnect"]
    trainer = create_scalar_trainer(url)
    trainer.train(DATASET, 2)
    assert not any(faults.values())
    assert_all_close(trainer.model, [-3], 0)


def test_an_outage_is_not_treated_as_corruption(url, proxy, monkeypatch, caplog):
    monkeypatch.setattr(client, "RETRY_SECONDS", 0.1)
    create_scalar_trainer(url, saving=tfga.Saving(every_updates=1)).train(DATASET, 2)
    proxy.select_fault = lambda request: "503" if b"000000002-000000000.npz" in request else None
    with pytest.raises(tfga.RunError, match=f"Cannot read {url}/checkpoints/update-000000002"):
        create_scalar_trainer(url).train(DATASET, 3)
    assert "corrupt" not in caplog.text
    assert len(list_checkpoints(download_directory(url))) == 2


@pytest.fixture
def start_command(tmp_path, url):
    """Each process has a working directory and a temporary directory of its own."""

    def start_command(*flags, module=("-m", "tests.storage.short_timeouts"), **environment):
        directory = pathlib.Path(tempfile.mkdtemp())
        environment = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(directory)} | environment
        command = [sys.executable, *module, f"--model_dir={url}", *flags]
        process = stack.enter_context(Process(command, directory / "log", directory, environment))
        stack.callback(process.kill)
        return process

    with contextlib.ExitStack() as stack:
        yield start_command


def test_two_workers_are_killed_during_an_upload_and_one_resumes(
    url, s3_server, start_command, tmp_path
):
    bindings = [
        "import tests.storage.large_task",
        "Task.model = @build_large_tagger()",
        "Task.finish = @write_report",
        "Task.validation = @Validation()",
        "Validation.dataset = @held_out/create_sentences()",
        "held_out/create_sentences.epochs = 1",
        "CHECKPOINT_EVERY = 2",
    ]
    (tmp_path / "large.gin").write_text("\n".join([small_task.CONFIG, *bindings]))
    cluster = {"worker": ["127.0.0.1:20000", "127.0.0.1:20001"]}
    chief, other_worker = (
        start_command(
            f"--gin_file={tmp_path}/large.gin",
            TF_CONFIG=json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}),
        )
        for index in range(2)
    )
    key = f"{tmp_path.name}/checkpoints/update-000000004-000000000.npz"
    wait_until(lambda: chief.poll() or key in s3_server.list_incomplete_uploads())
    assert chief.poll() is None, chief.output
    chief.kill()
    other_worker.kill()

    output = start_command(f"--gin_file={url}/config.gin").wait_for_exit()
    assert f"Resuming after update 2, from {url}/checkpoints/" in output
    assert s3_server.list_incomplete_uploads() == []
    directory = download_directory(url)
    assert get_logged_updates(directory) == [1, 2, 3, 4, 5, 6]
    assert (directory / "reports/summary.txt").read_text() == "6 updates"
    model = large_task.build_large_tagger()
    model.load_weights(directory / "model.keras")
    used_weights = [weight for weight in model.trainable_weights if weight.name != "unused"]
    assert_all_close(used_weights, small_task.train_expected_model(6))

    expected_loss = pytest.approx(read_metrics_log(directory)[-1]["eval_loss"])
    flags = f"--gin_file={url}/config.gin", "--eval_only"
    evaluators = {
        6: start_command(*flags),
        0: start_command(*flags, f"--gin_bindings=Task.initial_weights='{url}/model.keras'"),
    }
    for update, evaluator in evaluators.items():
        results = json.loads(evaluator.wait_for_exit().splitlines()[-1])
        assert (results["update"], results["loss"]) == (update, expected_loss)


@pytest.mark.parametrize(
    ("bucket", "environment", "message"),
    [
        ("missing", {}, "bucket does not exist"),
        (BUCKET, {"AWS_SECRET_ACCESS_KEY": "hunter2"}, "signature"),
        (BUCKET, {"AWS_ENDPOINT_URL": "http://user:hunter2@127.0.0.1_"}, "Invalid endpoint"),
    ],
)
def test_a_wrong_setting_is_not_retried(monkeypatch, bucket, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    start_time = time.monotonic()
    with pytest.raises(tfga.InputError, match=message) as raised:
        create_scalar_trainer(f"s3://{bucket}/run").train(DATASET)
    assert time.monotonic() - start_time < client.RETRY_SECONDS / 4
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_the_exit_status_tells_an_outage_from_wrong_credentials(start_command, tmp_path):
    (tmp_path / "small.gin").write_text(small_task.CONFIG)
    flag = f"--gin_file={tmp_path}/small.gin"
    outage = start_command(flag, AWS_ENDPOINT_URL="http://127.0.0.1:9")  # Nothing listens there.
    wrong_key = start_command(flag, AWS_ACCESS_KEY_ID="wrong")
    assert_one_error(outage.wait_for_exit(1), "Could not connect")
    assert_one_error(wrong_key.wait_for_exit(2), "Check the URL, the credentials")


def test_the_launcher_rejects_a_url_that_its_workers_cannot_reach(start_command):
    launcher = start_command("--workers=2", "--gin_file=small.gin", module=LAUNCH)
    assert_one_error(launcher.wait_for_exit(2), "--allow_network")
