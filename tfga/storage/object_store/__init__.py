"""Directories at `s3://` and `gs://` URLs. Only `storage/selection` imports this, on demand."""
