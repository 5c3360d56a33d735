"""An audit's GPU targets: their runs, placement and faults, in the user's node names."""

from halfcheck.service.audit.devices.listing import DeviceInfo, list_devices

__all__ = ["DeviceInfo", "list_devices"]
