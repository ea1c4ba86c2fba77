"""What TensorFlow knows about devices and their collectives, but does not publish."""

from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import context

from tfga.compat.private_api import get_private_attribute

Communication: TypeAlias = tf.distribute.experimental.CommunicationImplementation


def place_on_host() -> Any:
    """A scope for ops on whole chunks of examples, which TensorFlow would put on the first GPU."""
    return tf.device("CPU:0")


def get_memory_limit_bytes(device: str) -> int:
    """What TensorFlow's allocator may take on a device, given by its full name."""
    get_name = get_private_attribute(pywrap_tfe, "TF_DeviceListName")
    get_limit = get_private_attribute(pywrap_tf_session, "TF_DeviceListMemoryBytes")
    devices = pywrap_tfe.TFE_ContextListDevices(get_private_attribute(context.context(), "_handle"))
    try:
        names = [get_name(devices, i) for i in range(pywrap_tfe.TF_DeviceListCount(devices))]
        return get_limit(devices, names.index(device))
    finally:
        pywrap_tfe.TF_DeleteDeviceList(devices)


def get_requested_communication(strategy: tf.distribute.Strategy) -> Communication:
    """That of a mirrored or multi-worker strategy's `communication_options`."""
    return get_private_attribute(strategy.extended, "_communication_options").implementation
