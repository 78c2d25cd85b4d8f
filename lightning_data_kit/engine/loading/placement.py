"""Where a loader runs: its rank, its device, and its share of the machine's CPUs."""

import contextlib
import json
import multiprocessing
import os
import socket
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.limits import allowed_cpus, cpu_affinity, cpu_quota, cpu_quotas

MOST_WORKERS = 16
SECONDS_TO_WAIT = 1.0
"""How long a rank waits to learn the other ranks' CPUs, before it estimates its share."""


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


def process_group_store() -> Any:
    """Return the library's part of the process group's store. Unlike a collective, it lets one rank act alone."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives the ranks
    store = torch.distributed.distributed_c10d._get_default_store()
    return torch.distributed.PrefixStore(f"lightning_data_kit/{attempt}", store)


def process_group_placement() -> Placement:
    """Place a loader in a loop of the user's own."""
    rank, world_size = process_group_rank()
    publish_binding()
    one_for_each_gpu = 1 if world_size == 1 else min(world_size, torch.cuda.device_count() or world_size)
    return Placement(rank, world_size, local_processes=int(os.environ.get("LOCAL_WORLD_SIZE", one_for_each_gpu)))


class Binding(NamedTuple):
    """The CPUs that a rank may use."""

    machine: str
    cpus: frozenset[int]
    quotas: dict[int, float]  # by control group

    @classmethod
    def own(cls) -> "Binding":
        """Return this process's."""
        machine = socket.gethostname()
        with contextlib.suppress(OSError):  # containers' host names need not differ
            machine += Path("/proc/sys/kernel/random/boot_id").read_text()
        return cls(machine, cpu_affinity(), cpu_quotas())

    def share(self, ranks: Sequence["Binding"]) -> int:
        """Return this rank's CPUs, when each CPU and each quota is divided among those of all ranks that have it."""
        local = [rank for rank in ranks if rank.machine == self.machine]
        users = Counter(cpu for rank in local for cpu in rank.cpus)
        quotas = (quota / sum(group in rank.quotas for rank in local) for group, quota in self.quotas.items())
        return int(min([sum(Fraction(1, users[cpu]) for cpu in self.cpus), *quotas]))


def publish_binding() -> None:
    """Tell the other ranks this one's CPUs. Alone, a rank cannot tell its own from those that confine the whole job."""
    if has_peers():
        machine, cpus, quotas = Binding.own()
        with contextlib.suppress(torch.distributed.DistError):  # the store's host has finished
            value = json.dumps([machine, [*cpus], [*quotas.items()]])
            process_group_store().set(f"cpus/{torch.distributed.get_rank()}", value)


def auto_workers(local_processes: int) -> int:
    """Share the CPUs that this process may really use among the ranks that may use them too."""
    if multiprocessing.current_process().daemon:  # it may have no children
        return 0
    publish_binding()
    ranks = _published_bindings() if has_peers() else []
    share = ranks[torch.distributed.get_rank()].share(ranks) if ranks else _estimated_share(local_processes)
    if _is_one_slurm_task():  # a cluster that binds nothing shows other jobs' CPUs too
        share = min(share, int(os.environ.get("SLURM_CPUS_PER_TASK", share)))
    return min(share, MOST_WORKERS)


def has_peers() -> bool:
    """Tell whether there are other ranks. A worker has none: it must not use its rank's connection to the store."""
    is_in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return is_in_group and torch.distributed.get_world_size() > 1 and not torch.utils.data.get_worker_info()


def _published_bindings() -> list[Binding]:
    """Return every rank's, or none if a rank is late."""
    keys = [f"cpus/{rank}" for rank in range(torch.distributed.get_world_size())]
    deadline = time.monotonic() + SECONDS_TO_WAIT
    with contextlib.suppress(torch.distributed.DistError):
        store = process_group_store()
        while not (are_there := store.check(keys)) and time.monotonic() < deadline:
            time.sleep(0.02)
        values = map(json.loads, store.multi_get(keys) if are_there else [])
        return [Binding(machine, frozenset(cpus), dict(quotas)) for machine, cpus, quotas in values]
    return []


def _estimated_share(local_processes: int) -> int:
    """Divide the CPUs of the job, which are more than this rank's if a launcher has bound it."""
    job = bound = allowed_cpus()
    if "TORCHELASTIC_RUN_ID" in os.environ or _is_world_size("OMPI_COMM_WORLD_SIZE") or _is_world_size("PMI_SIZE"):
        with contextlib.suppress(OSError):
            job = max(job, len(cpu_affinity(os.getppid())))
    if _is_one_slurm_task():
        each = int(os.environ.get("SLURM_CPUS_PER_TASK", 0))
        job = each * local_processes or int(os.environ.get("SLURM_CPUS_ON_NODE", bound))
    return min(bound, int(min(job, cpu_quota())) // local_processes)


def _is_one_slurm_task() -> bool:
    return "TORCHELASTIC_RUN_ID" not in os.environ and _is_world_size("SLURM_NTASKS")


def _is_world_size(variable: str) -> bool:
    """Tell whether the launcher that sets this variable has started every rank itself."""
    return int(os.environ.get(variable, 1)) == process_group_rank()[1] > 1
