"""What ``cache="auto"`` holds under a simulated limit on memory. Linux only.

python -m benchmarks.memory_budget
"""

import contextlib
import logging
import os
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from lightning_data_kit import DetectionDataModule, toy
from lightning_data_kit.storage import budget

CAP = 2 << 30


def held(owner: int) -> int:
    """Return the bytes in the caches that a process or its workers have open."""
    children = Path(f"/proc/{owner}/task/{owner}/children").read_text().split()
    sizes = {}
    for link in (link for process in (owner, *children) for link in Path(f"/proc/{process}/fd").glob("*")):
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith("/memfd:ldk-cache"):
                sizes[link.stat().st_ino] = link.stat().st_size
    return sum(sizes.values())


def main() -> None:
    """Print the caches' share of the limit in four situations."""
    logging.disable(logging.INFO)
    budget.PREFIX += f"-{os.getpid()}"  # apart from the user's other jobs, which are not under this limit
    owner, taken = os.getpid(), [0]

    def memory() -> SimpleNamespace:
        return SimpleNamespace(available=max(CAP - held(owner) - taken[0], 0))

    def filled(number: int, workers: int = 0) -> DetectionDataModule:
        module = DetectionDataModule(table, val=None, image_size=1024 - number, num_workers=workers, batch_size=2)
        module.kept_loader = module.train_dataloader()
        for _ in module.kept_loader:
            pass
        return module

    def show(what: str) -> None:
        print(f"{what}: {held(owner) >> 20:,} MiB, {held(owner) / CAP:.0%} of the limit")

    with tempfile.TemporaryDirectory() as folder, mock.patch("psutil.virtual_memory", memory):
        table = toy.shapes(folder, 320, 1024)
        modules = [filled(number) for number in range(6)]
        show("six live DataModules")
        taken[0] = CAP * 6 // 10
        time.sleep(0.5)
        show("half a second after the program takes 60% of the limit")
        taken[0] = 0
        for module in modules:
            module.teardown()
        table = toy.shapes(folder, 40, 1024)
        for number in range(6):
            module = filled(number)
        show("a sweep that rebinds one name to six small ones")
        other = filled(6, workers=1)
        module.teardown()
        show("the last of them torn down, beside another with a worker")
        other.teardown()


if __name__ == "__main__":
    main()
