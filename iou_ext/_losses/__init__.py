"""Row-wise losses and similarities. Pickles name the modules here: `iou_ext._losses.IoULoss`."""

from iou_ext._losses.functions import aligned_iou, iou_loss, loss_and_grad
from iou_ext._losses.modules import IoULoss, WiseIoULoss, apply_box_loss

__all__ = ["IoULoss", "WiseIoULoss", "aligned_iou", "apply_box_loss", "iou_loss", "loss_and_grad"]
