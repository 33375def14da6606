"""Batched replacements for the assignment and loss methods of torchvision's detectors.

Each public function takes the module that owns the method, then the method's own arguments. None
synchronizes with the host: the foreground is a mask, never a list of indices.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection.anchor_utils import AnchorGenerator

from iou_ext import IoULoss, WiseIoULoss, match
from iou_ext._assigners.center_sampling import assign_center_sampling
from iou_ext._criteria.class_loss import compute_class_loss
from iou_ext._losses import apply_box_loss
from iou_ext._runtime.tensors import make_constant, promote_to_float32
from iou_ext.integrations._targets import PaddedTargets, make_row_mask, pad_rows, pad_targets

type BoxLoss = IoULoss | WiseIoULoss
type Targets = list[dict[str, Tensor]]
type NamedTensors = dict[str, Tensor]

# Keyed by the `_loss_type` of RetinaNet's regression head.
OVERLAP_LOSSES = {kind: IoULoss(kind) for kind in ("giou", "diou", "ciou")}
_DELTA_LOSSES = {"l1": functional.l1_loss, "smooth_l1": functional.smooth_l1_loss}


def _pad_target_dicts(targets: Targets) -> PaddedTargets:
    return pad_targets([t["boxes"] for t in targets], [t["labels"] for t in targets])


def _batch_anchors(owner: Any, anchors: list[Tensor]) -> Tensor:
    """`[1, A, 4]` for torchvision's generator, whose images share anchors, or else `[B, A, 4]`."""
    is_shared = type(owner.anchor_generator).forward is AnchorGenerator.forward
    return promote_to_float32(anchors[0][None] if is_shared else torch.stack(anchors))


def _match_boxes(matcher: Any, boxes: Tensor, mask: Tensor, anchors: Tensor) -> Tensor:
    return match(
        boxes,
        anchors,
        high=matcher.high_threshold,
        low=matcher.low_threshold,
        keep_best=bool(matcher.allow_low_quality_matches),
        target_mask=mask,
    ).index


def _gather_boxes(boxes: Tensor, index: Tensor) -> Tensor:
    """Each anchor's box, `[B, A, 4]`. An anchor with no target gets box 0."""
    return boxes.gather(1, index.clamp(min=0)[..., None].expand(-1, -1, 4))


def _split_center_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2].add(size, alpha=0.5), size


def _compute_regression_loss(
    head: Any,
    deltas: Tensor,
    anchors: Tensor,
    boxes: Tensor,
    index: Tensor,
    foreground: Tensor,
    image_weight: Tensor,
    box_loss: BoxLoss | None,
) -> Tensor:
    """RetinaNet's box loss, for `deltas` in the encoding of the head's `box_coder`."""
    loss_type, coder = head._loss_type, head.box_coder
    anchor_center, anchor_size = _split_center_and_size(anchors)
    # Selected first, so that a non-finite background output gets a gradient of 0.
    deltas = promote_to_float32(torch.where(foreground[..., None], deltas, 0))
    coder_weights = None
    if any(weight != 1 for weight in coder.weights):
        coder_weights = make_constant(coder.weights, deltas.dtype, deltas.device)

    if box_loss is None and loss_type in _DELTA_LOSSES:
        matched = _gather_boxes(torch.cat(_split_center_and_size(boxes), -1), index)
        offset = (matched[..., :2] - anchor_center) / anchor_size
        encoded = torch.cat([offset, (matched[..., 2:] / anchor_size).log_()], -1)
        if coder_weights is not None:
            encoded = encoded * coder_weights
        encoded = torch.where(foreground[..., None], encoded, 0).to(deltas.dtype)
        errors = _DELTA_LOSSES[loss_type](deltas, encoded, reduction="none")
        return (errors.sum((1, 2)) * image_weight).sum()

    if box_loss is None and loss_type not in OVERLAP_LOSSES:
        raise ValueError(
            f"the regression head's _loss_type is {loss_type!r}; "
            f"expected one of {[*_DELTA_LOSSES, *OVERLAP_LOSSES]}"
        )
    offset, log_scale = (deltas if coder_weights is None else deltas / coder_weights).split(2, -1)
    center = anchor_center.addcmul(offset, anchor_size)
    half_size = log_scale.clamp(max=coder.bbox_xform_clip).exp() * (anchor_size / 2)
    # Rounded to corners as in torchvision, so that an untrained head has the same tied edges.
    return apply_box_loss(
        OVERLAP_LOSSES[loss_type] if box_loss is None else box_loss,
        torch.cat([center - half_size, center + half_size], -1),
        _gather_boxes(boxes, index),
        fmt="xyxy",
        weight=image_weight[:, None],
        mask=foreground,
        reduction="sum",
        training=head.training,
    )


