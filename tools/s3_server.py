"""A SeaweedFS server with one bucket, for the tests and the chaos script."""

import os
import pathlib
import socket
import subprocess
import time

import psutil
import s3fs

WEED = pathlib.Path(__file__).parent.parent / ".venv-seaweedfs/bin/weed"
BUCKET = "bucket"
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "test-key",
    "AWS_SECRET_ACCESS_KEY": "test-secret",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "no_proxy": "127.0.0.1",
}
PORT = 8333
_COMPONENTS = "master", "volume", "filer", "s3"


def has_only_loopback() -> bool:
    """Whether loopback is the only interface that is up. Some kernels add inactive tunnels."""
    return [name for name, status in psutil.net_if_stats().items() if status.isup] == ["lo"]


def start_isolated_server(
    command: list[str], port: int, directory: pathlib.Path
) -> subprocess.Popen[bytes]:
    """Returns once `port` accepts connections. The server exits with this process."""
    if not has_only_loopback():
        raise RuntimeError("Test servers and clients need a network namespace with only loopback.")
    with (directory / "server.log").open("a") as log:
        process = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", *command], cwd=directory, stdout=log, stderr=log
        )
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return process
        time.sleep(0.05)
    process.kill()
    raise RuntimeError(f"The server did not start:\n{(directory / 'server.log').read_text()}")


class S3Server:
    """Sets the credentials and the endpoint in the environment, which SeaweedFS reads too."""

    def __init__(self, directory: pathlib.Path) -> None:
        self._directory = directory
        # Each component also listens on a Unix socket in /tmp that is named after its gRPC port, so
        # servers in different network namespaces would reach each other on the default ports.
        first_port = 10000 + os.getpid() % 2500 * len(_COMPONENTS)
        self._grpc_ports = {name: first_port + index for index, name in enumerate(_COMPONENTS)}
        self.filer_address = f"127.0.0.1:8888.{self._grpc_ports['filer']}"

    def __enter__(self) -> "S3Server":
        self._directory.mkdir(exist_ok=True)
        os.environ.update(ENVIRONMENT)
        command = [str(WEED), "server", "-s3", "-dir=.", "-ip=127.0.0.1", f"-s3.port={PORT}"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=32"]
        command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
        command += [f"-{name}.port.grpc={port}" for name, port in self._grpc_ports.items()]
        self._process = start_isolated_server(command, PORT, self._directory)
        self.filesystem = s3fs.S3FileSystem(use_listings_cache=False)
        self.filesystem.mkdir(BUCKET)
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        for name, port in self._grpc_ports.items():
            pathlib.Path(f"/tmp/seaweedfs-{name}-grpc-{port}.sock").unlink(missing_ok=True)

    def list_incomplete_uploads(self) -> list[str]:
        return sorted(upload["Key"] for upload in self.filesystem.list_multipart_uploads(BUCKET))
