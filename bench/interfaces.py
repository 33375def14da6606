"""The same work through each interface that users call."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torchvision import ops

import iou_ext
from bench import baselines
from bench.case import (
    Case,
    Suite,
    compile_static,
    make_box_pairs,
    make_boxes,
    make_training_step,
    require_speedup,
    require_time_ratio,
)
from iou_ext import compat

_LOSS_INTERFACES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "module": iou_ext.IoULoss("giou"),
    "compat": partial(compat.generalized_box_iou_loss, reduction="mean"),
    "compat, then mean": lambda a, b: compat.generalized_box_iou_loss(a, b).mean(),
    "return_iou": lambda a, b: iou_ext.iou_loss(a, b, return_iou=True)[0],
}


def _make_loss_case(interface: str, row_count: int, device: str) -> Case:
    pred, target = make_box_pairs(row_count, device=device)
    return Case(
        (pred.requires_grad_(), target),
        make_training_step(_LOSS_INTERFACES[interface]),
        {
            "torchvision": make_training_step(
                partial(ops.generalized_box_iou_loss, reduction="mean")
            ),
            "compiled": make_training_step(
                compile_static(baselines.make_mean_loss("giou", transpose=True))
            ),
        },
        [require_speedup(2, "torchvision", "compiled")],
    )


def _make_vmap_matrix_case(batch_size: int, n: int, m: int, device: str) -> Case:
    """RF-DETR's matcher maps generalized_box_iou over the batch."""
    return Case(
        [make_boxes(batch_size, count, device=device) for count in (n, m)],
        torch.vmap(compat.generalized_box_iou),
        {
            "batched": compat.generalized_box_iou,
            "torchvision": torch.vmap(ops.generalized_box_iou),
        },
        [require_time_ratio(2, "batched"), require_speedup(2, "torchvision")],
    )


def _make_vmap_loss_case(batch_size: int, row_count: int, device: str) -> Case:
    def map_loss(loss: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
        mapped = torch.vmap(loss)
        return lambda a, b: mapped(a, b).sum()

    pred, target = make_box_pairs(batch_size, row_count, device=device)
    return Case(
        (pred.requires_grad_(), target),
        make_training_step(map_loss(iou_ext.iou_loss)),
        {"vmap": make_training_step(map_loss(baselines.make_mean_loss("giou")))},
        [require_speedup(2, "vmap")],
    )


def list_cases(device: str) -> Suite:
    """The modules, compat and vmap; GIoU, with backward for the losses."""
    for interface in _LOSS_INTERFACES:
        for row_count in (700, 150_000):
            yield f"{interface} {row_count}", partial(_make_loss_case, interface, row_count, device)
    for shape in ((4, 3900, 20), (13, 900, 57)):
        yield (
            f"vmap pairwise {'x'.join(map(str, shape))}",
            partial(_make_vmap_matrix_case, *shape, device),
        )
    for size in ((8, 300), (16, 8400)):
        yield f"vmap loss {size[0]}x{size[1]}", partial(_make_vmap_loss_case, *size, device)


SUITES = {"interfaces": list_cases}
