"""Box regression for heads that predict the distances from an anchor to a box's four sides.

The head's output is channel-first, `[..., 4 * R, A]`: for the left, top, right and bottom side, R
logits of a distribution over the distances 0 to R - 1, in strides. With R = 1 it is the distance
itself. An oriented head also has `angle`, `[..., 1, A]`, and measures along its own axes.
Boxes are in pixels: "xyxy" without `angle`, and "cxcywh_rad" with it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from iou_ext._runtime.operator import Backward, bind_kernel, define_operator
from iou_ext._runtime.tensors import (
    allocate_grad,
    get_result_dtype,
    promote_to_float32,
    reduce_grad,
)
from iou_ext._runtime.validation import get_batch_shape

_DISTANCE_MARGIN = 0.01  # keeps a target distance below the last bin
_ASPECT_RATIO_SCALE = 3.0


def _split_sides(logits: Tensor) -> Tensor:
    """`[..., 4 * R, A]` to `[..., A, 4, R]`, in the dtype of the results."""
    return promote_to_float32(logits).mT.unflatten(-1, (4, logits.shape[-2] // 4))


def _compute_distances(sides: Tensor) -> Tensor:
    bin_count = sides.shape[-1]
    if bin_count == 1:
        return sides[..., 0]
    return (sides.softmax(-1) * torch.arange(bin_count, device=sides.device)).sum(-1)


def _rotate(vectors: Tensor, angle: Tensor) -> Tensor:
    x, y = vectors.split(1, -1)
    return torch.cat([x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()], -1)


def _make_boxes(distances: Tensor, angle: Tensor | None, points: Tensor, strides: Tensor) -> Tensor:
    before, after = (distances * strides[..., None]).split(2, -1)
    if angle is None:
        return torch.cat([points - before, points + after], -1)
    return torch.cat([points + _rotate((after - before) / 2, angle), before + after, angle], -1)


def _map_sides(boxes: Tensor, padding: Tensor | float) -> Tensor:
    """Replaces each side s of rotated boxes by sqrt(s^2 + padding)."""
    center, size, angle = boxes.split(2, -1)
    return torch.cat([center, (size.square() + padding).sqrt(), angle], -1)


def decode_boxes_reference(
    logits: Tensor, angle: Tensor | None, points: Tensor, strides: Tensor
) -> Tensor:
    """Every anchor's box, with no gradient. The sides of a rotated box are absolute values."""
    distances = _compute_distances(_split_sides(logits.detach()))
    points, strides = points.to(distances.dtype), strides.to(distances.dtype)
    if angle is None:
        return _make_boxes(distances, None, points, strides)
    boxes = _make_boxes(distances, angle.detach().mT.to(distances.dtype), points, strides)
    return torch.cat([boxes[..., :2], boxes[..., 2:4].abs(), boxes[..., 4:]], -1)


def _compute_rotated_distances(target: Tensor, points: Tensor, quarter_turns: Tensor) -> Tensor:
    center, size, angle = target.split(2, -1)
    size = torch.where(quarter_turns % 2 == 0, size, size.flip(-1))
    offset = _rotate(points - center, -(angle + quarter_turns * (math.pi / 2)))
    return torch.cat([size / 2 + offset, size / 2 - offset], -1)


