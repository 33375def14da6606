"""`patch_model` for torchvision's RetinaNet, FCOS, and Faster R-CNN with its subclasses."""

import copy
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import nn
from torchvision.models import detection

from iou_ext.integrations import make_unsupported_model_error
from iou_ext.integrations import torchvision_criteria as criteria
from iou_ext.integrations import torchvision_verification as verification
from iou_ext.integrations.torchvision_criteria import BoxLoss
from iou_ext.integrations.torchvision_verification import Method


class _Replacement(NamedTuple):
    method_name: str
    function: Method
    verify: Callable[[Method, Method], None]
    bypassed: tuple[str, ...]
    """Attribute paths of the owner that the stock method calls and `function` does not."""


_RETINANET_LOSS = _Replacement(
    "compute_loss",
    criteria.compute_retinanet_loss,
    verification.verify_retinanet_loss,
    (
        "proposal_matcher",
        "head.compute_loss",
        "head.classification_head.compute_loss",
        "head.regression_head.compute_loss",
        "head.regression_head.box_coder",
    ),
)
_FCOS_LOSS = _Replacement(
    "compute_loss",
    criteria.compute_fcos_loss,
    verification.verify_fcos_loss,
    ("head.compute_loss", "head.box_coder"),
)
_ANCHOR_ASSIGNMENT = _Replacement(
    "assign_targets_to_anchors",
    criteria.assign_targets_to_anchors,
    verification.verify_anchor_assignment,
    ("proposal_matcher", "box_similarity"),
)
_PROPOSAL_ASSIGNMENT = _Replacement(
    "assign_targets_to_proposals",
    criteria.assign_targets_to_proposals,
    verification.verify_proposal_assignment,
    ("proposal_matcher",),
)


class _FusedMethod:
    """An instance attribute that shadows a stock method of `owner`.

    It is not a module, so the buffer of a `box_loss` stays out of `state_dict`.
    """

    def __init__(
        self, owner: nn.Module, replacement: _Replacement, box_loss: BoxLoss | None, verify: bool
    ) -> None:
        current = getattr(owner, replacement.method_name)
        self.stock: Method = current.stock if isinstance(current, _FusedMethod) else current
        self.owner: Any = owner
        self.replacement = replacement
        self.options = {} if box_loss is None else {"box_loss": box_loss}
        self.verified_attributes: list[object] | None = None
        if verify:
            self._verify()

    def _get_bypassed_attributes(self) -> list[object]:
        return [
            reduce(lambda parent, name: getattr(parent, name, None), path.split("."), self.owner)
            for path in self.replacement.bypassed
        ]

    def _verify(self) -> None:
        with torch.device("cpu"):
            self.replacement.verify(self.stock, partial(self.replacement.function, self.owner))
        self.verified_attributes = self._get_bypassed_attributes()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Fine-tuning scripts often replace a head or a matcher after they build the model.
        if (
            self.verified_attributes is not None
            and not torch.compiler.is_compiling()
            and self.verified_attributes != self._get_bypassed_attributes()
        ):
            self._verify()
        return self.replacement.function(self.owner, *args, **kwargs, **self.options)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model holds the stock method, and so loads without iou_ext."""
        return partial, (self.stock,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_FusedMethod":
        """A copy, such as a moving average of the model, stays patched."""
        duplicate = memo[id(self)] = object.__new__(_FusedMethod)
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate


def _select_replacements(
    model: nn.Module, box_loss: BoxLoss | None
) -> list[tuple[nn.Module, _Replacement]]:
    if isinstance(model, detection.FCOS):
        return [(model, _FCOS_LOSS)]
    if isinstance(model, detection.RetinaNet):
        if box_loss is not None:
            loss_type = model.head.regression_head._loss_type
            if loss_type not in criteria.OVERLAP_LOSSES:
                raise ValueError(
                    f"box_loss replaces a box-overlap loss, and this RetinaNet has a {loss_type!r} "
                    "loss; first set model.head.regression_head._loss_type = 'giou'"
                )
        return [(model, _RETINANET_LOSS)]
    if isinstance(model, detection.FasterRCNN):
        if box_loss is not None:
            raise ValueError(
                f"box_loss replaces a box-overlap loss, and {type(model).__name__} has a smooth "
                "L1 loss; expected box_loss=None"
            )
        return [(model.rpn, _ANCHOR_ASSIGNMENT), (model.roi_heads, _PROPOSAL_ASSIGNMENT)]
    raise make_unsupported_model_error(model)


def patch(model: nn.Module, box_loss: BoxLoss | None, verify: bool) -> None:
    """Replaces the model's assignment and loss methods: all of them, or none if one raises."""
    methods = [
        _FusedMethod(owner, replacement, box_loss, verify)
        for owner, replacement in _select_replacements(model, box_loss)
    ]
    for method in methods:
        setattr(method.owner, method.replacement.method_name, method)
