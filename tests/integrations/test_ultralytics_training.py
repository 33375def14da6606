"""`YOLO.train` on a generated data set, with and without the patch."""

import csv
import shutil
import subprocess
import sys

import pytest
import torch

pytest.importorskip("ultralytics")

from PIL import Image, ImageDraw
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.utils.dist import generate_ddp_file

import iou_ext
from iou_ext.integrations.ultralytics.criterion import FusedCriterion

IMAGE_SIZE = 64
EPOCHS = 3


def write_data_set(directory, is_oriented=False):
    generator = torch.Generator().manual_seed(0)
    for subdirectory in ("images", "labels"):
        (directory / subdirectory).mkdir()
    for index in range(4):
        image = Image.effect_mandelbrot((IMAGE_SIZE, IMAGE_SIZE), (-2, -1, index, 1), 20).convert(
            "RGB"
        )
        lines = []
        for label, color in enumerate(("red", "blue")):
            x, y, w, h = (torch.rand(4, generator=generator) * 0.2 + 0.35).tolist()
            left, top, right, bottom = x - w / 2, y - h / 2, x + w / 2, y + h / 2
            corners = [left, top, right, top, right, bottom, left, bottom]
            ImageDraw.Draw(image).polygon([value * IMAGE_SIZE for value in corners], color)
            lines.append(" ".join(map(str, [label, *(corners if is_oriented else (x, y, w, h))])))
        image.save(directory / "images" / f"{index}.png")
        (directory / "labels" / f"{index}.txt").write_text("\n".join(lines))
    path = directory / "data.yaml"
    path.write_text(f"path: {directory}\ntrain: images\nval: images\nnames: [red, blue]\n")
    return path


def make_settings(data, name, **overrides):
    return {
        "data": str(data),
        "project": str(data.parent / "runs"),
        "name": name,
        "epochs": EPOCHS,
        "imgsz": IMAGE_SIZE,
        "batch": 4,
        "workers": 0,
        "device": "cpu",
        "optimizer": "SGD",
        "lr0": 1e-5,  # keeps rounding differences from growing through an untrained network
        "warmup_epochs": 0,
        "amp": False,
        "plots": False,
        **overrides,
    }


def load_model(path):
    """The trainer takes every core, and its threads then spin while other tests run."""
    model = YOLO(path)
    for event in ("on_pretrain_routine_start", "on_val_start"):
        model.add_callback(event, lambda _: torch.set_num_threads(1))
    return model


def read_losses(model):
    with model.trainer.csv.open() as file:
        rows = list(csv.DictReader(file))
    return [{key: float(value) for key, value in row.items() if "loss" in key} for row in rows]


def record_criteria(model):
    """Lists the criterion's type and epoch count, and the EMA's type, at the end of each epoch."""
    records = []

    def record(trainer):
        criterion = trainer.model.criterion
        records.append((type(criterion), criterion.updates, type(trainer.ema.ema.criterion)))

    model.add_callback("on_train_epoch_end", record)
    return records


@pytest.fixture(scope="module", autouse=True)
def _restore_thread_count():
    """The trainer sets it for the whole process."""
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def patched_run(tmp_path_factory):
    data = write_data_set(tmp_path_factory.mktemp("data"))
    model = iou_ext.patch_model(load_model("yolo26n.yaml"))
    records = record_criteria(model)
    checkpoint = data.parent / "first_epoch.pt"
    model.add_callback(
        "on_model_save", lambda trainer: trainer.epoch or shutil.copy(trainer.last, checkpoint)
    )
    model.train(**make_settings(data, "patched", cls_pw=0.5))
    return model, data, records, checkpoint, read_losses(model)


def test_training_and_validation_follow_the_stock_run(patched_run):
    _, data, records, _, losses = patched_run
    stock = load_model("yolo26n.yaml")
    stock.train(**make_settings(data, "stock", cls_pw=0.5))
    assert records == [(FusedCriterion, epoch, FusedCriterion) for epoch in range(EPOCHS)]
    assert {"train/box_loss", "val/l1_loss"} <= set(losses[0])
    for actual, expected in zip(losses, read_losses(stock), strict=True):
        assert actual == pytest.approx(expected, rel=1e-3, abs=2e-5)  # the file has 5 decimals


def test_a_resumed_run_continues_the_schedule(patched_run):
    box_loss = iou_ext.WiseIoULoss()
    model = iou_ext.patch_model(load_model(patched_run[3]), box_loss=box_loss)
    records = record_criteria(model)
    model.train(resume=True)
    assert records == [(FusedCriterion, epoch, FusedCriterion) for epoch in range(1, EPOCHS)]
    assert 1 - 2 * box_loss.momentum < box_loss.mean_iou_loss < 1


def test_saved_files_load_without_iou_ext(patched_run, tmp_path):
    model, _, _, checkpoint, _ = patched_run
    untrained = iou_ext.patch_model(load_model("yolo11n.yaml"))
    untrained.save(tmp_path / "saved.pt")
    assert isinstance(untrained.model.criterion, FusedCriterion)
    script = (
        "import sys; sys.modules['iou_ext'] = None\n"
        "from ultralytics.nn.tasks import torch_safe_load\n"
        "for path in sys.argv[1:]: torch_safe_load(path, safe_only=True)"
    )
    paths = checkpoint, model.trainer.last, tmp_path / "saved.pt"
    subprocess.run([sys.executable, "-c", script, *paths], check=True, cwd=tmp_path)


def test_the_patch_reaches_ddp_workers(tmp_path):
    model = iou_ext.patch_model(load_model("yolo11n.yaml"), box_loss=iou_ext.IoULoss("siou"))
    report = tmp_path / "report.txt"

    def write_report(trainer):
        criterion = trainer.model.criterion
        report.write_text(f"{type(criterion).__name__} {criterion._box_loss.kind}")
        raise SystemExit

    model.add_callback("on_train_batch_end", write_report)
    settings = make_settings(write_data_set(tmp_path), "ddp", model="yolo11n.yaml")
    trainer = DetectionTrainer(overrides=settings, _callbacks=model.callbacks)
    subprocess.run([sys.executable, generate_ddp_file(trainer)], check=True, cwd=tmp_path)
    assert report.read_text() == "FusedCriterion siou"


def test_an_oriented_model_trains_with_the_exact_loss(tmp_path):
    model = iou_ext.patch_model(load_model("yolo11n-obb.yaml"), box_loss=iou_ext.IoULoss("diou"))
    records = record_criteria(model)
    model.train(**make_settings(write_data_set(tmp_path, True), "oriented", epochs=1))
    assert records == [(FusedCriterion, 0, FusedCriterion)]
    (losses,) = read_losses(model)
    assert "val/angle_loss" in losses
    assert all(0 < value < 100 for value in losses.values())
