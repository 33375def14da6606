"""Drives the CMake build of the compiled module."""

import os
import runpy
import shlex
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()

# Loaded by path: importing the package would need torch.
compute_source_hash = runpy.run_path(str(ROOT / "iou_ext/_runtime/source_hash.py"))[
    "compute_source_hash"
]
get_cuda_options = runpy.run_path(str(ROOT / "tools/cuda_options.py"))["get_cmake_options"]


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        module = Path(self.get_ext_fullpath(ext.name)).resolve()
        options = [
            "--fresh",  # the cache would remember the tools of an earlier isolated build
            "-GNinja",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={module.parent}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DIOU_DLPACK_DIRECTORY={distribution('apache-tvm-ffi').locate_file('tvm_ffi/include')}",
            f"-DIOU_SOURCE_HASH={compute_source_hash(ROOT / 'csrc')}",
            *get_cuda_options(),
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(["cmake", "-S", ROOT, "-B", self.build_temp, *options], check=True)
        subprocess.run(["cmake", "--build", self.build_temp, "-j", str(os.cpu_count())], check=True)


# Top-level, so that the source directory finds it when it shadows the installed package.
setup(ext_modules=[Extension("_iou_ext", sources=[])], cmdclass={"build_ext": CMakeBuild})
