"""Pads per-image lists into batch tensors, with a fixed number of kernels and no host sync."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class PaddedTargets(NamedTuple):
    """T is the largest target count of an image, and at least 1, so that index 0 is valid."""

    boxes: Tensor
    """`[B, T, 4]`, padded with zeros."""
    labels: Tensor
    """`[B, T]`, padded with zeros."""
    mask: Tensor
    """Bool `[B, T]`, false for the padding."""


def pad_rows(tensors: Sequence[Tensor]) -> Tensor:
    """Stacks `[N_i, ...]` tensors as `[B, max(1, N_i), ...]`, padded with zeros.

    One `cat` copies them all, where `pad_sequence` launches a kernel for each.
    """
    counts = [tensor.shape[0] for tensor in tensors]
    length = max(1, *counts)
    # An empty tensor may have lost its dtype or its trailing dimensions, as `torch.tensor([])` has.
    longest = tensors[counts.index(max(counts))]
    row_shape = longest.shape[1:]
    zeros = longest.new_zeros((len(counts) * length - sum(counts), *row_shape))
    paddings = zeros.split_with_sizes([length - count for count in counts])
    pieces = []
    for tensor, count, padding in zip(tensors, counts, paddings, strict=True):
        pieces += [tensor, padding] if count else [padding]
    return torch.cat(pieces).view(len(counts), length, *row_shape)


def make_row_mask(tensors: Sequence[Tensor]) -> Tensor:
    """The bool `[B, T]` mask of the rows of `pad_rows(tensors)` that are not padding."""
    counts = [tensor.shape[0] for tensor in tensors]
    mask = torch.arange(max(1, *counts), device="cpu") < torch.tensor(counts, device="cpu")[:, None]
    # A blocking copy would wait for the stream.
    return mask.to(tensors[0].device, non_blocking=True)


def pad_targets(boxes: Sequence[Tensor], labels: Sequence[Tensor]) -> PaddedTargets:
    """Pads each image's `boxes` `[N_i, 4]` and `labels` `[N_i]`."""
    for image, (image_boxes, image_labels) in enumerate(zip(boxes, labels, strict=True)):
        if image_labels.shape != image_boxes.shape[:1]:
            raise ValueError(
                f"the labels of image {image} have shape {list(image_labels.shape)}; "
                f"expected [{image_boxes.shape[0]}], one for each box"
            )
    mask = make_row_mask(boxes)
    padded_boxes = pad_rows(boxes)
    if padded_boxes.ndim == 2:  # every image has `torch.tensor([])`
        padded_boxes = padded_boxes.new_zeros((*mask.shape, 4))
    return PaddedTargets(padded_boxes, pad_rows(labels), mask)
