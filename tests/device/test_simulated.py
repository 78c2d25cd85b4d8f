"""The simulated GPU notices what it is there to notice, and ``make gpu`` runs on it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.device.simulated import CUDA, DeviceFault


def on_a_side_stream(waits_first):
    side = torch.cuda.Stream()
    if waits_first:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        return torch.ones(2, device=CUDA)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: x + torch.ones(2), "two devices"),
        (lambda x: torch.cat([x[:1] * 2, torch.ones(2)]), "two devices"),
        (lambda x: np.asarray(x), "cannot become an array"),
        (lambda x: on_a_side_stream(waits_first=True) + 1, "read before"),
        (lambda x: on_a_side_stream(waits_first=False), "still reads"),
        (lambda x: torch.from_numpy(x.cpu().pin_memory().numpy()[1:]).cuda(non_blocking=True), "which pinned block"),
    ],
)
def test_faults_are_raised(gpu, fault, message):
    with pytest.raises(DeviceFault, match=message):
        fault(torch.ones(2, device=CUDA))


@pytest.mark.parametrize(
    ("call", "count"),
    [
        (lambda x: x.cpu(), 1),
        (lambda x: x.sum().item(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x[np.array([0])], 1),
        (lambda x: x.new_tensor([1]), 1),
        (lambda x: torch.ones(2).to(x.device, non_blocking=True), 1),
        (lambda x: torch.ones(2).pin_memory().to(x.device, non_blocking=True) + x, 0),
    ],
)
def test_waits_are_counted(gpu, call, count):
    x = torch.ones(2, device=CUDA)
    with gpu.counting() as waits:
        call(x)
    assert len(waits) == count


def test_make_gpu_says_when_there_is_none(monkeypatch):
    from benchmarks import gpu

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=r"No GPU.*nothing was checked or timed"):
        gpu.main([])


def test_make_gpu_runs_on_the_base_dependencies():
    extras = ["albumentations", "hypothesis", "matplotlib", "pycocotools", "pytest", "sklearn", "timm", "tokenizers"]
    code = f"import sys; sys.modules.update(dict.fromkeys({extras})); from benchmarks import gpu; gpu.main()"
    command = [sys.executable, "-c", code, "--rehearse", "--workers=1", "-k=[instances]"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=280)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("passed  ") == 3 and run.stdout.count("the goal of 95%") == 4 and "fed" in run.stdout
