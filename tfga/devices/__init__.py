"""What depends on the type of the device, behind `DevicePolicy`."""
