"""Draws the two angle conventions, and a box converging under ProbIoU and under the exact IoU."""

import argparse
import math
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Arc
from torch import Tensor

import iou_ext
from examples.box_regression import draw_box

TARGET = torch.tensor([0, 0, 4, 4, 0.0])
START = torch.tensor([1.5, -1, 3, 2.4, 0.6])
STEP_COUNT = 400


def descend(kind: str) -> Tensor:
    """The box at the start and after each step of gradient descent: [STEP_COUNT + 1, 5]."""
    boxes = [START]
    for step in range(STEP_COUNT):
        _, grad = iou_ext.loss_and_grad(boxes[-1], TARGET, kind, fmt="cxcywh_rad")
        boxes.append(boxes[-1] - 0.3 * 0.99**step * grad)
    return torch.stack(boxes)


def format_image_axes(axes: Axes, title: str) -> None:
    axes.set(title=title, xlim=(-4, 4), ylim=(3.5, -3.5), xticks=[], yticks=[], aspect="equal")


def plot_conventions() -> Figure:
    figure = Figure(figsize=(8, 4), layout="constrained")
    titles = '"cxcywh_rad", angle = π/6', '"cxcywhr", angle = 30'
    for axes, title, degrees in zip(figure.subplots(1, 2), titles, (30, -30), strict=True):
        angle = math.radians(degrees)
        draw_box(axes, torch.tensor([0, 0, 5, 2, angle]), "C0", line_width=2)
        w_axis = 3.3 * math.cos(angle), 3.3 * math.sin(angle)
        for label, tip, color in (("x", (3.5, 0), "k"), ("y", (0, 3), "k"), ("w", w_axis, "C3")):
            arrow = {"arrowstyle": "<-", "color": color, "shrinkB": 0}
            axes.annotate(
                label, (0, 0), tip, color=color, ha="center", va="center", arrowprops=arrow
            )
        axes.add_patch(
            Arc((0, 0), 3, 3, theta1=min(0, degrees), theta2=max(0, degrees), color="C3")
        )
        format_image_axes(axes, title)
    return figure


def plot_convergence() -> Figure:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    *panels, curves = figure.subplots(1, 3)
    for index, (kind, name) in enumerate({"probiou": "ProbIoU", "iou": "exact IoU"}.items()):
        boxes = descend(kind)
        draw_box(panels[index], TARGET, "black", line_width=2)
        for box in boxes[:60:6]:
            draw_box(panels[index], box, f"C{index}", alpha=0.35)
        draw_box(panels[index], boxes[-1], f"C{index}", line_width=2)
        format_image_axes(panels[index], f"{name} loss")
        curves.plot(iou_ext.aligned_iou(boxes, TARGET, fmt="cxcywh_rad"), label=f"{name} loss")
    curves.set(xlabel="step", ylabel="IoU with the target")
    curves.grid(alpha=0.3)
    curves.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.rotated_boxes", description=__doc__)
    parser.add_argument("--plots", type=Path, default=Path("docs/images"), metavar="DIRECTORY")
    output_directory = parser.parse_args().plots
    output_directory.mkdir(parents=True, exist_ok=True)
    plot_conventions().savefig(output_directory / "rotated_conventions.png", dpi=90)
    plot_convergence().savefig(output_directory / "rotated_convergence.png", dpi=90)
    print(f"The plots are in {output_directory}")


if __name__ == "__main__":
    main()
