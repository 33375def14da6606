"""torchvision's detectors, stock and with `patch_model`."""

import copy
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torchvision.models import detection
from torchvision.models.detection.image_list import ImageList

import iou_ext
from bench.case import Case, Suite, make_training_step, require_speedup
from iou_ext.integrations.torchvision_criteria import assign_retinanet_targets

_CLASS_COUNT = 91
_BUILDERS = {
    "RetinaNet": detection.retinanet_resnet50_fpn,
    "RetinaNet v2": detection.retinanet_resnet50_fpn_v2,
    "FCOS": detection.fcos_resnet50_fpn,
    "Faster R-CNN": detection.fasterrcnn_resnet50_fpn,
}


def _build_models(name: str, size: int, device: str) -> tuple[Any, Any]:
    """A stock model, and a patched copy."""
    with torch.device(device):
        stock = _BUILDERS[name](weights_backbone=None, min_size=size, max_size=size)
    return stock, iou_ext.patch_model(copy.deepcopy(stock))


def _make_targets(
    batch_size: int, size: int, max_count: int, device: str
) -> list[dict[str, Tensor]]:
    """Target counts are spread evenly up to `max_count`, and sides log-uniformly from 12 pixels."""
    targets = []
    for image in range(batch_size):
        count = max(1, max_count * (image + 1) // batch_size)
        sides = 12 * (size / 40) ** torch.rand(count, 1) * (0.6 + torch.rand(count, 2))
        corner = torch.rand(count, 2) * (size - sides)
        boxes, labels = (
            torch.cat([corner, corner + sides], 1),
            torch.randint(1, _CLASS_COUNT, (count,)),
        )
        targets.append({"boxes": boxes.to(device), "labels": labels.to(device)})
    return targets


def make_anchors(
    generator: Any, first_stride: int, batch_size: int, size: int, device: str
) -> tuple[list[Tensor], list[int]]:
    """Each image's anchors on five pyramid levels, and the number of cells of each level."""
    sides = [-(-size // (first_stride << level)) for level in range(5)]
    images = torch.empty(batch_size, 0, size, size, device=device)
    features = [images.new_empty(batch_size, 0, side, side) for side in sides]
    anchors = generator(ImageList(images, [(size, size)] * batch_size), features)
    return anchors, [side * side for side in sides]


def _make_assignment_case(
    name: str, batch_size: int, size: int, max_count: int, device: str
) -> Case:
    stock, patched = _build_models(name, size, device)
    targets = _make_targets(batch_size, size, max_count, device)
    if name == "RetinaNet":
        anchors, _ = make_anchors(stock.anchor_generator, 8, batch_size, size, device)
        stock.head.compute_loss = lambda targets, outputs, anchors, indices: tuple(indices)
        implementations = (
            lambda *_: assign_retinanet_targets(patched, targets, anchors)[0].unbind(),
            lambda *_: stock.compute_loss(targets, {}, anchors),
        )
    else:
        anchors, _ = make_anchors(stock.rpn.anchor_generator, 4, batch_size, size, device)
        boxes, labels = ([target[key] for target in targets] for key in ("boxes", "labels"))
        proposals = [
            t["boxes"][:2000] for t in _make_targets(batch_size, size, 2000 * batch_size, device)
        ]

        def assign(model: Any, *_: Tensor) -> tuple[Tensor, ...]:
            results = (
                *model.rpn.assign_targets_to_anchors(anchors, targets),
                *model.roi_heads.assign_targets_to_proposals(proposals, boxes, labels),
            )
            return tuple(tensor for result in results for tensor in result)

        implementations = partial(assign, patched), partial(assign, stock)
    # With few targets, writing each anchor's label and box takes most of the time.
    goal = require_speedup(10 if max_count < 100 else 20 if device == "cuda" else 50, "stock")
    return Case(anchors[:1], implementations[0], {"stock": implementations[1]}, [goal])


def _make_loss_case(name: str, batch_size: int, size: int, max_count: int, device: str) -> Case:
    stock, patched = _build_models(name, size, device)
    targets = _make_targets(batch_size, size, max_count, device)
    anchors, level_sizes = make_anchors(stock.anchor_generator, 8, batch_size, size, device)
    shape = (batch_size, len(anchors[0]))
    outputs = {
        "cls_logits": torch.randn(*shape, _CLASS_COUNT, device=device).sub_(5),
        "bbox_regression": torch.rand(*shape, 4, device=device),
    }
    arguments: list[Any] = [anchors]
    if name == "FCOS":
        outputs["bbox_ctrness"] = torch.randn(*shape, 1, device=device)
        arguments.append(level_sizes)

    def make_step(model: Any) -> Callable[..., object]:
        def compute_total(*leaves: Tensor) -> Tensor:
            named = dict(zip(outputs, leaves, strict=True))
            return reduce(torch.add, model.compute_loss(targets, named, *arguments).values())

        return make_training_step(compute_total)

    leaves = [output.requires_grad_() for output in outputs.values()]
    return Case(
        leaves, make_step(patched), {"stock": make_step(stock)}, [require_speedup(3, "stock")]
    )


def _make_step_case(name: str, batch_size: int, size: int, device: str) -> Case:
    stock, patched = _build_models(name, size, device)
    targets = _make_targets(batch_size, size, 100, device)

    def run_step(model: Any, images: Tensor) -> Tensor:
        torch.manual_seed(0)  # for Faster R-CNN's sampling
        model.zero_grad()
        loss = reduce(torch.add, model(list(images), targets).values())
        loss.backward()
        return loss

    images = torch.rand(batch_size, 3, size, size, device=device)
    return Case([images], partial(run_step, patched), {"stock": partial(run_step, stock)}, [])


def _list_cases(make_case: Callable[..., Case], names: list[str], device: str) -> Suite:
    for name in names:
        for batch_size, size, max_count in ((8, 800, 100), (2, 640, 20)):
            title = f"{name}, batch {batch_size} at {size}, up to {max_count} targets"
            yield title, partial(make_case, name, batch_size, size, max_count, device)


def list_assignment_cases(device: str) -> Suite:
    """torchvision's assignment of targets to anchors and proposals."""
    return _list_cases(_make_assignment_case, ["RetinaNet", "Faster R-CNN"], device)


def list_loss_cases(device: str) -> Suite:
    """torchvision's compute_loss, forward and backward."""
    return _list_cases(_make_loss_case, ["RetinaNet", "RetinaNet v2", "FCOS"], device)


def list_step_cases(device: str) -> Suite:
    """A whole forward and backward pass of torchvision's ResNet-50 detectors."""
    batch_size, size = (8, 800) if device == "cuda" else (1, 320)
    for name in ("RetinaNet", "FCOS", "Faster R-CNN"):
        title = f"{name}, batch {batch_size} at {size}"
        yield title, partial(_make_step_case, name, batch_size, size, device)


SUITES = {
    "torchvision_assignment": list_assignment_cases,
    "torchvision_loss": list_loss_cases,
    "torchvision_step": list_step_cases,
}