def assign_retinanet_targets(
    model: Any, targets: Targets, anchors: list[Tensor]
) -> tuple[Tensor, PaddedTargets, Tensor]:
    """Each anchor's target index `[B, A]`, and the batched targets and anchors."""
    padded, batched_anchors = _pad_target_dicts(targets), _batch_anchors(model, anchors)
    index = _match_boxes(model.proposal_matcher, padded.boxes, padded.mask, batched_anchors)
    return index, padded, batched_anchors


def compute_retinanet_loss(
    model: Any,
    targets: Targets,
    head_outputs: NamedTensors,
    anchors: list[Tensor],
    *,
    box_loss: BoxLoss | None = None,
) -> NamedTensors:
    """`RetinaNet.compute_loss`: each image is normalized by its own foreground count."""
    index, (boxes, labels, _), batched_anchors = assign_retinanet_targets(model, targets, anchors)
    foreground = index >= 0
    class_loss = compute_class_loss(head_outputs["cls_logits"], index, labels, kind="focal")
    image_weight = (
        foreground.sum(1, dtype=class_loss.dtype).clamp_(min=1) * len(targets)
    ).reciprocal_()
    regression_loss = _compute_regression_loss(
        model.head.regression_head,
        head_outputs["bbox_regression"],
        batched_anchors,
        promote_to_float32(boxes),
        index,
        foreground,
        image_weight,
        box_loss,
    )
    return {"classification": (class_loss * image_weight).sum(), "bbox_regression": regression_loss}


def compute_fcos_loss(
    model: Any,
    targets: Targets,
    head_outputs: NamedTensors,
    anchors: list[Tensor],
    num_anchors_per_level: list[int],
    *,
    box_loss: BoxLoss | None = None,
) -> NamedTensors:
    """`FCOS.compute_loss`: every term is normalized by the foreground count of the batch."""
    boxes, labels, mask = _pad_target_dicts(targets)
    batched_anchors = _batch_anchors(model, anchors)
    index, distances, centerness = assign_center_sampling(
        boxes,
        batched_anchors,
        mask,
        model.center_sampling_radius,
        num_anchors_per_level[0],
        num_anchors_per_level[-1],
    )
    foreground = index >= 0
    foreground_count = foreground.sum().clamp_(min=1)

    pred = head_outputs["bbox_regression"]
    if model.head.box_coder.normalize_by_size:
        pred = pred * (batched_anchors[..., 2:] - batched_anchors[..., :2]).repeat(1, 1, 2)
    regression_loss = apply_box_loss(
        OVERLAP_LOSSES["giou"] if box_loss is None else box_loss,
        pred,
        distances,
        fmt="ltrb",
        mask=foreground,
        training=model.training,
    )
    class_loss = compute_class_loss(head_outputs["cls_logits"], index, labels, kind="focal")
    centerness_logits = promote_to_float32(head_outputs["bbox_ctrness"].squeeze(2))
    centerness_loss = functional.binary_cross_entropy_with_logits(
        torch.where(foreground, centerness_logits, 0),
        centerness.to(centerness_logits.dtype),
        weight=foreground,
        reduction="sum",
    )
    return {
        "classification": class_loss.sum() / foreground_count,
        "bbox_regression": regression_loss,
        "bbox_ctrness": centerness_loss / foreground_count,
    }


def assign_targets_to_anchors(
    rpn: Any, anchors: list[Tensor], targets: Targets
) -> tuple[list[Tensor], list[Tensor]]:
    """Each anchor's label (1 foreground, 0 background, -1 ignored) and box, by image."""
    image_boxes = [target["boxes"] for target in targets]
    boxes = pad_rows(image_boxes)
    mask = make_row_mask(image_boxes)
    index = _match_boxes(rpn.proposal_matcher, boxes, mask, _batch_anchors(rpn, anchors))
    labels = index.float().add_(1).clamp_(max=1)
    return list(labels.unbind()), list(_gather_boxes(boxes, index).unbind())


def assign_targets_to_proposals(
    roi_heads: Any, proposals: list[Tensor], gt_boxes: list[Tensor], gt_labels: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Each proposal's target index (0 if none) and class (0 background, -1 ignored), by image."""
    boxes, labels, mask = pad_targets(gt_boxes, gt_labels)
    # A padding proposal has no area, so it changes no target's highest IoU.
    index = _match_boxes(roi_heads.proposal_matcher, boxes, mask, pad_rows(proposals))
    target_index = index.clamp(min=0)
    classes = torch.where(index < 0, index + 1, labels.long().gather(1, target_index))

    sizes = [size for rows in proposals for size in (len(rows), index.shape[1] - len(rows))]

    def remove_padding(padded: Tensor) -> list[Tensor]:
        return list(padded.flatten().split_with_sizes(sizes)[::2])

    return remove_padding(target_index), remove_padding(classes)
