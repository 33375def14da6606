"""`patch_model` for ultralytics' detection and oriented models."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from torch import nn
from ultralytics.engine.model import Model
from ultralytics.nn.tasks import DetectionModel, OBBModel
from ultralytics.utils.torch_utils import unwrap_model

from iou_ext._losses import WiseIoULoss
from iou_ext.integrations import make_unsupported_model_error
from iou_ext.integrations.ultralytics.criterion import FusedCriterion
from iou_ext.integrations.ultralytics.verification import verify_model

# Runs after the trainer has built its model and EMA, set the class weights and resumed.
_TRAINER_EVENT = "on_pretrain_routine_end"


def _patch_module(model: Any, box_loss: nn.Module | None, verify: bool) -> None:
    model = getattr(model, "student_model", model)  # a distillation wrapper uses its student's
    # Segmentation, pose and RT-DETR models derive from DetectionModel too.
    framework_classes = (
        base for base in type(model).__mro__ if base.__module__.startswith("ultralytics.")
    )
    if next(framework_classes, None) not in (DetectionModel, OBBModel):
        raise make_unsupported_model_error(model)
    is_oriented = isinstance(model, OBBModel)
    criterion = FusedCriterion(model, is_oriented, box_loss)
    if verify:
        verify_model(model, is_oriented)
    criterion.updates = getattr(getattr(model, "criterion", None), "updates", 0)
    model.criterion = criterion


@dataclass
class _PatchTrainer:
    """A trainer callback. The trainer builds a new module, and pickles callbacks to DDP workers."""

    box_loss: nn.Module | None
    verify: bool

    def __call__(self, trainer: Any) -> None:
        if isinstance(self.box_loss, WiseIoULoss):
            self.box_loss.mean_iou_loss.fill_(1)  # a run must not depend on an earlier one
        _patch_module(unwrap_model(trainer.model), self.box_loss, self.verify)
        _patch_module(trainer.ema.ema, self.box_loss, verify=False)


def _reject_tune(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(
        "tune() trains in subprocesses that patch_model cannot reach, so it would use the stock "
        "criterion. Call tune() on an unpatched model, then patch the model that you train."
    )


def _save_without_criterion(model: Any, *args: Any, **kwargs: Any) -> None:
    """ultralytics' restricted loader rejects even the call that unpickles the criterion as None."""
    attributes = vars(model.model)
    criterion, attributes["criterion"] = attributes.get("criterion"), None
    try:
        type(model).save(model, *args, **kwargs)
    finally:
        attributes["criterion"] = criterion


def patch(model: Any, box_loss: nn.Module | None, verify: bool) -> None:
    """Patches a `YOLO` object, with its later training runs, or a bare `nn.Module`."""
    if not isinstance(model, Model):
        _patch_module(model, box_loss, verify)
        return
    _patch_module(model.model, box_loss, verify)
    callbacks = model.callbacks[_TRAINER_EVENT]
    callbacks[:] = [callback for callback in callbacks if not isinstance(callback, _PatchTrainer)]
    callbacks.append(_PatchTrainer(box_loss, verify))
    vars(model).update(tune=_reject_tune, save=partial(_save_without_criterion, model))
