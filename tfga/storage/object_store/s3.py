"""The `Backend` for Amazon S3 and compatible servers."""

import errno
import functools
import logging
from collections.abc import Callable

import s3fs
from aiohttp import ClientError
from botocore import exceptions

from tfga.storage.object_store.client import CHUNK_BYTES

CLIENT_ERRORS = OSError, ValueError, ClientError, exceptions.BotoCoreError

# s3fs translates throttling and the statuses 5xx to these.
_SERVER_ERRNOS = errno.EBUSY, errno.EIO, s3fs.errors.EREMOTEIO
_CONNECTION_ERRORS = (
    ClientError,
    ConnectionError,
    exceptions.ConnectionError,
    exceptions.CredentialRetrievalError,
    *s3fs.core.S3_RETRYABLE_ERRORS,
)
log = logging.getLogger("tfga")


def create_filesystem(**options: bool) -> s3fs.S3FileSystem:
    # The defaults buffer 500 MiB of a transfer.
    filesystem = s3fs.S3FileSystem(default_block_size=CHUNK_BYTES, max_concurrency=4, **options)
    filesystem.retries = 1  # botocore and `ObjectClient` retry already, and attempts multiply.
    return filesystem


def is_transient(error: BaseException) -> bool:
    return isinstance(error, _CONNECTION_ERRORS) or getattr(error, "errno", None) in _SERVER_ERRNOS


def abort_uploads(
    filesystem: s3fs.S3FileSystem, prefix: str, is_selected: Callable[[str], bool]
) -> None:
    bucket, _, key_prefix = prefix.partition("/")
    try:
        response = filesystem.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key_prefix)
        for upload in response.get("Uploads", []):
            if is_selected(upload["Key"].removeprefix(key_prefix)):
                filesystem.abort_mpu(bucket, upload["Key"], upload["UploadId"])
    except PermissionError:  # Many policies grant access to objects alone.
        _warn_about_permissions(bucket)


@functools.cache
def _warn_about_permissions(bucket: str) -> None:
    log.warning(
        "Incomplete uploads in s3://%s cannot be removed without the permissions "
        "s3:ListBucketMultipartUploads and s3:AbortMultipartUpload.",
        bucket,
    )
