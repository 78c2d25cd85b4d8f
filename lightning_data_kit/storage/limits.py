"""The CPUs and the memory that this process may really use, which in a container is less than the machine has."""

import contextlib
import math
import os
from pathlib import Path

import psutil

_MEMORY_FILES = (  # the limit, the use, and what the names of the statistics begin with
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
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
    return min(free_memories(root).values())


def free_memories(root: Path = Path("/")) -> dict[Path, int]:
    """Return the free bytes, page cache included, of those of this process's `memory_groups` that have a limit."""
    free: dict[Path, int] = {root: psutil.virtual_memory().available}
    for folder in _control_groups("memory", root):
        for limit, used, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                left = int((folder / limit).read_text()) - int((folder / used).read_text())
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                left += sum(int(statistics.get(prefix + name, 0)) for name in ("inactive_file", "active_file"))
                free[folder] = max(min(left, free.get(folder, left)), 0)
    return free


def memory_groups(process: str, root: Path = Path("/")) -> list[Path]:
    """Return what the memory of the process of this id counts toward: ``root`` for the machine, and control groups."""
    return [root, *_control_groups("memory", root, process)]


def _control_groups(controller: str, root: Path, process: str = "self") -> list[Path]:
    """Return the folders, of either cgroup version, whose limits bind a process. Some may not exist."""
    folders = []
    with contextlib.suppress(OSError):
        for line in (root / "proc" / process / "cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                folders += [root / "sys/fs/cgroup" / controllers / level for level in (own, *own.parents)]
    return folders
