"""A split's samples as a torch datapipe."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import IterDataPipe

from lightning_data_kit.engine.selection.sources import Split

_IDS_AT_ONCE = 1 << 12


class SamplesPipe(IterDataPipe):
    """Yields each sample of a split once, in the order of `DataModule.indices`, as its source gives it."""

    def __init__(self, subset: Split) -> None:
        self._source, self._ids = subset

    def __len__(self) -> int:
        return len(self._ids)

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _IDS_AT_ONCE):
            for index in self._ids.take(np.arange(start, min(start + _IDS_AT_ONCE, len(self)))).tolist():
                yield self._source[index]
