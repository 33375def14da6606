"""Replaces the `loss_function` of transformers' DETR-family models with a fused criterion."""

import copy
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from iou_ext._losses import IoULoss, WiseIoULoss
from iou_ext.integrations import make_unsupported_model_error
from iou_ext.integrations._verification import verify_criterion
from iou_ext.integrations.transformers import d_fine, detr, rt_detr, synthetic
from iou_ext.integrations.transformers.terms import (
    BoxLossState,
    CriterionResult,
    HeadOutputs,
    Targets,
)

TESTED_VERSION = "5.27.1"

_DEFAULT_BOX_LOSS = IoULoss("giou")


class _Family(NamedTuple):
    compute_losses: Callable[..., CriterionResult]
    make_batch: Callable[[Any], synthetic.Batch]
    reduces_box_count: bool


_RT_DETR = _Family(rt_detr.compute_rt_detr_losses, synthetic.make_rt_detr_batch, False)
_FAMILIES = {
    "DetrForObjectDetection": _Family(detr.compute_detr_losses, synthetic.make_detr_batch, True),
    "DeformableDetrForObjectDetection": _Family(
        detr.compute_deformable_detr_losses, synthetic.make_deformable_detr_batch, True
    ),
    "RTDetrForObjectDetection": _RT_DETR,
    "RTDetrV2ForObjectDetection": _RT_DETR,
    "DFineForObjectDetection": _Family(
        d_fine.compute_d_fine_losses, synthetic.make_d_fine_batch, False
    ),
}


class FusedCriterion:
    """The `loss_function` of a patched model.

    It is not an `nn.Module`, so that a buffer of `box_loss` stays out of the model's `state_dict`.
    """

    def __init__(
        self, model: nn.Module, family: _Family, box_loss: IoULoss | WiseIoULoss | None
    ) -> None:
        previous: Any = model.loss_function
        self.stock: Callable[..., CriterionResult] = (
            previous.stock if isinstance(previous, FusedCriterion) else previous
        )
        self.family = family
        self.box_loss = _DEFAULT_BOX_LOSS if box_loss is None else box_loss
        self.is_verification_pending = False
        # A reference cycle would keep a deleted model's memory until the next garbage collection.
        self._get_model: Callable[[], nn.Module | None] = weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model holds the stock criterion, and so loads without iou_ext."""
        return partial, (self.stock,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedCriterion":
        """A copy stays patched, and follows the copied model."""
        duplicate = memo[id(self)] = object.__new__(FusedCriterion)
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        duplicate._get_model = weakref.ref(copy.deepcopy(self._get_model(), memo))
        return duplicate

    def verify(self, config: Any, device: torch.device) -> None:
        batch = self.family.make_batch(config)

        def evaluate_terms(
            criterion: Callable[..., CriterionResult], inputs: dict[str, Tensor]
        ) -> dict[str, Tensor]:
            arguments, keywords = synthetic.make_arguments(batch, inputs, config)
            loss, loss_dict, _ = criterion(*arguments, **keywords)
            return loss_dict | {"loss": loss}

        fused = partial(self._evaluate, BoxLossState(_DEFAULT_BOX_LOSS, training=False))
        verify_criterion(
            partial(evaluate_terms, self.stock),
            partial(evaluate_terms, fused),
            {name: tensor.to(device) for name, tensor in batch.head_outputs.items()},
            framework="transformers",
            tested_version=TESTED_VERSION,
        )

    def _evaluate(
        self,
        box_loss: BoxLossState,
        logits: Tensor,
        labels: list[dict[str, Tensor]],
        device: torch.device,
        pred_boxes: Tensor,
        config: Any,
        outputs_class: Tensor | None = None,
        outputs_coord: Tensor | None = None,
        **keywords: Any,
    ) -> CriterionResult:
        outputs = HeadOutputs(logits, pred_boxes, outputs_class, outputs_coord)
        return self.family.compute_losses(
            outputs, Targets.pad(labels, logits), config, box_loss, **keywords
        )

    # The target count changes with every batch, so compiling would only recompile.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self,
        logits: Tensor,
        labels: list[dict[str, Tensor]],
        device: torch.device,
        pred_boxes: Tensor,
        config: Any,
        *arguments: Tensor | None,
        **keywords: Any,
    ) -> CriterionResult:
        if self.is_verification_pending:
            self.verify(config, logits.device)
            self.is_verification_pending = False
        model = self._get_model()
        box_loss = BoxLossState(self.box_loss, training=model is not None and model.training)
        return self._evaluate(
            box_loss, logits, labels, device, pred_boxes, config, *arguments, **keywords
        )


def _find_family(model: nn.Module) -> _Family:
    for base in type(model).__mro__:
        if base.__module__.startswith("transformers.") and base.__name__ in _FAMILIES:
            return _FAMILIES[base.__name__]
    raise make_unsupported_model_error(model)


def patch(model: Any, box_loss: IoULoss | WiseIoULoss | None, verify: bool) -> None:
    """Implements `iou_ext.patch_model` for a model of transformers."""
    criterion = FusedCriterion(model, _find_family(model), box_loss)
    if verify and criterion.family.reduces_box_count and detr.count_processes() > 1:
        # Both criteria all-reduce. Only a step has every process here, on the backend's device.
        criterion.is_verification_pending = True
    elif verify:
        criterion.verify(model.config, torch.device("cpu"))
    model.loss_function = criterion
