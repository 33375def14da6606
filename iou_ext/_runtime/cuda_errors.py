"""Says why the CUDA kernels cannot run, and what to do about it."""

from collections.abc import Sequence

_REBUILD = "pip install --no-cache-dir --force-reinstall --no-deps <iou_ext checkout or git URL>"

NOT_BUILT = (
    "iou_ext was built without CUDA, so it cannot take CUDA tensors. Install the CUDA toolkit, put "
    f"nvcc on PATH, and rebuild: IOU_EXT_CUDA=1 {_REBUILD}"
)

_NO_CODE = ("cudaErrorNoKernelImageForDevice", "cudaErrorUnsupportedPtxVersion")
_OLD_DRIVER = ("cudaErrorInsufficientDriver", "cudaErrorCallRequiresNewerDriver")


def _format_version(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def format_cuda_error(
    error: str, built: int, driver: int, architectures: Sequence[str], capability: tuple[int, int]
) -> str:
    """`built` and `driver` are CUDA versions as the runtime gives them."""
    build = f"iou_ext was built with CUDA {_format_version(built)}"
    supported = _format_version(driver)
    # With no driver at all, the runtime reports one that is too old.
    if driver == 0:
        return (
            f"{build}, but no NVIDIA driver was found ({error}). Install one, or start the "
            f"container with access to the GPU. To leave CUDA out: IOU_EXT_CUDA=0 {_REBUILD}"
        )
    if error.startswith(_OLD_DRIVER):
        return (
            f"{build}, but the driver supports only CUDA {supported} ({error}). Update the "
            f"driver, or point CUDA_HOME at a CUDA {driver // 1000} toolkit and rebuild: "
            f"IOU_EXT_CUDA=1 {_REBUILD}"
        )
    if error.startswith(_NO_CODE):
        architecture = f"{capability[0]}.{capability[1]}"
        return (
            f"{build} for {', '.join(architectures)}, none of which a GPU of compute capability "
            f"{architecture} can run with a CUDA {supported} driver ({error}). Rebuild: "
            f"IOU_EXT_CUDA=1 TORCH_CUDA_ARCH_LIST={architecture} {_REBUILD}"
        )
    return f"iou_ext could not launch a CUDA kernel ({error}). Earlier GPU work may be the cause."
