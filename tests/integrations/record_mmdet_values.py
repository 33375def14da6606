"""Records the results of mmdetection's own classes in `mmdet_values.json`.

It needs `onedl-mmdetection`, but not mmcv's compiled operators:

    python -m tests.integrations.record_mmdet_values
"""

import json
import sys
from importlib.metadata import version
from unittest.mock import MagicMock

import torch

from tests.integrations.mmdet_cases import (
    ASSIGNER_CASES,
    LOSS_CASES,
    OVERLAP_CASES,
    VALUES_PATH,
    evaluate_loss,
    evaluate_overlaps,
    make_assigner_boxes,
)


def format_values(tensor):
    values = tensor.flatten().tolist()
    return [float(f"{value:.7g}") for value in values] if tensor.is_floating_point() else values


def check_registration_recipe():
    """Runs the one recipe of docs/switching.md that needs mmdetection itself."""
    from mmdet.registry import MODELS

    from iou_ext.integrations import mmdet as fused
    from tests.test_switching import RECIPES

    exec(RECIPES["mmdetection's losses"][1], {})
    for name in ("IoULoss", "GIoULoss", "DIoULoss", "CIoULoss"):
        assert type(MODELS.build({"type": name, "loss_weight": 2.0})) is getattr(fused, name)


def main():
    sys.modules["mmcv._ext"] = MagicMock()
    from mmdet.models import losses
    from mmdet.models.task_modules import MaxIoUAssigner
    from mmdet.structures.bbox import bbox_overlaps
    from mmengine.structures import InstanceData

    results = {name: evaluate_loss(losses, name) for name in LOSS_CASES}
    results |= {name: evaluate_overlaps(bbox_overlaps, name) for name in OVERLAP_CASES}
    targets, anchors, crowds = make_assigner_boxes()
    for name, options in ASSIGNER_CASES.items():
        assigner = MaxIoUAssigner(**options, iou_calculator={"type": "mmdet.BboxOverlaps2D"})
        result = assigner.assign(
            InstanceData(priors=anchors),
            InstanceData(bboxes=targets, labels=torch.zeros(len(targets), dtype=torch.int64)),
            InstanceData(bboxes=crowds),
        )
        results[name] = [result.gt_inds]
    records = {"version": f"onedl-mmdetection {version('onedl-mmdetection')}"}
    records |= {name: [*map(format_values, tensors)] for name, tensors in results.items()}
    lines = (f"{json.dumps(name)}: {json.dumps(record)}" for name, record in records.items())
    VALUES_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    check_registration_recipe()


if __name__ == "__main__":
    main()
