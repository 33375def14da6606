import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

if driver_setting := os.environ.get("IOU_EXT_DRIVER"):
    import _iou_ext

    from tests.driver import install_driver

    install_driver(_iou_ext, driver_setting)

import iou_ext
from iou_ext._runtime import extension

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Before ultralytics is imported: no network, no telemetry, and no change to the user's settings.
YOLO_DIRECTORY = tempfile.TemporaryDirectory()
os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=YOLO_DIRECTORY.name)

GPU = pytest.param(
    "cuda", id="gpu", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", GPU])
def device(request):
    """Each device, for tests of what surrounds the kernels."""
    return request.param


@pytest.fixture(params=[GPU])
def gpu(request):
    return request.param


@pytest.fixture(params=[*iou_ext.build_info()["cpu_available"], GPU])
def kernel_device(request):
    """Each copy of the kernels. Gives the device to put tensors on."""
    if request.param != "cuda":
        extension.set_cpu_backend(request.param)
    yield "cuda" if request.param == "cuda" else "cpu"
    extension.set_cpu_backend(extension.instruction_set)


@pytest.fixture(params=[iou_ext, iou_ext.reference], ids=["fused", "reference"])
def api(request):
    """For rules that bind the reference too."""
    return request.param
