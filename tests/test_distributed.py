"""DistributedDataParallel in two processes, one of which has no boxes."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist

import iou_ext
from tests.support import assert_within, make_boxes

pytestmark = pytest.mark.torch_integration


def make_head(device):
    torch.manual_seed(1)
    return torch.nn.Linear(4, 4).to(device)


def train_one_rank(rank, directory, features, target, device):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    limit = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{directory}/store", limit, world_size=2, rank=rank)
    head = torch.nn.parallel.DistributedDataParallel(make_head(device))
    features, target = (t[: 0 if rank else None].to(device) for t in (features, target))
    for _ in range(2):  # a second step raises if the first left a parameter out of the graph
        head.zero_grad()
        count = torch.tensor(len(target), device=device)
        dist.all_reduce(count)
        loss = iou_ext.iou_loss(features + head(features), target, normalizer=count / 2)
        loss.backward()
    torch.save(head.module.weight.grad, directory / f"{rank}.pt")
    dist.destroy_process_group()


def test_gradients_equal_those_of_one_process(device, tmp_path):
    features, target = make_boxes(2, 50)
    torch.multiprocessing.spawn(train_one_rank, (tmp_path, features, target, device), nprocs=2)
    head = make_head("cpu")
    iou_ext.iou_loss(features + head(features), target).backward()
    for rank in range(2):
        assert_within(torch.load(tmp_path / f"{rank}.pt"), head.weight.grad, 1e-6)
