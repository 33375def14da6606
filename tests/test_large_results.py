"""Results large enough that the CPU kernels ask for huge pages."""

import re
from pathlib import Path

import pytest
import torch

import iou_ext
from tests.support import make_boxes

pytestmark = pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no transparent huge pages"
)


def has_huge_page_advice(tensor):
    middle = tensor.data_ptr() + tensor.nbytes // 2
    pattern = r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$"
    mappings = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = (f for start, end, f in mappings if int(start, 16) <= middle < int(end, 16))
    return "hg" in flags.split()


def test_matrix():
    a, b = make_boxes(301), make_boxes(30_001)
    matrix = iou_ext.pairwise_iou(a, b)
    assert has_huge_page_advice(matrix)
    assert torch.equal(matrix, torch.cat([iou_ext.pairwise_iou(rows, b) for rows in a.split(50)]))


def test_gradient():
    pred, target = make_boxes(2, 1001)
    _, grad = iou_ext.loss_and_grad(pred.expand(2100, -1, -1), target, reduction="sum")
    assert has_huge_page_advice(grad)
    assert (grad == iou_ext.loss_and_grad(pred, target, reduction="sum")[1]).all()