def compute_regression_terms_reference(
    logits: Tensor,
    angle: Tensor | None,
    points: Tensor,
    strides: Tensor,
    decoded: Tensor,
    targets: Tensor,
    index: Tensor,
    score: Tensor,
    image_width: float,
    image_height: float,
    side_padding: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each anchor's regression losses and boxes. Only `logits` and `angle` get a gradient.

    Args:
        logits: `[..., 4 * R, A]`.
        angle: `[..., 1, A]`, for an oriented head.
        points: Anchor centres `[..., A, 2]`.
        strides: `[..., A]`.
        decoded: The result of `decode_boxes`. The assigner skips a box that is not finite, so
            this function makes that anchor's distance loss and gradient NaN.
        targets: `[..., T, 4]` or `[..., T, 5]`.
        index: `[..., A]`: each anchor's target.
        score: `[..., A]`: the weight of its losses.
        image_width: Divides the L1 loss of the left and right sides.
        image_height: Divides that of the top and bottom sides.
        side_padding: If positive, each side s of a returned rotated box becomes
            sqrt(s^2 + side_padding * stride^2).

    Returns:
        The predicted box; the score times the distribution focal loss, or times the L1 loss where
        R is 1; the score times the angle loss, or 0; and the target's box. All four are 0 for an
        anchor without a target or with a score of 0.
    """
    sides = _split_sides(logits)
    points, strides, decoded, targets, score = (
        tensor.detach().to(sides.dtype) for tensor in (points, strides, decoded, targets, score)
    )
    is_assigned = (index >= 0) & (index < targets.shape[-2])
    weight = torch.where(decoded.isfinite().all(-1), torch.where(is_assigned, score, 0), math.nan)
    is_active = (weight != 0)[..., None]
    sides = torch.where(is_active[..., None], sides, 0)
    if angle is not None:
        angle = torch.where(is_active, angle.mT.to(sides.dtype), 0)
    rows = torch.where(is_assigned, index + 1, 0)[..., None].expand(
        *weight.shape, targets.shape[-1]
    )
    targets = torch.nn.functional.pad(targets, (0, 0, 1, 0), value=1)
    target = torch.where(is_active, targets.expand(*weight.shape[:-1], -1, -1).gather(-2, rows), 1)

    bin_count = sides.shape[-1]
    distances = _compute_distances(sides)
    pred = _make_boxes(distances, angle, points, strides)
    if angle is None:
        target_distances = torch.cat([points - target[..., :2], target[..., 2:] - points], -1)
        angle_loss = distances[..., :0].sum(-1)  # 0, attached to the graph
    else:
        error = angle - target[..., 4:]
        # A distribution has no negative distances, so it learns the target's closest orientation.
        quarter_turns = (error.detach() / (math.pi / 2)).round() * (bin_count > 1)
        target_distances = _compute_rotated_distances(target, points, quarter_turns)
        elongation = (target[..., 2] / target[..., 3]).log() / _ASPECT_RATIO_SCALE
        angle_loss = (-elongation.square()).exp() * (2 * error[..., 0]).sin().square() * weight
        if side_padding > 0:
            padding = side_padding * strides[..., None].square()
            pred, target = _map_sides(pred, padding), _map_sides(target, padding)

    if bin_count == 1:
        errors = (distances * strides[..., None] - target_distances).abs()
        side_losses = torch.cat(
            [errors[..., ::2] / image_width, errors[..., 1::2] / image_height], -1
        )
    else:
        position = (target_distances / strides[..., None]).clamp(
            0, bin_count - 1 - _DISTANCE_MARGIN
        )
        bins = torch.arange(bin_count, device=sides.device)
        bin_weights = (1 - (position[..., None] - bins).abs()).clamp(min=0)
        side_losses = sides.logsumexp(-1) - (
            torch.where(bin_weights > 0, sides, 0) * bin_weights
        ).sum(-1)
    pred, target = (torch.where(is_active, boxes, 0) for boxes in (pred, target))
    return pred, side_losses.mean(-1) * weight, angle_loss, target


_HEAD_DIMS = {"logits": 2, "angle": 2, "points": 2, "strides": 1}
_TERMS_DIMS = _HEAD_DIMS | {"decoded": 2, "targets": 2, "index": 1, "score": 1}
_TERMS_FIELDS = " ".join([*_TERMS_DIMS, "image_width image_height side_padding"])
_decode_kernel = bind_kernel("distance_head", " ".join(_HEAD_DIMS), "boxes")
_terms_kernel = bind_kernel("distance_head", _TERMS_FIELDS, "pred distance_loss angle_loss target")
_backward_kernel = bind_kernel(
    "distance_head",
    f"grad_pred grad_distance_loss grad_angle_loss {_TERMS_FIELDS}",
    "grad_logits grad_angle",
)


def _allocate_boxes(logits: Tensor, angle: Tensor | None, *rest: Any) -> Tensor:
    batch = get_batch_shape(*zip((logits, angle, *rest), _TERMS_DIMS.values(), strict=False))
    shape = (*batch, logits.shape[-1], 4 if angle is None else 5)
    return logits.new_empty(size=shape, dtype=get_result_dtype(logits, logits))


def _allocate_terms(*arguments: Any) -> tuple[Tensor, ...]:
    pred = _allocate_boxes(*arguments)
    shape = pred.shape[:-1]
    return pred, pred.new_empty(size=shape), pred.new_empty(size=shape), torch.empty_like(pred)


def _run_decode(*arguments: Any) -> Tensor:
    boxes = _allocate_boxes(*arguments)
    _decode_kernel(*arguments, boxes)
    return boxes


def _run_terms(*arguments: Any) -> tuple[Tensor, ...]:
    terms = _allocate_terms(*arguments)
    _terms_kernel(*arguments, *terms)
    return terms


def _run_backward(
    grad_pred: Tensor,
    grad_distance_loss: Tensor,
    grad_angle_loss: Tensor,
    needs: Sequence[bool],
    *arguments: Any,
) -> list[Tensor]:
    inputs, batch = arguments[:2], grad_pred.shape[:-2]
    grads: list[Any] = [
        None
        if tensor is None
        else allocate_grad(tensor, batch + tensor.shape[-2:], grad_pred.dtype)
        for tensor in inputs
    ]
    _backward_kernel(grad_pred, grad_distance_loss, grad_angle_loss, *arguments, *grads)
    return [reduce_grad(grads[i], inputs[i]) for i, needed in enumerate(needs) if needed]


def _make_head_example() -> tuple[Any, ...]:
    head = torch.randn(3, 12, 20), torch.randn(3, 1, 20)
    return *head, torch.rand(3, 20, 2), torch.rand(3, 20) + 1


def _make_terms_example() -> tuple[Any, ...]:
    head = _make_head_example()
    assignment = torch.rand(3, 4, 5) * 3 + 1, torch.randint(-1, 4, (3, 20)), torch.rand(3, 20)
    return *head, decode_boxes_reference(*head), *assignment, 64.0, 48.0, 0.12


decode_boxes = define_operator(
    "decode_boxes(Tensor logits, Tensor? angle, Tensor points, Tensor strides) -> Tensor",
    run=_run_decode,
    allocate=_allocate_boxes,
    reference=decode_boxes_reference,
    core_dims=_HEAD_DIMS,
    make_example=_make_head_example,
)

compute_regression_terms = define_operator(
    "regression_terms(Tensor logits, Tensor? angle, Tensor points, Tensor strides, Tensor decoded,"
    " Tensor targets, Tensor index, Tensor score, float image_width, float image_height,"
    " float side_padding) -> (Tensor, Tensor, Tensor, Tensor)",
    run=_run_terms,
    allocate=_allocate_terms,
    reference=compute_regression_terms_reference,
    core_dims=_TERMS_DIMS,
    backward=Backward(("logits", "angle"), _run_backward, output_count=3),
    make_example=_make_terms_example,
)
