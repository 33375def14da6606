"""Seeded boxes, and element-by-element comparison with the float64 reference."""

import contextlib

import torch

import iou_ext
from iou_ext import reference

FORMATS = ("xyxy", "xywh", "cxcywh", "ltrb")


def convert_format(corners, fmt):
    low, high = corners[..., :2], corners[..., 2:]
    halves = {
        "xyxy": (low, high),
        "xywh": (low, high - low),
        "cxcywh": ((low + high) / 2, high - low),
        "ltrb": (-low, high),
    }
    return torch.cat(halves[fmt], -1)


def make_boxes(*shape, fmt="xyxy", dtype=torch.float32, device="cpu"):
    """Non-inverted boxes, about half of whose pairs overlap."""
    low = torch.rand(*shape, 2, dtype=torch.float64) * 50
    size = torch.rand(*shape, 2, dtype=torch.float64) * 50 + 1
    return convert_format(torch.cat([low, low + size], -1), fmt).to(dtype).to(device)


def make_degenerate_boxes(*shape, fmt="xyxy", dtype=torch.float32, device="cpu"):
    """Boxes on a coarse grid: inverted, flat, touching and sharing edges, all exactly."""
    return convert_format(torch.randint(-3, 4, (*shape, 4)).double(), fmt).to(dtype).to(device)


def make_mixed_boxes(*shape, **options):
    is_degenerate = (torch.rand(*shape, 1) < 0.1).to(options.get("device", "cpu"))
    return torch.where(
        is_degenerate, make_degenerate_boxes(*shape, **options), make_boxes(*shape, **options)
    )


def make_leaf(tensor):
    return tensor.detach().requires_grad_(tensor.is_floating_point())


def compute_value_and_grads(function, a, b, *args, grad_output=None, **options):
    a, b = make_leaf(a), make_leaf(b)
    value = function(a, b, *args, **options)
    grad_output = torch.ones_like(value) if grad_output is None else grad_output.to(value)
    expected_value = [t for t in (a, b) if t.requires_grad]
    grads = list(torch.autograd.grad(value, expected_value, grad_output)) if expected_value else []
    return value.detach(), *(grads.pop(0) if t.requires_grad else None for t in (a, b))


def get_shorter_hull_side(a, b, fmt):
    def corners(boxes):
        first, second = boxes.double().cpu().split(2, -1)
        edges = {
            "xyxy": (first, second),
            "xywh": (first, first + second),
            "cxcywh": (first - second / 2, first + second / 2),
            "ltrb": (-first, second),
        }
        return list(edges[fmt])

    edges = torch.stack(torch.broadcast_tensors(*corners(a), *corners(b)))
    sides = edges.amax(0) - edges.amin(0)
    return sides.where(sides > 0, torch.inf).amin(-1, keepdim=True)


def assert_within(actual, expected, tolerance):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    wrong = ~(
        ((actual - expected).abs() <= tolerance)
        | (actual == expected)
        | (actual.isnan() & expected.isnan())
    )
    assert not wrong.any(), (
        f"at {wrong.nonzero()[0].tolist()}: {actual[wrong][0]} != {expected[wrong][0]}"
    )


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    assert_within(actual, expected, 0)


def assert_grad_close(actual, expected, floor, precision=1.0):
    """The documented bound, in which `floor` is 1 / the hull's shorter side; then one rounding."""
    tolerance = precision * (1e-4 * expected.abs().amax(-1, keepdim=True) + 1e-5 * floor)
    if actual.dtype.itemsize == 2:
        info = torch.finfo(actual.dtype)
        tolerance = tolerance + info.eps / 2 * expected.abs().clamp(min=info.tiny)
    assert_within(actual, expected, tolerance)


def check_against_reference(name, a, b, kind, **options):
    """Compares a fused function with its reference, under a random grad_output."""
    fused, reference_function = getattr(iou_ext, name), getattr(reference, name)
    wide = torch.float64 in (a.dtype, b.dtype)
    precision = 1e-8 if wide else 1.0
    reference_options = {k: v.cpu() if torch.is_tensor(v) else v for k, v in options.items()}
    plain = fused(a, b, kind, **options)
    grad_output = torch.rand(plain.shape) * 2 - 1
    actual = compute_value_and_grads(fused, a, b, kind, grad_output=grad_output, **options)
    expected = compute_value_and_grads(
        reference_function,
        a.cpu().double(),
        b.cpu().double(),
        kind,
        grad_output=grad_output,
        **reference_options,
    )
    assert actual[0].dtype == (torch.float64 if wide else torch.float32)
    assert actual[0].device == a.device
    assert_same(plain, actual[0])
    summed = options.get("reduction") == "sum" or "normalizer" in options
    assert_within(
        actual[0], expected[0], precision * 5e-6 * (expected[0].abs().clamp(min=1) if summed else 1)
    )

    fmt = options.get("fmt", "xyxy")
    if name == "pairwise_iou":
        floor = 1 / get_shorter_hull_side(a[..., :, None, :], b[..., None, :, :], fmt)
        floors = floor.sum(-2), floor.sum(-3)
    else:
        floor = (1 / get_shorter_hull_side(a, b, fmt)).nan_to_num(0)
        if name == "iou_loss" and options.get("reduction", "mean") == "mean" and not summed:
            floor = floor / floor.numel()
        floors = floor, floor
    for boxes, grad, expected_grad, floor in zip(
        (a, b), actual[1:], expected[1:], floors, strict=True
    ):
        if grad is not None:
            assert grad.dtype == boxes.dtype
            floor = floor.sum_to_size(*boxes.shape[:-1], 1)
            assert_grad_close(
                grad, expected_grad, floor, 1.0 if grad.dtype.itemsize < 8 else precision
            )


@contextlib.contextmanager
def forbid_host_sync():
    """Makes each of torch's operators raise if it synchronizes with a GPU."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def run_with_thread_counts(function, thread_counts):
    """The result of `function()` for each count. It restores torch's thread count."""
    original_count, results = torch.get_num_threads(), []
    try:
        for thread_count in thread_counts:
            torch.set_num_threads(thread_count)
            results.append(function())
    finally:
        torch.set_num_threads(original_count)
    return results
