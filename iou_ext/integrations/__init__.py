"""`patch_model`, which selects the integration of a model's framework without importing any."""

import importlib

from torch import nn

from iou_ext._losses import IoULoss, WiseIoULoss

__all__ = ["patch_model"]

# The key is both a framework's top-level package and the name of its module in this package.
_SUPPORTED_MODELS = {
    "ultralytics": "YOLO v8 to 26, for detection and oriented boxes",
    "transformers": "DETR, Deformable DETR, RT-DETR v1 and v2, D-FINE",
    "torchvision": "RetinaNet, FCOS, Faster R-CNN and its subclasses",
}


def make_unsupported_model_error(model: object) -> TypeError:
    """The error for a model that no integration supports. It lists those that are supported."""
    supported = "; ".join(f"{name} ({models})" for name, models in _SUPPORTED_MODELS.items())
    model_type = type(model)
    return TypeError(
        f"model is a {model_type.__module__}.{model_type.__qualname__}, which patch_model does "
        f"not support; expected a model of {supported}"
    )


def _unwrap_model(model: object) -> object:
    """Removes the wrappers of data parallelism and of `torch.compile`."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrap_model(model.module)
    if isinstance(model, nn.Module) and "_orig_mod" in model._modules:
        return _unwrap_model(model._orig_mod)
    return model


def _check_box_loss(box_loss: object) -> None:
    if not isinstance(box_loss, IoULoss | WiseIoULoss):
        raise TypeError(f"box_loss is {box_loss!r}; expected an IoULoss, a WiseIoULoss or None")
    if box_loss.kind == "all":
        raise ValueError("box_loss has kind='all'; expected a single kind of loss")


def patch_model[Model](
    model: Model, *, box_loss: IoULoss | WiseIoULoss | None = None, verify: bool = True
) -> Model:
    """Makes one model instance train with this library's assigner or matcher and losses.

    Every loss term keeps its name and its value. Nothing global changes, and `state_dict` keeps
    its keys. A second call replaces the first.

    Args:
        model: An ultralytics `YOLO` object or its `nn.Module`; a transformers DETR, Deformable
            DETR, RT-DETR or D-FINE; or a torchvision RetinaNet, FCOS or Faster R-CNN.
        box_loss: An `IoULoss` or `WiseIoULoss` whose kind and options replace the model's
            box-overlap loss. The integration supplies the format, weights and normalizer.
        verify: Compares the stock and the fused criterion on a small synthetic batch before the
            first training step.

    Returns:
        `model`, modified in place.

    Raises:
        TypeError: `model` is not supported.
        ValueError: `box_loss` is given for a model that has no box-overlap loss.
        RuntimeError: The criteria disagree: the framework has changed or has been edited.

    Example:
        >>> from torchvision.models.detection import fcos_resnet50_fpn
        >>> model = patch_model(fcos_resnet50_fpn(weights_backbone=None))
    """
    if box_loss is not None:
        _check_box_loss(box_loss)
    if not isinstance(verify, bool):
        raise TypeError(f"verify is {verify!r}; expected True or False")
    detector = _unwrap_model(model)
    for base in type(detector).__mro__:
        framework = base.__module__.partition(".")[0]
        if framework in _SUPPORTED_MODELS:
            importlib.import_module(f"{__name__}.{framework}").patch(detector, box_loss, verify)
            return model
    raise make_unsupported_model_error(detector)
