"""Fused box losses, assigners and detection criteria for PyTorch, on the CPU and in CUDA."""

from iou_ext import compat, reference
from iou_ext._assigners.hungarian import match_hungarian
from iou_ext._assigners.linear_assignment import solve_linear_assignment
from iou_ext._assigners.match import Match, match
from iou_ext._assigners.task_aligned import Assignment, assign_task_aligned
from iou_ext._losses import IoULoss, WiseIoULoss, aligned_iou, iou_loss, loss_and_grad
from iou_ext._losses.formulas import KINDS, LOSS_KINDS
from iou_ext._pairwise.pairwise import pairwise_iou
from iou_ext._runtime.extension import build_info
from iou_ext.integrations import patch_model

__version__ = "0.2.0"

__all__ = [
    "KINDS",
    "LOSS_KINDS",
    "Assignment",
    "IoULoss",
    "Match",
    "WiseIoULoss",
    "aligned_iou",
    "assign_task_aligned",
    "build_info",
    "compat",
    "iou_loss",
    "loss_and_grad",
    "match",
    "match_hungarian",
    "pairwise_iou",
    "patch_model",
    "reference",
    "solve_linear_assignment",
]
