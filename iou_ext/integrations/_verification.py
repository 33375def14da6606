"""Compares a framework's criterion with the fused one, so that a patch changes no training."""

import sys
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

type Criterion = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]

_TOLERANCE = 1e-3
_ABSOLUTE_TOLERANCE = 1e-7


def _evaluate_terms(criterion: Criterion, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Every term, followed by its gradient for each floating-point input, keyed by description."""
    copies = {name: tensor.detach().clone() for name, tensor in inputs.items()}
    leaves = {
        name: copy.requires_grad_() for name, copy in copies.items() if copy.is_floating_point()
    }
    device = next(iter(copies.values())).device
    rng_devices = [] if device.type == "cpu" else [device]
    # Both criteria start from the same random state, and the caller's state is restored.
    with (
        torch.random.fork_rng(rng_devices, device_type=device.type if rng_devices else "cuda"),
        torch.autocast(device.type, enabled=False),
    ):
        terms = criterion(copies)
        results = {f"the term {name!r}": term.detach() for name, term in terms.items()}
        for name, term in terms.items():
            if term.requires_grad:
                grads = torch.autograd.grad(
                    term.sum(), [*leaves.values()], retain_graph=True, materialize_grads=True
                )
            else:
                grads = tuple(map(torch.zeros_like, leaves.values()))
            for input_name, grad in zip(leaves, grads, strict=True):
                results[f"the gradient of the term {name!r} for {input_name!r}"] = grad
    return results


def _describe_mismatch(stock: Mapping[str, Tensor], fused: Mapping[str, Tensor]) -> str | None:
    for name in (*stock, *fused):
        if name not in stock or name not in fused:
            return f"{name} exists only in the {'stock' if name in stock else 'fused'} criterion"
    for name, expected in stock.items():
        actual = fused[name]
        if actual.shape != expected.shape:
            return f"{name} has shape {list(expected.shape)}, and {list(actual.shape)} when fused"
        if expected.numel() == 0:
            continue
        expected, actual = (tensor.cpu().double().flatten() for tensor in (expected, actual))
        error = (actual - expected).abs()
        if not error.max() <= _TOLERANCE * expected.abs().max() + _ABSOLUTE_TOLERANCE:
            index = error.argmax()
            return f"{name} is {expected[index]:.6g}, and {actual[index]:.6g} when fused"
    return None


def verify_criterion(
    stock: Criterion,
    fused: Criterion,
    inputs: Mapping[str, Tensor],
    *,
    framework: str,
    tested_version: str,
) -> None:
    """Raises a `RuntimeError` unless the criteria agree in every term and in its gradients.

    It enables gradients, disables autocast and leaves the random state unchanged.

    Args:
        stock: Maps a copy of `inputs` to the framework's loss terms, by name.
        fused: The same for the fused criterion.
        inputs: Synthetic head outputs. Gradients are compared for the floating-point ones.
        framework: The name of the framework's package, which is already imported.
        tested_version: The release of the framework that the fused criterion reproduces.
    """
    cause = None
    with torch.inference_mode(False), torch.enable_grad():
        try:
            expected, actual = _evaluate_terms(stock, inputs), _evaluate_terms(fused, inputs)
        except Exception as error:  # a changed signature or attribute can raise any type
            cause = error
            mismatch: str | None = f"the comparison raised {error!r}"
        else:
            mismatch = _describe_mismatch(expected, actual)
    if mismatch is not None:
        raise RuntimeError(
            f"The model's criterion differs from iou_ext's on a synthetic batch: {mismatch}. "
            f"iou_ext was tested with {framework} {tested_version}, and "
            f"{sys.modules[framework].__version__} is installed: either the framework has changed "
            "or the criterion has been edited. patch_model(model, verify=False) trains with the "
            f"criterion of {framework} {tested_version} regardless."
        ) from cause
