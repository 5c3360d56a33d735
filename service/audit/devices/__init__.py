"""An audit's GPU targets: their runs, placement and faults, in the user's node names."""

from halfcheck.service.audit.devices.listing import DeviceInfo, list_devices
from halfcheck.service.audit.devices.targets import Targets

__all__ = ["DeviceInfo", "Targets", "list_devices"]
