"""The training criterion of ultralytics' detection and oriented models, on sparse targets."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from iou_ext._assigners.task_aligned import TASK_ALIGNED
from iou_ext._criteria.class_loss import compute_class_loss
from iou_ext._criteria.distance_head import compute_regression_terms, decode_boxes
from iou_ext._losses import IoULoss, apply_box_loss
from iou_ext._losses.validation import check_settings
from iou_ext.integrations.ultralytics.geometry import (
    Grid,
    Targets,
    get_constant,
    get_grid,
    get_level_table,
    prepare_targets,
)

# (top_k, max_per_target) of each head's assigner, where 0 is no limit, and the metric's exponents.
_ONE_TO_MANY = (10, 0)
_ONE_TO_ONE = (7, 1)
_ALPHA, _BETA = 0.5, 6.0
# The one-to-many head's fraction of the loss falls linearly from the first epoch to the last.
_FIRST_FRACTION, _LAST_FRACTION = 0.8, 0.1
# The stock ProbIoU loss adds 0.01 to each variance, which is a squared side over 12.
_PROBIOU_SIDE_PADDING = 0.01 * 12


def get_hyperparameters(model: Any) -> Mapping[str, Any]:
    """`model.args` is a namespace in a trainer, and a dict in a loaded model."""
    return model.args if isinstance(model.args, Mapping) else vars(model.args)


class FusedCriterion:
    """Replaces `model.criterion`. It reads the model's gains and class weights in every call."""

    __slots__ = (
        "_bin_count",
        "_box_loss",
        "_fmt",
        "_kind",
        "_level_strides",
        "_model",
        "_side_padding",
        "loss_names",
        "updates",
    )

    def __init__(self, model: Any, is_oriented: bool, box_loss: Any = None) -> None:
        head = model.model[-1]
        self._model = model
        self._level_strides = tuple(head.stride.tolist())
        self._bin_count: int = head.reg_max
        self._kind, self._fmt = ("probiou", "cxcywh_rad") if is_oriented else ("ciou", "xyxy")
        self._box_loss = IoULoss(self._kind, fmt=self._fmt) if box_loss is None else box_loss
        check_settings(self._box_loss.kind, self._fmt, "sum")  # oriented models take fewer kinds
        self._side_padding = _PROBIOU_SIDE_PADDING if box_loss is None else 0.0
        names = (
            "box_loss",
            "cls_loss",
            "dfl_loss" if head.reg_max > 1 else "l1_loss",
            "angle_loss",
        )
        self.loss_names = names if is_oriented else names[:3]
        self.updates = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as None, so that a saved model loads without iou_ext."""
        return type(None), ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Unlike a pickled model, a copy such as an EMA stays patched."""
        duplicate = memo[id(self)] = object.__new__(type(self))
        for name in self.__slots__:
            setattr(duplicate, name, copy.deepcopy(getattr(self, name), memo))
        return duplicate

    def update(self) -> None:
        """Advances the schedule of a two-head model by one epoch."""
        self.updates += 1

    def __call__(self, preds: Any, batch: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the terms times the batch size, and the detached terms by name."""
        # A model in evaluation mode returns its detections and the heads' outputs.
        is_training = not isinstance(preds, tuple) and torch.is_grad_enabled()
        outputs = preds[1] if isinstance(preds, tuple) else preds
        first_head = outputs.get("one2many", outputs)
        device, batch_size = first_head["scores"].device, first_head["scores"].shape[0]
        level_shapes = tuple(features.shape[2:] for features in first_head["feats"])
        grid = get_grid(level_shapes, self._level_strides, device)
        levels = get_level_table(self._level_strides, self._bin_count, device)
        targets = prepare_targets(batch, batch_size, grid, levels, self._fmt != "xyxy")
        settings = get_hyperparameters(self._model)
        gain_names = ("box", "cls", "dfl", "angle")[: len(self.loss_names)]
        gains = get_constant(tuple(settings[name] for name in gain_names), device)

        terms = self._compute_terms(first_head, grid, targets, _ONE_TO_MANY, is_training) * gains
        if first_head is outputs:
            loss = terms * batch_size
        else:
            remaining = max(1 - self.updates / max(settings["epochs"] - 1, 1), 0)
            fraction = _LAST_FRACTION + (_FIRST_FRACTION - _LAST_FRACTION) * remaining
            loss = terms * (fraction * batch_size)
            # Only the one-to-one head is logged.
            terms = (
                self._compute_terms(outputs["one2one"], grid, targets, _ONE_TO_ONE, False) * gains
            )
            loss = loss.add(terms, alpha=(1 - fraction) * batch_size)
        return loss, dict(zip(self.loss_names, terms.detach().unbind(), strict=True))

    def _compute_terms(
        self,
        head: Mapping[str, Tensor],
        grid: Grid,
        targets: Targets,
        limits: tuple[int, int],
        is_training: bool,
    ) -> Tensor:
        """One head's terms, in the order of `loss_names` and without their gains."""
        class_logits = head["scores"].mT
        regression_inputs = head["boxes"], head.get("angle"), grid.points, grid.strides
        decoded = decode_boxes(*regression_inputs)
        # Skips validation, which on a GPU would take longer than the kernels.
        index, score = TASK_ALIGNED(
            *(class_logits, decoded, grid.points, targets.boxes, targets.labels, targets.mask),
            *(targets.min_side, grid.strides, targets.min_stride),
            *(*limits, _ALPHA, _BETA, 0.0, True, self._kind, self._fmt),
        )
        pred, distance_loss, angle_loss, target = compute_regression_terms(
            *regression_inputs,
            *(decoded, targets.boxes, index, score, grid.width, grid.height, self._side_padding),
        )
        box_loss = apply_box_loss(
            self._box_loss,
            pred,
            target,
            fmt=self._fmt,
            weight=score,
            reduction="sum",
            training=is_training,
        )
        class_weight = getattr(self._model, "class_weights", None)
        if class_weight is not None:
            class_weight = class_weight.to(score.device, non_blocking=True).view(-1)
        class_loss = compute_class_loss(
            class_logits, index, targets.labels, score=score, class_weight=class_weight
        )
        sums = [box_loss, class_loss.sum(), distance_loss.sum()]
        if self._fmt != "xyxy":
            sums.append(angle_loss.sum())
        return torch.stack(sums) / score.sum().clamp_(min=1)
