"""Files that users stored with release 0.1.0 (commit d7f25e2) load and give the same results."""

import pickle
from pathlib import Path

import pytest
import torch

import iou_ext
from tests.support import assert_within

STORED = Path(__file__).parent / "stored"


@pytest.fixture(scope="module")
def expected():
    return torch.load(STORED / "expected.pt")


def test_pickled_module(expected):
    criterion = torch.load(STORED / "criterion.pt", weights_only=False)
    assert repr(criterion) == "IoULoss(kind='diou', fmt='cxcywh', reduction='sum')"
    torch.testing.assert_close(criterion(*expected["inputs"][:2]), expected["criterion"])


@pytest.mark.skipif(torch.__version__ < "2.16", reason="the program was exported with torch 2.16")
def test_exported_program(expected):
    results = torch.export.load(STORED / "exported.pt2").module()(*expected["inputs"])
    for actual, stored in zip(results, expected["exported"], strict=True):
        assert actual.dtype == stored.dtype
        assert_within(actual, stored, 1e-6 * stored.abs().max().item())


@pytest.mark.parametrize("name", ["IoULoss", "WiseIoULoss"])
def test_new_pickles_name_the_stable_module_path(name):
    pickled = pickle.dumps(getattr(iou_ext, name), protocol=0)
    assert pickled.startswith(f"ciou_ext._losses\n{name}\n".encode())
