"""What the integrations share: framework selection, target padding and verification."""

import math
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import iou_ext
from iou_ext.integrations._targets import pad_targets
from iou_ext.integrations._verification import verify_criterion
from tests.support import assert_same


@pytest.mark.parametrize("model", [nn.Linear(1, 1), "yolo11n.pt", None], ids=repr)
def test_an_unsupported_model_lists_the_supported_ones(model):
    with pytest.raises(TypeError, match=r"model is a .*ultralytics.*transformers.*torchvision"):
        iou_ext.patch_model(model)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"box_loss": "giou"}, TypeError),
        ({"box_loss": iou_ext.IoULoss}, TypeError),
        ({"box_loss": iou_ext.IoULoss("all")}, ValueError),
        ({"verify": "no"}, TypeError),
    ],
)
def test_invalid_options_are_named(options, error):
    with pytest.raises(error, match=f"^{next(iter(options))} "):
        iou_ext.patch_model(nn.Linear(1, 1), **options)


def test_no_framework_is_imported():
    code = (
        "import sys, iou_ext.integrations.mmdet\n"
        "assert not {'torchvision', 'ultralytics', 'transformers', 'mmdet'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("counts", [(3, 0, 5), (2, 2), (1,)], ids=str)
def test_padding_matches_pad_sequence(device, counts):
    boxes = [torch.rand(count, 4, device=device) + 1 for count in counts]
    labels = [torch.randint(9, (count,), device=device) for count in counts]
    padded = pad_targets(boxes, labels)
    assert_same(padded.boxes, pad_sequence(boxes, batch_first=True))
    assert_same(padded.labels, pad_sequence(labels, batch_first=True))
    assert_same(padded.mask, padded.boxes[..., 0] > 0)


def test_padding_accepts_an_empty_tensor_of_any_shape_and_dtype():
    empty = torch.tensor([])
    padded = pad_targets([empty, torch.ones(2, 4)], [empty, torch.tensor([1, 2])])
    assert_same(padded.labels, torch.tensor([[0, 0], [1, 2]]))
    padded = pad_targets([empty], [empty])
    assert padded.boxes.shape == (1, 1, 4) and not padded.mask.any()


def test_padding_needs_one_label_for_each_box():
    with pytest.raises(ValueError, match=r"labels of image 0 have shape \[3\]; expected \[2\]"):
        pad_targets([torch.ones(2, 4)], [torch.ones(3)])


def compute_noisy_terms(inputs):
    return {"loss": (inputs["x"] * torch.rand(3)).sum(), "count": torch.tensor(3)}


def verify_against(fused):
    inputs = {"x": torch.ones(3), "labels": torch.arange(3)}
    verify_criterion(compute_noisy_terms, fused, inputs, framework="torch", tested_version="0.1")


def test_both_criteria_draw_the_same_random_numbers():
    state = torch.get_rng_state()
    with torch.no_grad():
        verify_against(compute_noisy_terms)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda loss: loss * 1.002, "the term 'loss' is"),
        (lambda loss: loss * math.nan, "the term 'loss' is .*nan"),
        (lambda loss: loss.detach(), "the gradient of the term 'loss' for 'x'"),
        (lambda loss: loss[None], "the term 'loss' has shape"),
        (lambda loss: loss.missing, "raised AttributeError"),
    ],
)
def test_a_mismatch_names_the_term_and_the_versions(edit, message):
    def compute_edited_terms(inputs):
        terms = compute_noisy_terms(inputs)
        return terms | {"loss": edit(terms["loss"])}

    with pytest.raises(RuntimeError, match=f"{message}.*torch 0.1, and 2.*verify=False"):
        verify_against(compute_edited_terms)
