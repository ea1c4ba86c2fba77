"""Additions to `small_task` for commands on an object store, loaded with gin's `import`."""

import gin

from tests import reference

MULTIPART_BYTES = 32 << 20


@gin.configurable
def build_large_tagger():
    """Its unused weights make multipart uploads of the frozen file, and of each checkpoint."""
    model = reference.build_tagger()
    model.add_weight(shape=[MULTIPART_BYTES // 4], initializer="zeros", trainable=False)
    model.add_weight(shape=[MULTIPART_BYTES // 4], initializer="zeros", name="unused")
    return model


@gin.configurable
def write_report(model, model_dir):
    line_count = len((model_dir / "metrics.jsonl").read_text().splitlines())
    (model_dir / "reports").mkdir()
    (model_dir / "reports/summary.txt").write_text(f"{line_count} updates")
