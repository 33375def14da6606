"""D-FINE's fused distribution losses against their reference."""

import pytest
import torch

from iou_ext._criteria.distribution_loss import (
    compute_distribution_losses,
    compute_distribution_losses_reference,
)
from tests.support import assert_within, make_leaf


def make_inputs(query_count, bin_count, dtype, device):
    """Layer-major logits that are stored image-major, with a teacher that every layer shares."""
    logits = (4 * torch.randn(2, 3, query_count, 4 * bin_count)).to(device, dtype).transpose(0, 1)
    bin_values = (torch.rand(bin_count) + 0.1).cumsum(0)
    offset = (torch.rand(3, 2, query_count, 4) * 1.4 - 0.2) * bin_values[-1]
    offset[..., 0, :] = bin_values[torch.tensor([0, 1, -2, -1])]
    weight = torch.rand(3, 2, query_count, 2)
    weight[0, ..., 0] *= torch.rand(2, query_count) < 0.1
    return logits, logits[-1], offset.to(device), weight.to(device), bin_values.to(device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("query_count", "bin_count"), [(1, 2), (37, 33), (16, 7)])
def test_equals_reference(query_count, bin_count, dtype, kernel_device):
    logits, *constants = make_inputs(query_count, bin_count, dtype, kernel_device)
    logits, exact_logits = make_leaf(logits), make_leaf(logits.double())
    actual = compute_distribution_losses(logits, *constants, temperature=5.0)
    expected = compute_distribution_losses_reference(exact_logits, *constants, 5.0)
    grad_output = torch.randn(actual.shape).to(actual)
    actual.backward(grad_output)
    expected.backward(grad_output.double())

    precision = 1e-13 if dtype == torch.float64 else 3e-6
    assert_within(actual, expected, precision * expected.cpu().clamp(min=1))
    rounding = torch.finfo(dtype).eps * exact_logits.grad.abs().cpu()
    assert_within(logits.grad, exact_logits.grad, precision + rounding)
    assert (actual[-1, ..., 1] == 0).all()  # the teacher's own layer


def test_nan_stays_in_its_query(kernel_device):
    logits, *constants = make_inputs(20, 9, torch.float32, kernel_device)
    logits[1, 0, 5, 11] = torch.nan
    logits = make_leaf(logits)
    losses = compute_distribution_losses(logits, *constants, temperature=2.0)
    losses.sum().backward()
    for tensor in (losses, logits.grad):
        assert tensor.isnan().any(-1).nonzero().tolist() == [[1, 0, 5]]
