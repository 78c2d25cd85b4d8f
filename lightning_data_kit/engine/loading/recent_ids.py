"""Which samples the latest steps held, where a batch is of the user's own form and cannot say."""

from collections import deque
from typing import Any

import numpy as np
import torch

from lightning_data_kit.engine.loading.assembler import Loaded

_JOBS_KEPT = 16  # the loader and Lightning each run a job or so ahead of the model


def ids_by_step(ids: Any, sizes: list[int]) -> tuple[torch.Tensor, ...]:
    """Cut a job's ids into those of its steps."""
    return torch.from_numpy(np.array(ids, np.int64)).split(sizes)


class RecentIds:
    """Remembers the ids of one pass's last few jobs."""

    def __init__(self) -> None:
        self._jobs: deque[tuple[int, Any, list[int]]] = deque(maxlen=_JOBS_KEPT)
        self._steps = 0

    def add(self, loaded: Loaded) -> None:
        """Take the next job's result."""
        self._jobs.append((self._steps, loaded.ids, loaded.sizes))
        self._steps += len(loaded.sizes)

    def of_step(self, step: int) -> torch.Tensor | None:
        """Return the ids of a step that has just been yielded, if its assembler has told them."""
        first, ids, sizes = next(job for job in reversed(self._jobs) if job[0] <= step)
        return None if ids is None else ids_by_step(ids, sizes)[step - first]
