"""The distance head's kernels against their references, whose gradients come from autograd."""

import math

import pytest
import torch

from iou_ext._criteria import distance_head


def make_inputs(bin_count, is_oriented, anchor_count, dtype, device):
    """The arguments of `decode_boxes`, and an assignment of about a third of the anchors."""
    logits = (torch.randn(2, 4 * bin_count, anchor_count) * 3).to(device, dtype)
    angle = (torch.randn(2, 1, anchor_count) * 3).to(device, dtype) if is_oriented else None
    points = torch.rand(anchor_count, 2, device=device) * 60
    strides = 2.0 ** torch.randint(1, 4, (anchor_count,), device=device)
    targets = torch.rand(6, 4 + is_oriented, device=device) * 30 + 1
    if not is_oriented:
        targets[:, 2:] += 31
    index = torch.randint(-12, 6, (2, anchor_count), device=device).clamp(min=-1)
    index[:, 32:64] = -1  # whole vectors of background
    score = torch.rand(2, anchor_count, device=device)
    return (logits, angle, points, strides), (targets, index, score)


def compute_terms_and_grads(compute_terms, head, assignment, side_padding):
    head = [
        t.detach().requires_grad_() if t is not None and i < 2 else t for i, t in enumerate(head)
    ]
    decoded = distance_head.decode_boxes_reference(*head)
    terms = compute_terms(*head, decoded, *assignment, 640.0, 480.0, side_padding)
    generator = torch.Generator().manual_seed(0)
    total = sum(
        (term * torch.randn(term.shape, generator=generator).to(term)).sum() for term in terms
    )
    return terms, torch.autograd.grad(total, [t for t in head[:2] if t is not None])


def check_against_reference(head, assignment, side_padding=0.0):
    dtype = head[0].dtype
    tolerance = 1e-10 if dtype == torch.float64 else 2e-4
    wide_head = [None if tensor is None else tensor.double() for tensor in head]
    decoded = distance_head.decode_boxes(*head)
    assert decoded.dtype == torch.promote_types(dtype, torch.float32)
    options = {"atol": tolerance, "equal_nan": True, "check_dtype": False}
    expected = distance_head.decode_boxes_reference(*wide_head)
    torch.testing.assert_close(decoded, expected, rtol=tolerance, **options)

    terms, grads = compute_terms_and_grads(
        distance_head.compute_regression_terms, head, assignment, side_padding
    )
    expected_terms, expected_grads = compute_terms_and_grads(
        distance_head.compute_regression_terms_reference, wide_head, assignment, side_padding
    )
    torch.testing.assert_close(terms, expected_terms, rtol=tolerance, **options)
    assert all(grad.dtype == dtype for grad in grads)
    rounding = torch.finfo(dtype).eps
    torch.testing.assert_close(grads, expected_grads, rtol=tolerance + rounding, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("is_oriented", "side_padding"), [(False, 0.12), (True, 0.0), (True, 0.12)]
)
@pytest.mark.parametrize("bin_count", [1, 5, 16])
def test_values_and_gradients(bin_count, is_oriented, side_padding, dtype, kernel_device):
    check_against_reference(
        *make_inputs(bin_count, is_oriented, 99, dtype, kernel_device), side_padding
    )


@pytest.mark.parametrize("anchor_count", [0, 1, 16, 1030])
def test_sizes_and_channel_last_logits(anchor_count, kernel_device):
    (logits, *rest), assignment = make_inputs(3, True, anchor_count, torch.float32, kernel_device)
    check_against_reference((logits.mT.contiguous().mT, *rest), assignment)


def test_an_index_without_a_target_is_background(kernel_device):
    head, (targets, index, score) = make_inputs(4, False, 40, torch.float32, kernel_device)
    for target_count in (0, 3):
        check_against_reference(head, (targets[:target_count], index, score))


@pytest.mark.parametrize("is_oriented", [False, True])
def test_a_bin_of_zero_probability_keeps_the_background_finite(is_oriented, kernel_device):
    head, assignment = make_inputs(4, is_oriented, 40, torch.float32, kernel_device)
    head[0][:, 1][assignment[1] < 0] = -math.inf
    check_against_reference(head, assignment)
