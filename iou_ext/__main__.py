"""`python -m iou_ext`: checks the installed kernels against the reference, and times both."""

import sys
import timeit
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import iou_ext
from iou_ext import reference
from iou_ext._runtime import extension

PAIR_COUNT = 4096
LOSS_TOLERANCE = 5e-6
GRAD_TOLERANCE = 1e-4


def _run_step(loss: Callable[..., Tensor], boxes: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    pred = boxes[0].detach().requires_grad_()
    values = loss(pred, boxes[1], kind, reduction="none")
    (grad,) = torch.autograd.grad(values.sum(), pred)
    return values.detach().cpu(), grad.cpu()  # which also waits for a GPU


def _check_device(device: str) -> bool:
    corner, size = torch.rand(2, 2, PAIR_COUNT, 2, generator=torch.Generator().manual_seed(0))
    boxes = torch.cat([corner, corner + size + 0.1], -1).to(device)
    passed = True
    for kind in iou_ext.KINDS:
        steps = [partial(_run_step, api.iou_loss, boxes, kind) for api in (iou_ext, reference)]
        (loss, grad), (expected_loss, expected_grad) = (step() for step in steps)
        loss_error = (loss - expected_loss).abs().max()
        grad_error = (
            (grad - expected_grad).abs() / (expected_grad.abs().amax(-1, True) + 0.04)
        ).max()
        fused_time, reference_time = (
            min(timeit.repeat(step, number=1, repeat=10)) for step in steps
        )
        is_close = bool(loss_error <= LOSS_TOLERANCE and grad_error <= GRAD_TOLERANCE)
        passed &= is_close
        speedup = reference_time / fused_time
        print(
            f"{device:6} {kind:5} {loss_error:10.1e} {grad_error:14.1e} {speedup:7.0f}x  "
            + ("ok" if is_close else "MISMATCH")
        )
    return passed


def main() -> int:
    info = iou_ext.build_info()
    print(
        f"iou_ext {iou_ext.__version__}; torch {torch.__version__}; "
        f"CPU: {info['cpu']}; CUDA: {' '.join(info['cuda']) or 'none'}"
    )
    print(f"Forward and backward on {PAIR_COUNT} pairs, against the float64 PyTorch reference:")
    print("device loss  loss error gradient error  speedup")
    passed = _check_device("cpu")
    if not torch.cuda.is_available():
        print("torch sees no GPU.")
    elif extension.module.is_cuda_disabled:
        print("The GPU is not checked: this build left CUDA out (IOU_EXT_CUDA=0).")
    else:
        try:
            passed &= _check_device("cuda")
        except RuntimeError as error:
            print(error, file=sys.stderr)
            passed = False
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
