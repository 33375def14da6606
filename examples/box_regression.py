"""The box-regression experiment of Zheng et al. 2020 (Distance-IoU Loss), for each kind of loss."""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor
from tqdm import tqdm

import iou_ext

RATIOS = (1 / 4, 1 / 3, 1 / 2, 1, 2, 3, 4)
AREAS = (0.5, 0.67, 0.75, 1, 1.33, 1.5, 2)
LEARNING_RATES = [0.1] * 160 + [0.01] * 20 + [0.001] * 20
NAMES = {
    **{kind: kind[:-3].upper() + "IoU" for kind in (*iou_ext.KINDS, "siou", "wiou", "mpdiou")},
    "log_iou": "log IoU",
    "nwd": "NWD",
}
# The diagonal of the square that holds the anchors' centres, and the targets' mean side.
SCALES = {"mpdiou": 6 * 2**0.5, "nwd": 1.0}


def make_sizes(areas: tuple[float, ...]) -> Tensor:
    return torch.tensor([[(a * r) ** 0.5, (a / r) ** 0.5] for a in areas for r in RATIOS])


def make_boxes(centre_count: int) -> tuple[Tensor, Tensor]:
    """cxcywh anchors [7, 49 * centre_count, 4], uniform over a disc, and targets [7, 1, 4]."""
    radius, turn = torch.rand(2, centre_count, generator=torch.Generator().manual_seed(0))
    points = 10 + torch.view_as_real(torch.polar(3 * radius.sqrt(), 2 * math.pi * turn))
    anchors = torch.cat(torch.broadcast_tensors(points[:, None], make_sizes(AREAS)), -1).flatten(
        0, 1
    )
    targets = torch.cat([torch.full((len(RATIOS), 2), 10.0), make_sizes((1,))], -1)
    return anchors.expand(len(RATIOS), -1, -1), targets[:, None]


def descend(anchors: Tensor, targets: Tensor, kind: str) -> Iterator[Tensor]:
    """Yields the boxes at the start and after each step. They change in place."""
    boxes = anchors.clone()
    yield boxes
    for rate in LEARNING_RATES:
        step = 2 - iou_ext.aligned_iou(boxes, targets, fmt="cxcywh")
        _, grad = iou_ext.loss_and_grad(
            boxes, targets, kind, fmt="cxcywh", weight=step, reduction="sum", scale=SCALES.get(kind)
        )
        yield boxes.sub_(grad, alpha=rate)


def compute_errors_by_step(centre_count: int, kind: str) -> list[float]:
    """The L1 error, summed over all pairs."""
    errors = torch.zeros(len(LEARNING_RATES) + 1, dtype=torch.float64)
    # One target at a time, so that its boxes stay in the processor's cache.
    pairs = list(zip(*make_boxes(centre_count), strict=True))
    for anchors, target in tqdm(pairs, desc=NAMES[kind], leave=False):
        for step, boxes in enumerate(descend(anchors, target, kind)):
            errors[step] += (boxes - target).abs_().sum()
    return errors.tolist()


def plot_errors(errors: dict[str, list[float]]) -> Figure:
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots()
    for kind, curve in errors.items():
        axes.semilogy(curve, label=NAMES[kind])
    axes.set(xlabel="step", ylabel="summed L1 error")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    return figure


def draw_box(axes: Axes, box: Tensor, color: str, alpha: float = 1, line_width: float = 1) -> None:
    """`box` is in "cxcywh" or "cxcywh_rad"."""
    x, y, w, h, *angle = box.tolist()
    rectangle = Rectangle(
        (x - w / 2, y - h / 2), w, h, angle=math.degrees(sum(angle)), rotation_point="center"
    )
    rectangle.set(fill=False, color=color, alpha=alpha, linewidth=line_width)
    axes.add_patch(rectangle)


def plot_paths() -> Figure:
    target = torch.tensor([10, 10, 2**0.5, 0.5**0.5])
    starts = torch.tensor([[8.3, 11.6, 0.6, 1.2], [12, 10.1, 0.5, 1.5], [9.6, 9.3, 1.3, 1.3]])
    figure = Figure(figsize=(12, 5.2), layout="constrained")
    for axes, kind in zip(figure.subplots(2, len(NAMES) // 2).flat, NAMES, strict=True):
        for step, boxes in enumerate(descend(starts, target, kind)):
            for index, box in enumerate(boxes if step % 20 == 0 else []):
                draw_box(axes, box, f"C{index}", alpha=1 if step == 0 else 0.35)
        draw_box(axes, target, "black", line_width=2)
        axes.set(title=NAMES[kind], xlim=(7.5, 12.7), ylim=(8, 12.8), xticks=[], yticks=[])
        axes.set_aspect("equal")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.box_regression", description=__doc__)
    parser.add_argument("--centres", type=int, default=5000)
    parser.add_argument("--plots", type=Path, default=Path("docs/images"), metavar="DIRECTORY")
    arguments = parser.parse_args()

    errors = {kind: compute_errors_by_step(arguments.centres, kind) for kind in NAMES}
    print(f"Summed L1 error of {arguments.centres * len(AREAS) * len(RATIOS) ** 2:,} pairs")
    printed_steps = (0, 40, 80, 160, 200)
    print("step   ", *(f"{step:>11}" for step in printed_steps))
    for kind, curve in errors.items():
        print(f"{NAMES[kind]:7}", *(f"{curve[step]:11,.0f}" for step in printed_steps))
    arguments.plots.mkdir(parents=True, exist_ok=True)
    plot_errors(errors).savefig(arguments.plots / "regression_error.png", dpi=110)
    plot_paths().savefig(arguments.plots / "regression_paths.png", dpi=90)
    print(f"The plots are in {arguments.plots}")


if __name__ == "__main__":
    main()
