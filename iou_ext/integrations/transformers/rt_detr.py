"""The criterion of RT-DETR v1 and v2, whose matched and denoising terms D-FINE shares."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from iou_ext._criteria.class_loss import compute_class_loss
from iou_ext._runtime.tensors import make_constant
from iou_ext.integrations._targets import pad_rows
from iou_ext.integrations.transformers import terms
from iou_ext.integrations.transformers.terms import (
    BoxLossState,
    BoxTerms,
    CriterionResult,
    HeadOutputs,
    Targets,
)

_TERM_NAMES = ("loss_vfl", "loss_bbox", "loss_giou")


class Layers(NamedTuple):
    logits: Tensor  # [L, B, Q, C]
    boxes: Tensor  # [L, B, Q, 4]


class GroupLosses(NamedTuple):
    """The weighted losses of the matched queries, or of the denoising queries."""

    total: Tensor
    named: dict[str, dict[str, Tensor]]
    box_terms: BoxTerms
    box_count: int  # the divisor
    matched_count: int  # in one layer


def split_queries(
    outputs: HeadOutputs, config: Any, denoising: Mapping[str, Any] | None
) -> tuple[Layers, Layers | None]:
    """The supervised decoder layers of the matched queries, and of the denoising queries."""
    final = Layers(outputs.logits, outputs.boxes)
    if denoising is not None:
        final = Layers(*(tensor[:, denoising["dn_num_split"][0] :] for tensor in final))
    if not config.auxiliary_loss:
        return Layers(*(tensor[None] for tensor in final)), None
    logits, boxes = outputs.layer_logits.transpose(0, 1), outputs.layer_boxes.transpose(0, 1)
    denoising_layers = None
    if denoising is not None:
        denoising_logits, logits = logits.split(denoising["dn_num_split"], 2)
        denoising_boxes, boxes = boxes.split(denoising["dn_num_split"], 2)
        denoising_layers = Layers(denoising_logits, denoising_boxes)
    return Layers(*map(terms.replace_last_layer, (logits, boxes), final)), denoising_layers


def _compute_terms(
    layers: Layers,
    index: Tensor,
    targets: Targets,
    config: Any,
    box_loss: BoxLossState,
    box_count: int,
) -> tuple[Tensor, BoxTerms]:
    """The weighted terms, `[3, L]`."""
    box_terms = terms.compute_box_terms(layers.boxes, index, targets, box_loss)
    class_loss = compute_class_loss(
        layers.logits,
        index,
        targets.labels,
        score=box_terms.iou,
        kind="varifocal",
        alpha=config.focal_loss_alpha,
        gamma=config.focal_loss_gamma,
    )
    values = torch.stack([class_loss.sum(1), box_terms.l1, box_terms.overlap])
    weights = config.weight_loss_vfl, config.weight_loss_bbox, config.weight_loss_giou
    scale = make_constant([weight / box_count for weight in weights], values.dtype, values.device)
    return values * scale[:, None], box_terms


def compute_matched_losses(
    decoder: Layers, encoder: Layers | None, targets: Targets, config: Any, box_loss: BoxLossState
) -> GroupLosses:
    """`encoder` holds the encoder's proposals, which count as the last auxiliary layer."""
    layers = decoder
    suffixes = [f"_aux_{layer}" for layer in range(decoder.logits.shape[0] - 1)] + [""]
    if encoder is not None:
        layers = Layers(*(torch.cat(pair) for pair in zip(decoder, encoder, strict=True)))
        suffixes.append(f"_aux_{len(suffixes) - 1}")
    index = terms.match_queries(
        *layers,
        targets,
        class_cost="focal" if config.use_focal_loss else "softmax",
        class_weight=config.matcher_class_cost,
        l1_weight=config.matcher_bbox_cost,
        iou_weight=config.matcher_giou_cost,
        alpha=config.matcher_alpha,
        gamma=config.matcher_gamma,
    )
    box_count = max(sum(targets.counts), 1)
    values, box_terms = _compute_terms(layers, index, targets, config, box_loss, box_count)
    named = terms.name_terms(_TERM_NAMES, values.unbind(), suffixes)
    matched_count = sum(min(count, index.shape[-1]) for count in targets.counts)
    return GroupLosses(values.sum(), named, box_terms, box_count, matched_count)


def compute_denoising_losses(
    layers: Layers,
    denoising: Mapping[str, Any],
    targets: Targets,
    config: Any,
    box_loss: BoxLossState,
) -> GroupLosses:
    """An image's positive denoising queries repeat its targets, once for each group."""
    group_count = denoising["dn_num_group"]
    query_index = pad_rows(denoising["dn_positive_idx"])
    position = torch.arange(query_index.shape[-1], device=query_index.device)
    target_counts = targets.mask.sum(-1, keepdim=True)
    index = terms.invert_assignment(
        torch.where(position < target_counts * group_count, query_index, -1),
        position % target_counts.clamp(min=1),
        layers.boxes.shape[-2],
    ).expand(layers.boxes.shape[:-1])

    box_count = max(sum(targets.counts), 1) * group_count
    # The matched queries have already updated the running statistics in this step.
    box_loss = box_loss._replace(training=False)
    values, box_terms = _compute_terms(layers, index, targets, config, box_loss, box_count)
    suffixes = [f"_dn_{layer}" for layer in range(index.shape[0])]
    named = terms.name_terms(_TERM_NAMES, values.unbind(), suffixes)
    return GroupLosses(values.sum(), named, box_terms, box_count, sum(targets.counts) * group_count)


def compute_rt_detr_losses(
    outputs: HeadOutputs,
    targets: Targets,
    config: Any,
    box_loss: BoxLossState,
    *,
    enc_topk_logits: Tensor,
    enc_topk_bboxes: Tensor,
    denoising_meta_values: Any = None,
    **_: Any,
) -> CriterionResult:
    decoder, denoising = split_queries(outputs, config, denoising_meta_values)
    encoder = auxiliary_outputs = None
    if config.auxiliary_loss:
        encoder = Layers(enc_topk_logits[None], enc_topk_bboxes[None])
        auxiliary_outputs = terms.list_auxiliary_outputs(
            logits=decoder.logits, pred_boxes=decoder.boxes
        )
        auxiliary_outputs[-1] = {"logits": enc_topk_logits, "pred_boxes": enc_topk_bboxes}
    loss, named, *_unused = compute_matched_losses(decoder, encoder, targets, config, box_loss)
    if denoising is not None:
        group = compute_denoising_losses(
            denoising, denoising_meta_values, targets, config, box_loss
        )
        loss, named = loss + group.total, named | group.named
    return loss, terms.merge_layers(named), auxiliary_outputs
