"""Where a loader runs: its rank, its device, and its share of the machine's CPUs."""

import multiprocessing
import os
from dataclasses import dataclass, field

import torch

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.limits import allowed_cpus, cpu_quota

MOST_WORKERS = 16


@dataclass(frozen=True)
class Placement:
    """The data-parallel rank of a loader, and the device and type that its model inputs are to have."""

    rank: int = 0
    world_size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    dtype: torch.dtype = torch.float32
    local_processes: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise DataError(f"rank={self.rank} must be from 0 to one less than world_size={self.world_size}.")


def process_group_rank() -> tuple[int, int]:
    """Return this process's rank and the world size, or (0, 1) without a process group."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def process_group_placement() -> Placement:
    """Place a loader in a loop of the user's own."""
    rank, world_size = process_group_rank()
    one_for_each_gpu = 1 if world_size == 1 else min(world_size, torch.cuda.device_count() or world_size)
    return Placement(rank, world_size, local_processes=int(os.environ.get("LOCAL_WORLD_SIZE", one_for_each_gpu)))


def auto_workers(local_processes: int) -> int:
    """Share the CPUs that this process may really use among the machine's ranks."""
    if multiprocessing.current_process().daemon:  # it may have no children
        return 0
    bound = allowed_cpus()
    share = int(min(bound, cpu_quota())) // local_processes
    if "SLURM_CPUS_PER_TASK" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ and _one_task_a_rank():
        share = min(bound, int(os.environ["SLURM_CPUS_PER_TASK"]))  # these CPUs are already this rank's alone
    return min(share, MOST_WORKERS)


def _one_task_a_rank() -> bool:
    return int(os.environ.get("SLURM_NTASKS", "1")) == process_group_rank()[1] > 1
