"""Trains one step through `patch_model` with the installed package. Run it outside the checkout."""

from pathlib import Path

import torch
from torchvision.models.detection import retinanet_resnet50_fpn

import iou_ext


def main() -> None:
    if Path(__file__).resolve().parents[1] in Path(iou_ext.__file__).resolve().parents:
        raise SystemExit(f"{iou_ext.__file__} is the checkout, not an installed package")
    model = retinanet_resnet50_fpn(weights_backbone=None, num_classes=3, min_size=64, max_size=64)
    images = [torch.rand(3, 64, 64)]
    targets = [{"boxes": torch.tensor([[8.0, 8, 40, 48]]), "labels": torch.tensor([1])}]
    expected = model(images, targets)
    actual = iou_ext.patch_model(model)(images, targets)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)
    torch.autograd.backward(list(actual.values()))
    print(f"patch_model works from {Path(iou_ext.__file__).parent}")


if __name__ == "__main__":
    main()
