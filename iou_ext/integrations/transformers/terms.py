"""The steps that the criteria share. Each handles all decoder layers at once, with no host sync.

Tensors are layer-major and per query: L layers, B images, Q queries, C classes and T targets.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from iou_ext._assigners.hungarian import match_hungarian
from iou_ext._losses import IoULoss, WiseIoULoss, apply_box_loss
from iou_ext._runtime.tensors import promote_to_float32
from iou_ext.integrations._targets import pad_targets

type AuxiliaryOutputs = list[dict[str, Tensor]]
type CriterionResult = tuple[Tensor, dict[str, Tensor], AuxiliaryOutputs | None]


class HeadOutputs(NamedTuple):
    """The final layer's outputs and every layer's, in the layout that the model passes."""

    logits: Tensor
    boxes: Tensor
    layer_logits: Any  # a tensor if config.auxiliary_loss is set
    layer_boxes: Any


class Targets(NamedTuple):
    boxes: Tensor  # [B, T, 4]
    labels: Tensor  # [B, T]
    mask: Tensor  # [B, T]
    counts: list[int]
    image_index: Tensor  # [B, 1]

    @classmethod
    def pad(cls, labels: Sequence[Mapping[str, Tensor]], logits: Tensor) -> Self:
        if len(labels) != logits.shape[0]:
            raise ValueError(
                f"labels has {len(labels)} entries; expected {logits.shape[0]}, one for each image"
            )
        boxes = [label["boxes"] for label in labels]
        padded = pad_targets(boxes, [label["class_labels"] for label in labels])
        image_index = torch.arange(len(labels), device=logits.device)[:, None]
        return cls(*padded, [image_boxes.shape[0] for image_boxes in boxes], image_index)


class BoxLossState(NamedTuple):
    module: IoULoss | WiseIoULoss
    training: bool  # whether this call may update the module's running statistics


class BoxTerms(NamedTuple):
    l1: Tensor  # [L]
    overlap: Tensor  # [L]
    is_matched: Tensor  # [L, B, Q]
    target_boxes: Tensor  # [L, B, Q, 4], arbitrary for a query that is not matched
    iou: Tensor  # [L, B, Q], detached


def replace_last_layer(layers: Tensor, final: Tensor) -> Tensor:
    """Most models pass a view of the last layer as `final`, which needs no copy."""
    return layers if final.is_set_to(layers[-1]) else torch.cat([layers[:-1], final[None]])


def list_auxiliary_outputs(**layers: Tensor) -> AuxiliaryOutputs:
    """One dictionary for each layer, as the stock criteria return them."""
    rows = zip(*(tensor.unbind() for tensor in layers.values()), strict=True)
    return [dict(zip(layers, row, strict=True)) for row in rows]


def invert_assignment(query_index: Tensor, target_index: Tensor, query_count: int) -> Tensor:
    """The target of each query, or -1, from pairs in which a `query_index` of -1 is unused."""
    inverse = query_index.new_full((*query_index.shape[:-1], query_count + 1), -1)
    return inverse.scatter_(-1, query_index + 1, target_index.expand_as(query_index))[..., 1:]


def match_queries(logits: Tensor, boxes: Tensor, targets: Targets, **options: Any) -> Tensor:
    """The target of each query, `[L, B, Q]`, or -1. `options` are those of `match_hungarian`."""
    query_index = match_hungarian(
        logits, boxes, targets.boxes, targets.labels, target_mask=targets.mask, **options
    )
    target_index = torch.arange(query_index.shape[-1], device=query_index.device)
    return invert_assignment(query_index, target_index, boxes.shape[-2])


def compute_box_terms(
    boxes: Tensor, index: Tensor, targets: Targets, box_loss: BoxLossState
) -> BoxTerms:
    """Each layer's L1 and overlap losses, summed over its matched queries."""
    boxes = promote_to_float32(boxes)
    is_matched = index >= 0
    target_boxes = targets.boxes[targets.image_index, index]
    overlap, iou = apply_box_loss(
        box_loss.module,
        boxes,
        target_boxes,
        fmt="cxcywh",
        mask=is_matched,
        reduction="none",
        return_iou=True,
        training=box_loss.training,
    )
    # The stock criteria raise on any NaN box. The matcher avoids such boxes, so they are made
    # visible here: a product with 0 keeps the NaN of an unmatched prediction or target.
    l1 = ((boxes - target_boxes).abs() * is_matched[..., None]).sum((1, 2, 3))
    l1 = l1.add(targets.boxes.sum(), alpha=0)
    return BoxTerms(l1, overlap.sum((1, 2)), is_matched, target_boxes, iou)


def name_terms(
    names: Sequence[str], terms: Sequence[Tensor], suffixes: Sequence[str]
) -> dict[str, dict[str, Tensor]]:
    """Each layer's entries of `loss_dict`, by the layer's suffix. Every term is `[L]`."""
    layers = zip(suffixes, *(term.unbind() for term in terms), strict=True)
    return {
        suffix: {name + suffix: value for name, value in zip(names, values, strict=True)}
        for suffix, *values in layers
    }


def merge_layers(layers: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """A `loss_dict` in the stock order, in which the final layer, with no suffix, comes first."""
    return {name: term for layer in (layers[""], *layers.values()) for name, term in layer.items()}
