"""The criterion of D-FINE: RT-DETR's terms, and two on the distributions of the box edges."""

import math
from typing import Any

import torch
from torch import Tensor

from iou_ext._criteria.distribution_loss import compute_distribution_losses
from iou_ext._runtime.tensors import make_constant, promote_to_float32
from iou_ext.integrations.transformers import rt_detr, terms
from iou_ext.integrations.transformers.rt_detr import GroupLosses, Layers
from iou_ext.integrations.transformers.terms import (
    BoxLossState,
    CriterionResult,
    HeadOutputs,
    Targets,
)

_TERM_NAMES = ("loss_fgl", "loss_ddf")
_TEMPERATURE = 5.0


def _list_bin_values(config: Any) -> list[float]:
    """The edge offset of each bin. The offsets grow geometrically on both sides of 0."""
    bound = abs(config.up * config.reg_scale)
    half = config.max_num_bins // 2
    positive = [(bound + 1) ** (i / (half - 1)) - 1 for i in range(1, half)] + [2 * bound]
    return [-value for value in reversed(positive)] + [0.0] + positive


def _compute_edge_offsets(reference: Tensor, target: Tensor, reg_scale: float) -> Tensor:
    """How far the target's left, top, right and bottom edges lie outside the reference box's.

    The unit is the reference box's side over `reg_scale`.
    """
    (center, size), (target_center, target_size) = reference.chunk(2, -1), target.chunk(2, -1)
    shift, unit = center - target_center, size / reg_scale + 1e-16
    low, high = shift.add(target_size, alpha=0.5), (-shift).add(target_size, alpha=0.5)
    return torch.cat([low / unit, high / unit], -1) - reg_scale / 2


def _compute_weights(
    group: GroupLosses, teacher_logits: Tensor, layer_count: int, config: Any
) -> Tensor:
    """Each query's factor in the two terms, `[L, B, Q, 2]`."""
    iou = group.box_terms.iou[:layer_count]
    confidence = promote_to_float32(teacher_logits.detach().amax(-1)).sigmoid()
    # Distillation averages the means over matched and unmatched edges, weighted by the roots of
    # their counts.
    counts = group.matched_count, confidence.numel() - group.matched_count
    roots = [math.sqrt(4 * count) for count in counts]
    matched_scale, unmatched_scale = (
        config.weight_loss_ddf * _TEMPERATURE**2 / (root * sum(roots)) if root else 0.0
        for root in roots
    )
    distillation = torch.where(
        group.box_terms.is_matched[:layer_count], iou * matched_scale, confidence * unmatched_scale
    )
    return torch.stack([iou * (config.weight_loss_fgl / group.box_count), distillation], -1)


def _compute_distribution_terms(
    groups: list[tuple[GroupLosses, Tensor]], corners: Tensor, references: Tensor, config: Any
) -> list[Tensor]:
    """The terms `[L, 2]` of each group, given with its teacher's logits, in the order of queries.

    One call covers all of `corners`, whose gradient would otherwise be assembled from slices.
    """
    layer_count = corners.shape[0]
    weights = [_compute_weights(group, logits, layer_count, config) for group, logits in groups]
    target_boxes = torch.cat([group.box_terms.target_boxes[:layer_count] for group, _ in groups], 2)
    references = promote_to_float32(references.detach())
    offsets = _compute_edge_offsets(references, target_boxes, abs(config.reg_scale))
    losses = compute_distribution_losses(
        corners,
        corners.detach()[-1],
        offsets,
        torch.cat(weights, 2),
        make_constant(_list_bin_values(config), offsets.dtype, offsets.device),
        temperature=_TEMPERATURE,
    )
    return [part.sum(1) for part in losses.sum(1).split([w.shape[2] for w in weights], 1)]


def _select_layers(tensor: Tensor, auxiliary_count: int) -> Tensor:
    """The first `auxiliary_count` layers and the final one."""
    auxiliary, _, final = tensor.split([auxiliary_count, tensor.shape[0] - auxiliary_count - 1, 1])
    return torch.cat([auxiliary, final])


def compute_d_fine_losses(
    outputs: HeadOutputs,
    targets: Targets,
    config: Any,
    box_loss: BoxLossState,
    *,
    enc_topk_logits: Tensor,
    enc_topk_bboxes: Tensor,
    predicted_corners: Tensor,
    initial_reference_points: Tensor,
    denoising_meta_values: Any = None,
    **_: Any,
) -> CriterionResult:
    decoder, denoising = rt_detr.split_queries(outputs, config, denoising_meta_values)
    decoder = decoder._replace(boxes=decoder.boxes.clamp(0, 1))
    if not config.auxiliary_loss:
        matched = rt_detr.compute_matched_losses(decoder, None, targets, config, box_loss)
        return matched.total, terms.merge_layers(matched.named), None

    # In training the decoder has one more layer of logits and boxes than of distributions. The
    # stock criterion pairs them by index and supervises only those that have a partner.
    corners, references = (t.transpose(0, 1) for t in (predicted_corners, initial_reference_points))
    layer_count = corners.shape[0]
    auxiliary_count = layer_count - 1
    decoder = Layers(*(_select_layers(tensor, auxiliary_count) for tensor in decoder))
    encoder_boxes = enc_topk_bboxes.clamp(0, 1)
    encoder = Layers(enc_topk_logits[None], encoder_boxes[None])
    matched = rt_detr.compute_matched_losses(decoder, encoder, targets, config, box_loss)

    query_count = decoder.boxes.shape[2]
    auxiliary_outputs = terms.list_auxiliary_outputs(
        logits=decoder.logits,
        pred_boxes=decoder.boxes,
        pred_corners=corners[:, :, -query_count:],
        ref_points=references[:, :, -query_count:],
    )
    teacher_corners = auxiliary_outputs.pop()["pred_corners"]
    teacher_logits = outputs.layer_logits[:, -1, -query_count:]
    for layer in auxiliary_outputs:
        layer |= {"teacher_corners": teacher_corners, "teacher_logits": teacher_logits}
    auxiliary_outputs.append({"logits": enc_topk_logits, "pred_boxes": encoder_boxes})

    groups = [(matched, teacher_logits)]
    suffixes = [[f"_aux_{layer}" for layer in range(auxiliary_count)]]
    loss, named = matched.total, matched.named
    if denoising is not None:
        layers = Layers(denoising.logits[:layer_count], denoising.boxes[:layer_count].clamp(0, 1))
        group = rt_detr.compute_denoising_losses(
            layers, denoising_meta_values, targets, config, box_loss
        )
        groups.insert(0, (group, denoising.logits[-1]))
        suffixes.insert(0, [*group.named])
        loss, named = loss + group.total, named | group.named

    if any(suffixes):
        group_terms = _compute_distribution_terms(groups, corners, references, config)
        for values, group_suffixes in zip(group_terms, suffixes, strict=True):
            values = values[: len(group_suffixes)]
            loss = loss + values.sum()
            added = terms.name_terms(_TERM_NAMES, values.unbind(1), group_suffixes)
            for suffix, layer_terms in added.items():
                named[suffix] |= layer_terms
    return loss, terms.merge_layers(named), auxiliary_outputs
