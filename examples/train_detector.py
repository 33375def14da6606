"""Trains torchvision's RetinaNet on generated images: once stock, and once with patch_model."""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchvision import ops
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from tqdm import trange

import iou_ext

CLASS_COUNT = 3
BATCH_SIZE = 2


def build_detector(size: int) -> RetinaNet:
    backbone: Any = nn.Sequential(
        *(ops.Conv2dNormActivation(a, b, stride=2) for a, b in ((3, 16), (16, 32), (32, 32))),
        ops.Conv2dNormActivation(32, 32),
    )
    backbone.out_channels = 32
    anchors = AnchorGenerator(sizes=((16, 24, 36),), aspect_ratios=((0.5, 1.0, 2.0),))
    model = RetinaNet(backbone, CLASS_COUNT, min_size=size, max_size=size, anchor_generator=anchors)
    model.head.regression_head._loss_type = "giou"
    return model


def draw_image(size: int) -> tuple[Tensor, dict[str, Tensor]]:
    """A crowd of rectangles on noise. A rectangle's class is its colour."""
    count = size * size // 2000
    corner = torch.randint(size - 40, (count, 2))
    boxes = torch.cat([corner, corner + torch.randint(12, 40, (count, 2))], -1)
    labels = torch.randint(CLASS_COUNT, (count,))
    image = torch.rand(3, size, size) * 0.2
    for (x1, y1, x2, y2), label in zip(boxes.tolist(), labels.tolist(), strict=True):
        image[label, y1:y2, x1:x2] += 0.6
    return image, {"boxes": boxes.float(), "labels": labels}


class TrainingResult(NamedTuple):
    box_losses: list[float]
    step_seconds: float
    peak_bytes: int


def train_detector(is_patched: bool, step_count: int, size: int) -> TrainingResult:
    torch.manual_seed(0)
    model = build_detector(size)
    if is_patched:
        iou_ext.patch_model(model)  # the only difference between the two runs
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    box_losses, step_times = [], []
    for _ in trange(step_count, desc="iou_ext" if is_patched else "torchvision"):
        images, targets = zip(*(draw_image(size) for _ in range(BATCH_SIZE)), strict=True)
        start = time.perf_counter()
        losses = model(list(images), list(targets))
        optimizer.zero_grad()
        (losses["classification"] + losses["bbox_regression"]).backward()
        optimizer.step()
        step_times.append(time.perf_counter() - start)
        box_losses.append(losses["bbox_regression"].item())
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_bytes *= 1 if sys.platform == "darwin" else 1024
    return TrainingResult(box_losses, statistics.median(step_times), peak_bytes)


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.train_detector", description=__doc__)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--size", type=int, default=640, help="the side of an image, in pixels")
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.size < 64:
        parser.error("--steps must be at least 1, and --size at least 64")

    runs = []
    for is_patched in (False, True):
        # A separate process for each run, so that their peak memory is measured separately.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            future = process.submit(train_detector, is_patched, arguments.steps, arguments.size)
            runs.append(future.result())

    def print_row(name: str, values: list[str]) -> None:
        print(f"{name:34}", *(f"{value:>12}" for value in values))

    print_row("", ["torchvision", "iou_ext"])
    for step in sorted({(arguments.steps - 1) * sixth // 6 for sixth in range(7)}):
        print_row(f"box loss at step {step + 1}", [f"{run.box_losses[step]:.4f}" for run in runs])
    print_row("whole step, ms", [f"{run.step_seconds * 1e3:.0f}" for run in runs])
    print_row("peak memory of the process, MiB", [f"{r.peak_bytes / 2**20:.0f}" for r in runs])


if __name__ == "__main__":
    main()
