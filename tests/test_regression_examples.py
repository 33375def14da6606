"""Short forms of the examples that move free boxes by gradient descent."""

import pytest

import iou_ext
from examples import box_regression, rotated_boxes

pytestmark = pytest.mark.torch_integration


def test_box_regression(tmp_path):
    assert {*box_regression.NAMES, "probiou"} == set(iou_ext.LOSS_KINDS)
    errors = {
        kind: box_regression.compute_errors_by_step(10, kind) for kind in box_regression.NAMES
    }
    remaining = {kind: curve[-1] / curve[0] for kind, curve in errors.items()}
    for kind in ("iou", "log_iou"):  # they cannot move a box that misses its target
        assert remaining.pop(kind) > 0.5
    assert max(remaining.values()) < 0.02
    box_regression.plot_errors(errors).savefig(tmp_path / "errors.png")
    box_regression.plot_paths().savefig(tmp_path / "paths.png")


def test_only_the_exact_loss_aligns_a_box_with_a_square(tmp_path):
    def compute_final_iou(kind):
        box = rotated_boxes.descend(kind)[-1]
        return iou_ext.aligned_iou(box, rotated_boxes.TARGET, fmt="cxcywh_rad")

    assert compute_final_iou("iou") > 0.99
    assert compute_final_iou("probiou") < 0.8
    rotated_boxes.plot_conventions().savefig(tmp_path / "conventions.png")
    rotated_boxes.plot_convergence().savefig(tmp_path / "convergence.png")
