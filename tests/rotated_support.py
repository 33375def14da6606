"""Seeded pairs of rotated boxes, and their IoU from Shapely."""

import math

import torch

ROTATED_FORMATS = ("cxcywh_rad", "cxcywhr")


def convert_angle(boxes, fmt):
    """From "cxcywh_rad" to `fmt`."""
    if fmt == "cxcywh_rad":
        return boxes
    return torch.cat([boxes[..., :4], -boxes[..., 4:].rad2deg()], -1)


def make_rotated_boxes(*shape, fmt="cxcywh_rad", dtype=torch.float32, device="cpu"):
    """Aspect ratios up to 11; about half of the pairs overlap."""
    span = torch.tensor([50, 50, 50, 50, 2 * math.pi], dtype=torch.float64)
    start = torch.tensor([0, 0, 5, 5, -math.pi], dtype=torch.float64)
    boxes = torch.rand(*shape, 5, dtype=torch.float64) * span + start
    return convert_angle(boxes, fmt).to(dtype).to(device)


def make_grid_boxes(*shape, smallest_side=-1):
    """In "cxcywhr": small integers and multiples of 45 degrees, so that edges coincide exactly."""
    centre = torch.randint(0, 4, (*shape, 2))
    size = torch.randint(smallest_side, 5, (*shape, 2))
    return torch.cat([centre, size, 45 * torch.randint(-4, 5, (*shape, 1))], -1).double()


def shift_along_axes(boxes, u, v):
    cos, sin = boxes[:, 4].cos(), boxes[:, 4].sin()
    shifted = boxes.clone()
    shifted[:, :2] += torch.stack([u * cos - v * sin, u * sin + v * cos], -1)
    return shifted


def make_hard_pairs(case, count, fmt="cxcywh_rad"):
    """[2, count, 5] in float64."""
    a, b = make_rotated_boxes(2, count, dtype=torch.float64)
    uniform = torch.rand(count, dtype=torch.float64) * 2 - 1
    noise = torch.randn_like(a) * 10 ** (-7 * torch.rand(count, 1, dtype=torch.float64))
    match case:
        case "generic":
            pass
        case "nearly_identical":
            b = a + noise * (torch.rand(count, 5) < 0.6)
        case "touching":
            b[:, :2], b[:, 4] = a[:, :2], a[:, 4]
            b = shift_along_axes(b, (a[:, 2] + b[:, 2]) / 2, uniform * a[:, 3])
        case "collinear":
            b = shift_along_axes(a, uniform * a[:, 2], 0)
        case "nested":
            b[:, :2], b[:, 2:4] = a[:, :2], b[:, 2:4] / 20
        case "thin":
            a[:, 3] = a[:, 2] * 10 ** (-2.5 - 1.5 * uniform)
            b = a + noise * torch.stack([a[:, 3]] * 4 + [a[:, 3] / a[:, 2]], -1) / 8
        case "quarter_turn":
            b = a[:, [0, 1, 3, 2, 4]]
            b[:, 4] += math.pi / 2
        case "large_angles":
            a[:, 4] *= 1e5
            b[:, 4] *= 1e3
        case "normalized":
            a[:, :4] = a[:, :4] / 3e4 + torch.tensor([0.5, 0.5, 0, 0])
            b[:, :4] = b[:, :4] / 3e4 + torch.tensor([0.5, 0.5, 0, 0])
        case "distant_origin":
            a[:, :2] += 3e6
            b[:, :2] += 3e6
        case _:
            raise ValueError(case)
    return convert_angle(torch.stack([a, b]), fmt)


HARD_CASES = (
    "generic",
    "nearly_identical",
    "touching",
    "collinear",
    "nested",
    "thin",
    "quarter_turn",
    "large_angles",
    "normalized",
    "distant_origin",
)


def compute_corners(boxes, fmt):
    """[..., 4, 2] in float64."""
    x, y, w, h, angle = boxes.detach().cpu().double()[..., None].unbind(-2)
    angle = angle if fmt == "cxcywh_rad" else -angle.fmod(360).deg2rad()
    u, v = w * torch.tensor([1, 1, -1, -1]) / 2, h * torch.tensor([-1, 1, 1, -1]) / 2
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([x + u * cos - v * sin, y + u * sin + v * cos], -1)


def get_aspect_ratio(pairs):
    sides = pairs[..., 2:4].double().cpu()
    return (sides.amax(-1) / sides.amin(-1)).amax(0)
