from contextlib import closing

import pytest

from halfcheck.gpu.providers import PROVIDERS
from halfcheck.gpu.providers.base import DeviceError
from halfcheck.service.audit.devices.target import MeasuredTarget
from tests.support import require


@pytest.fixture(scope="package")
def webgpu():
    """The real provider, in one child process that the tests share."""
    try:
        target = MeasuredTarget(PROVIDERS["webgpu"], seed=0)
    except DeviceError as error:
        require(False, f"WebGPU ({error})")
    with closing(target):
        yield target
