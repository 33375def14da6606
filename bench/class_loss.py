"""The sparse class loss that the integrations share."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

from bench.case import Case, Suite, make_training_step, require_speedup
from iou_ext._criteria.class_loss import compute_class_loss

_TARGET_COUNT = 50
_DENSE_LOSSES = {"bce": functional.binary_cross_entropy_with_logits, "focal": sigmoid_focal_loss}


def _make_case(kind: str, shape: tuple[int, int, int], dtype: torch.dtype, device: str) -> Case:
    """The cross-entropy reads channel-first logits, as YOLO's head produces them."""
    batch_size, anchor_count, class_count = shape
    logits = torch.randn(shape, device=device) - 5
    if kind == "bce":
        logits = logits.mT.contiguous().mT
    labels = torch.randint(class_count, (batch_size, _TARGET_COUNT), device=device)
    index = torch.randint(_TARGET_COUNT, shape[:2], device=device)
    index[torch.rand(shape[:2], device=device) > 10 * _TARGET_COUNT / max(anchor_count, 8400)] = -1
    dense = torch.zeros_like(logits).scatter_(
        2, labels.gather(1, index.clamp(min=0))[..., None], (index >= 0)[..., None].float()
    )

    def read_and_write(logits: Tensor) -> None:
        """The memory traffic of a forward and a backward pass."""
        logits.detach().sum()
        logits.detach().neg()

    logits = logits.to(dtype).requires_grad_()
    return Case(
        [logits],
        make_training_step(lambda x: compute_class_loss(x, index, labels, kind=kind).sum()),
        {
            "dense": make_training_step(
                lambda x: _DENSE_LOSSES[kind](x.float(), dense, reduction="sum")
            )
        },
        [require_speedup(3, "dense")],
        {"memory traffic": read_and_write},
        bytes_moved=3 * logits.nbytes,
        tolerance=max(1e-3, torch.finfo(dtype).eps),
    )


def list_cases(device: str) -> Suite:
    """The sparse class loss, forward and backward, against PyTorch on a ready dense target."""
    for kind, shape in (
        ("bce", (16, 8400, 80)),
        ("bce", (8, 21504, 15)),
        ("focal", (8, 13343, 91)),
        ("focal", (48, 300, 80)),
    ):
        for dtype in (torch.float32, torch.float16):
            name = f"{kind} {'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}"
            yield name, partial(_make_case, kind, shape, dtype, device)


SUITES = {"class_loss": list_cases}
