"""match."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torchvision.models.detection._utils import Matcher
from torchvision.models.detection.retinanet import _default_anchorgen
from torchvision.ops import box_iou

import iou_ext
from bench import baselines
from bench.case import Case, Suite, compile_static, make_boxes, require_speedup, require_time_ratio
from bench.torchvision_models import make_anchors

_ANCHOR_COUNT = 120_000


def _make_inputs(target_count: int, on_grid: bool, device: str) -> tuple[Tensor, Tensor]:
    if on_grid:
        anchors = make_anchors(_default_anchorgen(), 8, 1, 800, device)[0][0][:_ANCHOR_COUNT]
    else:
        anchors = make_boxes(_ANCHOR_COUNT, device=device).round()
    return make_boxes(target_count, device=device).round(), anchors


def _run_match(targets: Tensor, anchors: Tensor, has_options: bool = False) -> Tensor:
    return iou_ext.match(
        targets,
        anchors,
        high=0.5,
        low=0.4,
        keep_best=True,
        min_best_iou=0.3 * has_options,
        reassign_best=has_options,
    ).index


def _make_case(target_count: int, on_grid: bool, device: str) -> Case:
    matcher = Matcher(0.5, 0.4, allow_low_quality_matches=True)
    others: dict[str, Callable[..., Tensor]] = {"torchvision": lambda a, b: matcher(box_iou(a, b))}
    bound = 10 if target_count < 300 else 30 if device == "cuda" else 50
    goals = [require_speedup(bound, "torchvision")]
    if device == "cpu":  # on a GPU the compiler's division is approximate, which changes labels
        inner = compile_static(lambda a, b: baselines.match_anchors(a, b, 0.5, 0.4))
        # Transposed outside the compiled code, because inside it the compiler removes the copy.
        others["compiled"] = lambda a, b: inner(a, b.mT.contiguous().mT)
        if target_count >= 300:
            goals.append(require_speedup(8, "compiled"))
    return Case(_make_inputs(target_count, on_grid, device), _run_match, others, goals)


def _make_options_case(target_count: int, on_grid: bool, device: str) -> Case:
    return Case(
        _make_inputs(target_count, on_grid, device),
        partial(_run_match, has_options=True),
        {},
        [require_time_ratio(1.2, "no options")],
        {"no options": _run_match},
    )


def _list_cases(make_case: Callable[[int, bool, str], Case], device: str) -> Suite:
    for target_count in (300, 10):
        for on_grid in (True, False):
            name = f"{target_count}x{_ANCHOR_COUNT} {'grid' if on_grid else 'scattered'}"
            yield name, partial(make_case, target_count, on_grid, device)


def list_match_cases(device: str) -> Suite:
    """match with keep_best, on RetinaNet's anchors and on anchors in no order."""
    return _list_cases(_make_case, device)


def list_option_cases(device: str) -> Suite:
    """match with min_best_iou and reassign_best, against match without them."""
    return _list_cases(_make_options_case, device)


SUITES = {"match": list_match_cases, "match_options": list_option_cases}
