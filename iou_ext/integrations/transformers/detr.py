"""The criteria of DETR and Deformable DETR, which differ in their classification terms."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from iou_ext._criteria.class_loss import compute_class_loss
from iou_ext._runtime.tensors import make_constant, promote_to_float32
from iou_ext.integrations.transformers import terms
from iou_ext.integrations.transformers.terms import (
    BoxLossState,
    CriterionResult,
    HeadOutputs,
    Targets,
)

_TERM_NAMES = ("loss_ce", "loss_bbox", "loss_giou", "cardinality_error")

# Maps logits, index, targets, config and box count to the class loss [L] and whether each query
# predicts an object [L, B, Q].
type _ClassTerms = Callable[[Tensor, Tensor, Targets, Any, Tensor | int], tuple[Tensor, Tensor]]


def count_processes() -> int:
    """accelerate's process count, or 1 if it has not been initialized."""
    accelerate = sys.modules.get("accelerate")
    if accelerate is None or not accelerate.PartialState._shared_state:
        return 1
    return accelerate.PartialState().num_processes


def _count_boxes(targets: Targets) -> Tensor | int:
    """The divisor of the losses. With several processes it stays on the device."""
    process_count = count_processes()
    if process_count == 1:
        return max(sum(targets.counts), 1)
    from accelerate.utils import reduce

    # The stock criterion divides the mean over the processes by their count once more.
    mean_count = reduce(targets.mask.sum(dtype=torch.float32), reduction="mean")
    return (mean_count / process_count).clamp(min=1)


def _compute_softmax_terms(
    logits: Tensor, index: Tensor, targets: Targets, config: Any, box_count: Tensor | int
) -> tuple[Tensor, Tensor]:
    """The weighted mean of the cross-entropy, in which the last class is the background."""
    logits = promote_to_float32(logits)
    background = config.num_labels
    classes = torch.where(index >= 0, targets.labels.long()[targets.image_index, index], background)
    class_weight = make_constant(
        [1.0] * background + [config.eos_coefficient], logits.dtype, logits.device
    )
    losses = cross_entropy(logits.flatten(0, 2), classes.flatten(), class_weight, reduction="none")
    loss = losses.view(logits.shape[0], -1).sum(1) / class_weight.take(classes).sum((1, 2))
    objects, no_object = logits.detach().split([background, 1], -1)
    return loss, (objects.amax(-1, keepdim=True) >= no_object).squeeze(-1)


def _compute_focal_terms(
    logits: Tensor, index: Tensor, targets: Targets, config: Any, box_count: Tensor | int
) -> tuple[Tensor, Tensor]:
    loss = compute_class_loss(logits, index, targets.labels, kind="focal", alpha=config.focal_alpha)
    return loss.sum(1) / box_count, logits.detach().amax(-1) > 0


def _compute_losses(
    outputs: HeadOutputs,
    targets: Targets,
    config: Any,
    box_loss: BoxLossState,
    class_cost: str,
    compute_class_terms: _ClassTerms,
) -> CriterionResult:
    auxiliary_outputs = None
    if config.auxiliary_loss:
        logits = terms.replace_last_layer(outputs.layer_logits, outputs.logits)
        boxes = terms.replace_last_layer(outputs.layer_boxes, outputs.boxes)
        auxiliary_outputs = terms.list_auxiliary_outputs(logits=logits, pred_boxes=boxes)[:-1]
    else:
        logits, boxes = outputs.logits[None], outputs.boxes[None]
    index = terms.match_queries(
        logits,
        boxes,
        targets,
        class_cost=class_cost,
        class_weight=config.class_cost,
        l1_weight=config.bbox_cost,
        iou_weight=config.giou_cost,
    )
    box_count = _count_boxes(targets)
    box_terms = terms.compute_box_terms(boxes, index, targets, box_loss)
    class_loss, is_object = compute_class_terms(logits, index, targets, config, box_count)
    l1, overlap = box_terms.l1 / box_count, box_terms.overlap / box_count
    cardinality_error = (
        (is_object.sum(-1) - make_constant(targets.counts, l1.dtype, l1.device)).abs().mean(1)
    )

    loss = class_loss.add(l1, alpha=config.bbox_loss_coefficient)
    loss = loss.add(overlap, alpha=config.giou_loss_coefficient).sum()
    suffixes = [f"_{layer}" for layer in range(logits.shape[0] - 1)] + [""]
    named = terms.name_terms(_TERM_NAMES, (class_loss, l1, overlap, cardinality_error), suffixes)
    return loss, terms.merge_layers(named), auxiliary_outputs


def compute_detr_losses(
    outputs: HeadOutputs, targets: Targets, config: Any, box_loss: BoxLossState, **_: Any
) -> CriterionResult:
    return _compute_losses(outputs, targets, config, box_loss, "softmax", _compute_softmax_terms)


def compute_deformable_detr_losses(
    outputs: HeadOutputs, targets: Targets, config: Any, box_loss: BoxLossState, **_: Any
) -> CriterionResult:
    return _compute_losses(outputs, targets, config, box_loss, "focal", _compute_focal_terms)
