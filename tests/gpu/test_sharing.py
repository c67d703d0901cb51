"""Ranks and a sweep's jobs that share a GPU each plan with their own share of its memory."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fedminimax.data.images.cache import fits
from fedminimax.experiments.sweeps.running import _environments
from tests.support import needs_gpus, torchrun_on_gpus

MB = 1 << 20
# Each rank plans for a GPU of 16 MB. They take it first for the same one, and then for one each.
PLANNING = """
import json, os, sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from fedminimax import Config, InputError
from fedminimax.distributed.connect import connect
from fedminimax.training.build import assemble
from fedminimax.utils.capacity import check_memory

x, y = np.zeros((1536, 1024), np.float32), np.arange(1536) % 2  # 6 MB
torch.cuda.init()
torch.cuda.memory_allocated = lambda device: 0
plans = {}
for case, uuid in {"shared": "one", "own": os.environ["RANK"]}.items():
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(total_memory=16 << 20, uuid=uuid)
    ranks = connect("cuda")
    parts = assemble(Config(dataset=(x, y), model="linear", clients=2, partition="iid", device="cuda"), ranks)
    try:
        refusal = check_memory("it", 10 << 20, "", ranks.device, ranks=2)
    except InputError as error:
        refusal = str(error)
    plans[case] = {
        "streams": parts.task.dataset.train.values.is_cpu,
        "group": parts.engine.group_size(batch_size=4),
        "refusal": refusal,
    }
if ranks.is_leader:
    Path("plans.json").write_text(json.dumps(plans))
"""


@pytest.mark.slow
@needs_gpus(1)
def test_two_ranks_on_one_gpu_each_plan_with_half_of_it():
    Path("planning.py").write_text(PLANNING)
    result = torchrun_on_gpus(2, "planning.py")
    assert result.returncode == 0, result.stderr
    plans = json.loads(Path("plans.json").read_text())
    shared, own = plans["shared"], plans["own"]
    # The data may take half of a rank's share: 4 MB or 8 MB.
    assert (shared["streams"], own["streams"]) == (True, False)
    assert shared["group"] == own["group"] // 2
    assert "for each of 2 ranks" in shared["refusal"]
    assert own["refusal"] is None


@pytest.mark.parametrize(("jobs", "most"), [(2, 8 * MB), (3, 4 * MB), (8, 2 * MB)])
def test_a_sweeps_job_keeps_data_within_half_of_its_share_of_a_gpu(jobs, most, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=16 * MB))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 0)
    for name, value in _environments(jobs, on_processor=False)[0].items():
        monkeypatch.setenv(name, value)
    assert [fits(size, torch.device("cuda", 0)) for size in (most, most + 1)] == [True, False]
