"""The CPUs and the memory that this process may really use, which in a container is less than the machine has."""

import contextlib
import math
import os
from pathlib import Path

import psutil

_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def cpu_affinity(pid: int = 0) -> frozenset[int]:
    """Return the CPUs that a process, by default this one, may run on."""
    return frozenset(os.sched_getaffinity(pid) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def allowed_cpus() -> int:
    """Return how many CPUs this process may run on."""
    return len(cpu_affinity())


def cpu_quota(root: Path = Path("/")) -> float:
    """Return the tightest CPU limit of this process's control groups, in CPUs."""
    return min(cpu_quotas(root).values(), default=math.inf)


def cpu_quotas(root: Path = Path("/")) -> dict[int, float]:
    """Return the CPU limit of each of this process's control groups that has one, by the group's inode."""
    limits = {}
    for folder in _control_groups("cpu", root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0:
                    limits[folder.stat().st_ino] = quota / period
    return limits


def free_memory(root: Path = Path("/")) -> int:
    """Return the bytes that can be taken without swapping or passing a control group's limit."""
    free: list[int] = [psutil.virtual_memory().available]
    for folder in _control_groups("memory", root):
        for limit, used, reclaimable in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                left = int((folder / limit).read_text()) - int((folder / used).read_text())
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                free.append(left + int(statistics.get(reclaimable, 0)))
    return max(min(free), 0)


def _control_groups(controller: str, root: Path) -> list[Path]:
    """Return the folders, of either cgroup version, whose limits bind this process. Some may not exist."""
    folders = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                folders += [root / "sys/fs/cgroup" / controllers / level for level in (own, *own.parents)]
    return folders
