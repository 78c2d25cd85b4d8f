"""The two devices that the checks run on."""

import contextlib
import time
import warnings

import torch

from tests.device import simulated
from tests.helpers import quiet_trainer


class RealGpu:
    device = simulated.CUDA

    @property
    def mixed_precision(self):
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"

    def synchronize(self):
        torch.cuda.synchronize()

    def trainer(self, **arguments):
        return quiet_trainer(accelerator="cuda", devices=1, **arguments)

    @contextlib.contextmanager
    def counting(self):
        """Give a list that, after the block, has an item for each time that the CPU waited for the device."""
        waits = []
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits += [f"{own.filename}:{own.lineno}" for own in caught if "called a synchronizing" in str(own.message)]

    def keep_busy(self):
        """Queue some milliseconds of work, so that the CPU runs ahead of the device."""
        torch.cuda._sleep(20_000_000)


class SimulatedGpu:
    device = simulated.CUDA
    mixed_precision = "32-true"

    def __init__(self, simulator):
        self.simulator = simulator

    def synchronize(self):
        pass

    def trainer(self, **arguments):
        return quiet_trainer(**simulated.trainer_arguments(), **arguments)

    @contextlib.contextmanager
    def counting(self):
        waits, before = [], len(self.simulator.waits)
        yield waits
        waits += self.simulator.waits[before:]

    def keep_busy(self):
        time.sleep(0.001)


@contextlib.contextmanager
def gpu_named(name):
    """Give the "cuda" device or the "simulated" one."""
    if name == "cuda":
        yield RealGpu()
    else:
        with simulated.simulated() as simulator:
            yield SimulatedGpu(simulator)
