"""patch_model on the DETR family of transformers: the criterion alone, and the whole step."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import iou_ext
from bench.case import Case, Goal, Suite, require_speedup
from bench.hungarian import list_target_counts, make_labels
from bench.operator_log import log_operators
from iou_ext.integrations.transformers import synthetic

# The builder of the head outputs, and the speedup required on the CPU.
_FAMILIES: dict[str, tuple[Callable[..., synthetic.Batch], float]] = {
    "Detr": (synthetic.make_detr_batch, 3),
    "DeformableDetr": (synthetic.make_deformable_detr_batch, 1),
    "RTDetr": (synthetic.make_rt_detr_batch, 6),
    "DFine": (synthetic.make_d_fine_batch, 4),
}


def _make_model(family: str, device: str = "meta") -> Any:
    """The default configuration, with 80 classes and auxiliary losses."""
    import transformers

    config = getattr(transformers, f"{family}Config")(num_labels=80, auxiliary_loss=True)
    with torch.device(device):
        return getattr(transformers, f"{family}ForObjectDetection")(config)


def _require_few_operators(
    bound: float, fused: Callable[[], object], stock: Callable[[], object]
) -> Goal:
    """At most 1 / `bound` of the stock criterion's operators, and no host sync."""
    fused_log, stock_log = log_operators(fused), log_operators(stock)
    is_met = (
        len(fused_log.operators) * bound <= len(stock_log.operators) and not fused_log.synchronizing
    )
    text = (
        f"{len(fused_log.operators)} operators against {len(stock_log.operators)} "
        f"(<= 1/{bound:g}), "
        f"{len(fused_log.synchronizing)} syncs against {len(stock_log.synchronizing)} (0)"
    )
    return lambda _: (is_met, text)


def _make_criterion_case(family: str, image_count: int, max_target_count: int, device: str) -> Case:
    model = _make_model(family)
    config, stock = model.config, model.loss_function
    fused = iou_ext.patch_model(model).loss_function
    make_batch, cpu_goal = _FAMILIES[family]
    shape = synthetic.BatchShape(
        list_target_counts(image_count, max_target_count),
        config.num_queries,
        config.decoder_layers,
        max(getattr(config, "num_denoising", 0) // max_target_count, 1),
    )
    batch = make_batch(config, shape)
    leaves = {
        name: tensor.to(device).requires_grad_(name != "initial_reference_points")
        for name, tensor in batch.head_outputs.items()
    }
    inputs = [tensor for tensor in leaves.values() if tensor.requires_grad]
    arguments, keywords = synthetic.make_arguments(batch, leaves, config)

    def run_criterion(criterion: Callable[..., Any], *_: Tensor) -> tuple[Tensor, ...]:
        loss = criterion(*arguments, **keywords)[0]
        return loss, *torch.autograd.grad(loss, inputs)

    run_stock, run_fused = partial(run_criterion, stock), partial(run_criterion, fused)
    has_goal = (image_count, max_target_count) == (8, 40) and family != "DeformableDetr"
    goal = (10 if device == "cuda" else cpu_goal) if has_goal else 1
    goals = [
        require_speedup(goal, "transformers"),
        _require_few_operators(10 if has_goal else 1, run_fused, run_stock),
    ]
    return Case(inputs[-1:], run_fused, {"transformers": run_stock}, goals)


def _make_step_case(family: str, image_count: int, side: int, device: str) -> Case:
    stock = _make_model(family, device)
    fused = iou_ext.patch_model(copy.deepcopy(stock))
    labels = make_labels(image_count, 40, device)

    def make_step(model: Any) -> Callable[[Tensor], None]:
        # The rate is 0, so that both models keep the same weights and do the same work.
        optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)

        def run_step(images: Tensor) -> None:
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = model(images, labels=labels).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return run_step

    images = torch.rand(image_count, 3, side, side, device=device)
    goals = [require_speedup(1, "transformers")]
    return Case((images,), make_step(fused), {"transformers": make_step(stock)}, goals)


def list_criterion_cases(device: str) -> Suite:
    """The criteria of transformers, forward and backward: batch, and the largest target count."""
    for sizes in [(8, 40), (2, 7), (16, 90)]:
        for family in _FAMILIES:
            yield (
                f"{family} {sizes[0]}, {sizes[1]}",
                partial(_make_criterion_case, family, *sizes, device),
            )


def list_step_cases(device: str) -> Suite:
    """A training step with AdamW and up to 40 targets, under bfloat16 autocast on a GPU."""
    image_count, side = (8, 640) if device == "cuda" else (2, 160)
    for family in ("Detr", "RTDetr", "DFine"):
        name = f"{family} {image_count}x{side}x{side}"
        yield name, partial(_make_step_case, family, image_count, side, device)


SUITES = {"transformers": list_criterion_cases, "transformers_step": list_step_cases}
