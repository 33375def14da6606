"""Seeded head outputs, on which the stock and the fused criterion are compared."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class BatchShape(NamedTuple):
    # One image has no targets. Each layer of the stock criterion costs time, so there are few.
    target_counts: Sequence[int] = (5, 0, 3)
    query_count: int = 12
    layer_count: int = 3
    denoising_group_count: int = 2


class Batch(NamedTuple):
    head_outputs: dict[str, Tensor]
    """The differentiable arguments of `loss_function`, by name."""
    labels: list[dict[str, Tensor]]
    denoising: dict[str, Any] | None = None
    layer_dim: int = 0


class _Sampler:
    """Draws float32 CPU tensors without using the global random state."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)

    def draw_uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float32, device="cpu")

    def draw_logits(self, *shape: int) -> Tensor:
        return self.draw_uniform(*shape) * 8 - 5

    def draw_boxes(self, *shape: int) -> Tensor:
        """Overlapping boxes with sides from 0.02 to 0.6: some are tiny, some long and thin."""
        center, side = self.draw_uniform(*shape, 4).chunk(2, -1)
        return torch.cat([0.35 + 0.3 * center, 0.6 - 0.58 * side.square()], -1)

    def draw_labels(self, shape: BatchShape, config: Any) -> list[dict[str, Tensor]]:
        return [
            {
                "class_labels": (self.draw_uniform(count) * config.num_labels).long(),
                "boxes": self.draw_boxes(count),
            }
            for count in shape.target_counts
        ]


def make_deformable_detr_batch(
    config: Any, shape: BatchShape | None = None, *, has_background_class: bool = False
) -> Batch:
    # These criteria weight only the auxiliary layers that the configuration declares.
    shape, sampler = shape or BatchShape(layer_count=min(config.decoder_layers, 3)), _Sampler()
    sizes = shape.layer_count, len(shape.target_counts), shape.query_count
    head_outputs = {
        "outputs_class": sampler.draw_logits(*sizes, config.num_labels + has_background_class),
        "outputs_coord": sampler.draw_boxes(*sizes),
    }
    if has_background_class:  # DETR computes its final outputs separately
        head_outputs["outputs_class"][..., -1] += 3
        head_outputs["logits"] = sampler.draw_logits(*sizes[1:], config.num_labels + 1)
        head_outputs["pred_boxes"] = sampler.draw_boxes(*sizes[1:])
    return Batch(head_outputs, sampler.draw_labels(shape, config))


def make_detr_batch(config: Any, shape: BatchShape | None = None) -> Batch:
    return make_deformable_detr_batch(config, shape, has_background_class=True)


def make_rt_detr_batch(
    config: Any, shape: BatchShape | None = None, *, has_distributions: bool = False
) -> Batch:
    shape, sampler = shape or BatchShape(), _Sampler()
    group_size = 2 * max(shape.target_counts)  # positive queries, then negative ones
    denoising_count = group_size * shape.denoising_group_count
    group_starts = torch.arange(0, denoising_count, group_size, device="cpu")[:, None]
    denoising = {
        "dn_positive_idx": [
            (group_starts + torch.arange(count, device="cpu")).flatten()
            for count in shape.target_counts
        ],
        "dn_num_group": shape.denoising_group_count,
        "dn_num_split": [denoising_count, shape.query_count],
    }
    image_count, query_count = len(shape.target_counts), denoising_count + shape.query_count
    sizes = image_count, shape.layer_count + has_distributions, query_count
    head_outputs = {
        "outputs_class": sampler.draw_logits(*sizes, config.num_labels),
        "outputs_coord": sampler.draw_boxes(*sizes),
        "enc_topk_logits": sampler.draw_logits(image_count, shape.query_count, config.num_labels),
        "enc_topk_bboxes": sampler.draw_boxes(image_count, shape.query_count),
    }
    if has_distributions:
        sizes = image_count, shape.layer_count, query_count
        bin_count = config.max_num_bins + 1
        head_outputs["predicted_corners"] = sampler.draw_logits(*sizes, 4 * bin_count)
        head_outputs["initial_reference_points"] = sampler.draw_boxes(*sizes)
    return Batch(head_outputs, sampler.draw_labels(shape, config), denoising, layer_dim=1)


def make_d_fine_batch(config: Any, shape: BatchShape | None = None) -> Batch:
    return make_rt_detr_batch(config, shape, has_distributions=True)


def make_arguments(
    batch: Batch, head_outputs: Mapping[str, Tensor], config: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that a model passes to `loss_function`, on the device of `head_outputs`."""
    keywords: dict[str, Any] = dict(head_outputs)
    layer_logits, layer_boxes = keywords.pop("outputs_class"), keywords.pop("outputs_coord")
    logits = keywords.pop("logits", layer_logits.select(batch.layer_dim, -1))
    boxes = keywords.pop("pred_boxes", layer_boxes.select(batch.layer_dim, -1))
    device = logits.device
    labels = [{key: value.to(device) for key, value in label.items()} for label in batch.labels]
    if batch.denoising is not None:
        positive_index = [index.to(device) for index in batch.denoising["dn_positive_idx"]]
        keywords["denoising_meta_values"] = batch.denoising | {"dn_positive_idx": positive_index}
    return (logits, labels, device, boxes, config, layer_logits, layer_boxes), keywords
