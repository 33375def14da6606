"""Small DETR-family models built from configurations, and their comparison with a patched copy."""

import copy

import torch
import transformers

import iou_ext
from tests.support import assert_within

FAMILIES = ("Detr", "DeformableDetr", "RTDetr", "RTDetrV2", "DFine")
CLASS_COUNT = 5
QUERY_COUNT = 12


def make_config(family, **overrides):
    settings = {
        "backbone_config": transformers.ResNetConfig(
            embedding_size=8,
            hidden_sizes=[8, 8, 8],
            depths=[1, 1, 1],
            layer_type="basic",
            out_indices=[2, 3],
        ),
        "num_labels": CLASS_COUNT,
        "num_queries": QUERY_COUNT,
        "d_model": 32,
        "encoder_layers": 1,
        "decoder_layers": 3,
        "encoder_ffn_dim": 16,
        "decoder_ffn_dim": 16,
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 2,
        "auxiliary_loss": True,
    }
    if family != "Detr":
        settings["num_feature_levels"] = 2
    if family not in ("Detr", "DeformableDetr"):
        settings |= {
            "encoder_hidden_dim": 32,
            "encoder_in_channels": [8, 8],
            "feat_strides": [8, 16],
            "encode_proj_layers": [1],
            "decoder_in_channels": [32, 32],
            "num_denoising": 10,
        }
    if family == "RTDetrV2":
        settings["decoder_n_levels"] = 2
    return getattr(transformers, f"{family}Config")(**settings | overrides)


def make_model(family, **overrides):
    model = getattr(transformers, f"{family}ForObjectDetection")(make_config(family, **overrides))
    with torch.no_grad():  # heads that start at zero predict identical boxes, which tie
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def make_labels(target_counts, device="cpu"):
    return [
        {
            "class_labels": torch.randint(CLASS_COUNT, (count,)).to(device),
            "boxes": (torch.rand(count, 4) * 0.4 + torch.tensor([0.3, 0.3, 0.05, 0.05])).to(device),
        }
        for count in target_counts
    ]


def make_batch(target_counts=(4, 0, 2), device="cpu"):
    images = torch.randn(len(target_counts), 3, 64, 64).to(device)
    return {"pixel_values": images, "labels": make_labels(target_counts, device)}


def run_step(model, batch):
    """Returns the model's output and the gradients of its parameters."""
    torch.manual_seed(1)  # dropout and denoising noise
    model.zero_grad()
    output = model(**batch)
    output.loss.backward()
    return output, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_step(actual_step, expected_step):
    (actual, actual_grads), (expected, expected_grads) = actual_step, expected_step
    assert list(actual.loss_dict) == list(expected.loss_dict)
    for name, term in expected.loss_dict.items():
        assert actual.loss_dict[name].requires_grad == term.requires_grad, name
        torch.testing.assert_close(actual.loss_dict[name], term, rtol=1e-4, atol=1e-6, msg=name)
    torch.testing.assert_close(actual.loss, expected.loss, rtol=1e-5, atol=0)

    assert actual_grads.keys() == expected_grads.keys()
    # A bias that a normalization or a softmax cancels has a gradient of rounding errors alone.
    noise = 1e-3 * max(grad.abs().max() for grad in expected_grads.values())
    for name, grad in expected_grads.items():
        scale = torch.maximum(grad.abs().max(), noise).cpu()
        assert_within(actual_grads[name], grad, 1e-3 * scale)


def check_patched_copy(stock, batch):
    patched = iou_ext.patch_model(copy.deepcopy(stock))
    actual, expected = run_step(patched, batch), run_step(stock, batch)
    assert_same_step(actual, expected)
    torch.testing.assert_close(actual[0].auxiliary_outputs, expected[0].auxiliary_outputs)
