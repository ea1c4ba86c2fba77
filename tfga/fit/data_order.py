"""Whether workers read one order of the data, of which each takes its share, or their own data."""

from typing import Any

import tensorflow as tf

from tfga.compat import datasets, random_ops
from tfga.distribute.cluster import Cluster
from tfga.errors import InputError


def is_divided_by_user(cluster: Cluster, data: Any) -> bool:
    """Whether the dataset's options give each worker examples of its own."""
    if cluster.worker_count == 1 or not isinstance(data, tf.data.Dataset):
        return False
    return data.options().experimental_distribute.auto_shard_policy.name not in ("AUTO", "DATA")


def get_max_batch_count(cluster: Cluster, local_count: int | None) -> int | None:
    """A worker whose data has ended gets empty batches until the others' has too."""
    counts = cluster.all_gather_object(local_count)
    return None if None in counts else max(counts)


def check_workers_shuffle_alike(cluster: Cluster, arguments: dict[str, Any]) -> None:
    """`arguments` are those of `fit`, by name."""
    data = arguments.get("x")
    if cluster.worker_count == 1 or isinstance(data, tf.distribute.DistributedDataset):
        return
    if isinstance(data, tf.data.Dataset):
        differs = not is_divided_by_user(cluster, data) and datasets.has_unseeded_shuffle(data)
    else:
        seeds = cluster.all_gather_object(random_ops.get_global_seed())
        differs = bool(arguments.get("shuffle", True)) and (None in seeds or len(set(seeds)) > 1)
    if differs:
        raise InputError(
            "The workers would shuffle the data differently, and so repeat some examples and miss "
            "others. Call `keras.utils.set_random_seed` with the same seed on each, before "
            "creating the dataset."
        )
