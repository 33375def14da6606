"""Build options, and what a user is told when the install cannot serve."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import iou_ext
from iou_ext import __main__ as self_check
from iou_ext._runtime.cuda_errors import format_cuda_error
from tools import cuda_options

pytestmark = pytest.mark.torch_integration

ROOT = Path(__file__).parent.parent
CUDA_12 = [50, 52, 60, 61, 70, 72, 75, 80, 86, 87, 89, 90]
CUDA_13 = [75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121]


def run_python(code, cwd=ROOT, **variables):
    environment = {**os.environ, **variables}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def test_self_check_passes_and_can_fail(monkeypatch, capsys):
    assert self_check.main() == 0
    devices = 1 + torch.cuda.is_available()
    assert capsys.readouterr().out.count(" ok\n") == devices * len(iou_ext.KINDS)
    fused = iou_ext.iou_loss
    monkeypatch.setattr(iou_ext, "iou_loss", lambda *a, **k: fused(*a, **k) + 1e-4)
    assert self_check.main() == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_instruction_set_override():
    code = "import iou_ext; print(iou_ext.build_info()['cpu'])"
    assert run_python(code, IOU_EXT_CPU="Baseline").stdout.strip() in ("baseline", "neon")
    assert (
        "IOU_EXT_CPU is 'avx9', but this processor" in run_python(code, IOU_EXT_CPU="avx9").stderr
    )


def test_missing_module():
    done = run_python("import sys; sys.modules['_iou_ext'] = None; import iou_ext")
    assert "Run `pip install .`" in done.stderr


def test_stale_module(tmp_path):
    for directory in ("iou_ext", "csrc"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    with (tmp_path / "csrc/losses/iou_family.h").open("a") as source:
        source.write("// changed\n")
    done = run_python("import iou_ext", tmp_path, PYTHONPATH=os.pathsep.join(sys.path))
    assert "was built from other sources" in done.stderr


@pytest.mark.parametrize(
    ("text", "expected_value"),
    [
        ("9.0", "sm_90"),
        ("9.0a;8.6+PTX 10.0f", "sm_86 compute_86 sm_90 sm_100"),
        ("Ampere;Hopper", "sm_80 sm_86 compute_86 sm_90 compute_90"),
        ("12.0+PTX;7.5;7.5", "sm_75 sm_120 compute_120"),
    ],
)
def test_architecture_spellings(text, expected_value):
    assert cuda_options.parse_architectures(text, CUDA_13) == expected_value.split()


@pytest.mark.parametrize("text", ["7.0", "sm_90", "Volta"])
def test_unknown_architecture(text):
    with pytest.raises(SystemExit, match=r"this nvcc builds for 7\.5, 8\.0"):
        cuda_options.parse_architectures(text, CUDA_13)


def test_default_architectures():
    assert (
        " ".join(cuda_options.get_default_architectures(CUDA_12))
        == "sm_70 sm_80 sm_87 sm_90 compute_90"
    )
    assert " ".join(cuda_options.get_default_architectures(CUDA_13)) == (
        "sm_75 sm_80 sm_87 sm_90 sm_100 sm_110 sm_120 compute_120"
    )


def test_without_nvcc(monkeypatch):
    monkeypatch.setenv("CUDACXX", "no-such-nvcc")
    monkeypatch.delenv("IOU_EXT_CUDA", raising=False)
    assert cuda_options.get_cmake_options() == []
    monkeypatch.setenv("IOU_EXT_CUDA", "0")
    assert cuda_options.get_cmake_options() == ["-DIOU_CUDA_DISABLED=ON"]
    for value, message in (("1", "nvcc was not found"), ("yes", "must be 0, 1 or unset")):
        monkeypatch.setenv("IOU_EXT_CUDA", value)
        with pytest.raises(SystemExit, match=message):
            cuda_options.get_cmake_options()


@pytest.mark.parametrize(
    ("error", "driver", "expected_value"),
    [
        ("cudaErrorInsufficientDriver", 0, "no NVIDIA driver"),
        ("cudaErrorInsufficientDriver", 12040, "driver supports only CUDA 12.4"),
        ("cudaErrorNoKernelImageForDevice", 13000, "TORCH_CUDA_ARCH_LIST=8.6"),
        ("cudaErrorUnsupportedPtxVersion", 13000, "TORCH_CUDA_ARCH_LIST=8.6"),
    ],
)
def test_cuda_messages(error, driver, expected_value):
    message = format_cuda_error(f"{error}: text", 13010, driver, ["sm_90"], (8, 6))
    assert all(part in message for part in (expected_value, "CUDA 13.1", "--no-cache-dir"))
