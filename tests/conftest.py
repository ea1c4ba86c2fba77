"""Tests marked `on(...)` run once per topology, each in processes of its own.

`test_topologies.py` starts those, since one process cannot hold strategies of two sizes.
"""

import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Tiny models take far longer to optimise than to run.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


import hypothesis
import keras
import pytest
import tensorflow as tf

from tests.processes import Network

TOPOLOGY = os.environ.get("TFGA_TEST_TOPOLOGY", "1")
DEVICE = "GPU" if "TFGA_TEST_GPU" in os.environ else "CPU"
GPU_MEMORY_MB = 2048  # Of each logical GPU.

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=["explicit", "generate"],
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def create_strategy():
    devices = tf.config.list_physical_devices(DEVICE)[:1]
    tf.config.set_visible_devices(devices if DEVICE == "GPU" else [], "GPU")
    if TOPOLOGY == "workers":
        return tf.distribute.MultiWorkerMirroredStrategy()
    count = int(TOPOLOGY)
    if not devices:
        return None
    if DEVICE == "GPU":
        tf.config.experimental.enable_tensor_float_32_execution(False)  # It rounds by 1e-3.
    logical = tf.config.LogicalDeviceConfiguration(GPU_MEMORY_MB if DEVICE == "GPU" else None)
    tf.config.set_logical_device_configuration(devices[0], [logical] * count)
    if count == 1:
        return tf.distribute.get_strategy()
    return tf.distribute.MirroredStrategy([f"{DEVICE}:{i}" for i in range(count)])


STRATEGY = create_strategy()


def pytest_configure(config):
    config.addinivalue_line("markers", "on(*topologies): 1, 2 or 3 replicas, or 'workers'")
    config.addinivalue_line("markers", "distributed: slow; `make test-distributed` runs it")


def pytest_collection_modifyitems(items):
    def get_topologies(item):
        marker = item.get_closest_marker("on")
        return [str(topology) for topology in marker.args] if marker else ["1"]

    items[:] = [item for item in items if TOPOLOGY in get_topologies(item)]
    if DEVICE == "GPU":
        items[:] = [item for item in items if "network" not in item.fixturenames]
    for item in items if STRATEGY is None else ():
        item.add_marker(pytest.mark.skip(reason="needs a GPU"))
    items.sort(key=lambda item: item.path.name != "test_topologies.py")  # The slowest run first.


@pytest.fixture(autouse=True, scope="session")
def isolate_record_cache(tmp_path_factory):
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", f"{user_cache}/huggingface")  # Downloaded models are reused.
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def strategy():
    return STRATEGY


@pytest.fixture(autouse=True)
def reset_random_seed():
    keras.utils.set_random_seed(0)
    gc.freeze()  # Otherwise each garbage collection traverses the graphs of earlier tests.


@pytest.fixture
def set_precision_policy():
    """Sets the global precision policy for one test."""
    yield keras.mixed_precision.set_global_policy
    keras.mixed_precision.set_global_policy("float32")


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as network:
        yield network
