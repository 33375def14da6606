"""The selection of targets that the assigners' references share."""

import torch
from torch import Tensor


def select_targets(
    targets: Tensor, labels: Tensor, target_mask: Tensor | None, class_count: int, scores_name: str
) -> tuple[Tensor, Tensor]:
    """The mask of the finite, unmasked targets, and their int64 labels, with 0 for the others."""
    is_selected = targets.isfinite().all(-1)
    if target_mask is not None:
        is_selected = is_selected & target_mask.to(targets.device)
    labels = torch.where(is_selected, labels, 0)
    if (is_selected & ~((labels >= 0) & (labels < class_count))).any():
        raise IndexError(f"labels must be in [0, {class_count}), the class count of {scores_name}")
    return is_selected, labels.long()
