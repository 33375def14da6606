"""A short form of the detector example."""

import pytest

pytest.importorskip("torchvision")

from examples.train_detector import train_detector

pytestmark = pytest.mark.torch_integration


def test_the_patched_detector_learns_like_the_stock_one():
    stock, fused = (train_detector(is_patched, 160, 128).box_losses for is_patched in (False, True))
    assert fused[:5] == pytest.approx(stock[:5], abs=1e-4)
    assert fused[:60] == pytest.approx(stock[:60], abs=0.03)  # training amplifies rounding
    for curve in (stock, fused):
        assert sum(curve[-20:]) < 0.9 * sum(curve[:20])
