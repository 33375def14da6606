"""Decides from the environment whether CUDA is built, with which nvcc, and for which GPUs."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence

# The names that torch takes in TORCH_CUDA_ARCH_LIST.
NAMED_ARCHITECTURES = {
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
    "Rubin": "10.7+PTX",
}


def find_nvcc() -> str | None:
    """CUDACXX if set, or else the first nvcc in CUDA_HOME, CUDA_PATH, PATH and /usr/local/cuda."""
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    directories = [f"{home}/bin" for home in homes if home]
    path = os.pathsep.join([*directories, *os.get_exec_path(), "/usr/local/cuda/bin"])
    return shutil.which(os.environ.get("CUDACXX") or "nvcc", path=path)


def check_nvcc_version(nvcc: str) -> None:
    release = re.search(
        r"release ((\d+)\.\d+)", subprocess.check_output([nvcc, "--version"], text=True)
    )
    if release and int(release[2]) < 12:
        raise SystemExit(
            f"{nvcc} is CUDA {release[1]}; iou_ext needs CUDA 12 or later. Point CUDA_HOME at a "
            "newer toolkit, or set IOU_EXT_CUDA=0 to build without CUDA."
        )


def get_default_architectures(supported: Sequence[int]) -> list[str]:
    """The first GPU of each generation from Volta on, whose code the later ones run too.

    Jetson Orin (8.7) is the exception: it runs only its own.
    """
    firsts = {number // 10: number for number in sorted(supported, reverse=True) if number >= 70}
    numbers = sorted({*firsts.values(), *({87} & set(supported))})
    return [*(f"sm_{number}" for number in numbers), f"compute_{numbers[-1]}"]


def parse_architectures(text: str, supported: Sequence[int]) -> list[str]:
    """Reads TORCH_CUDA_ARCH_LIST, and returns the oldest architecture first."""
    words = text.replace(";", " ").split()
    found = set()
    for word in " ".join(NAMED_ARCHITECTURES.get(word, word) for word in words).split():
        # "9.0a" asks for instructions that the kernels do not use, so plain 9.0 is the same code.
        parts = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", word)
        number = int(parts[1] + parts[2]) if parts else None
        if not parts or number not in supported:
            known = ", ".join(f"{n // 10}.{n % 10}" for n in sorted(supported))
            raise SystemExit(
                f"TORCH_CUDA_ARCH_LIST asks for {word!r}; this nvcc builds for {known}, "
                "each with or without +PTX."
            )
        found |= {(number, False), (number, bool(parts[3]))}
    return [f"{'compute' if ptx else 'sm'}_{number}" for number, ptx in sorted(found)]


def get_cmake_options() -> list[str]:
    setting = os.environ.get("IOU_EXT_CUDA", "")
    if setting not in ("", "0", "1"):
        raise SystemExit(f"IOU_EXT_CUDA is {setting!r}; it must be 0, 1 or unset.")
    if setting == "0":
        return ["-DIOU_CUDA_DISABLED=ON"]
    nvcc = find_nvcc()
    if nvcc is None:
        if setting == "1":
            raise SystemExit(
                "IOU_EXT_CUDA=1, but nvcc was not found. Install the CUDA toolkit, then put nvcc "
                "on PATH or set CUDA_HOME."
            )
        return []

    check_nvcc_version(nvcc)
    listing = subprocess.check_output([nvcc, "--list-gpu-arch"], text=True)
    supported = [int(number) for number in re.findall(r"compute_(\d+)", listing)]
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if requested == "native":
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        requested = subprocess.check_output(query, text=True).strip() + "+PTX"
    architectures = (
        parse_architectures(requested, supported)
        if requested
        else get_default_architectures(supported)
    )
    return [f"-DCMAKE_CUDA_COMPILER={nvcc}", f"-DIOU_CUDA_ARCHITECTURES={';'.join(architectures)}"]
