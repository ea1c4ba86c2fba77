"""The only code that asks for the type of a device."""

import tensorflow as tf

from tfga.compat.variables import Variable, get_device
from tfga.devices.cpu.policy import CpuPolicy
from tfga.devices.gpu.policy import GpuPolicy
from tfga.devices.policy import DevicePolicy


def get_device_policy(variable: Variable) -> DevicePolicy:
    """The policy of the device that holds `variable`."""
    device = get_device(variable)
    is_cpu = tf.DeviceSpec.from_string(device).device_type == "CPU"
    return CpuPolicy() if is_cpu else GpuPolicy(device)
