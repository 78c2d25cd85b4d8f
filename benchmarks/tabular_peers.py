"""Other ways to shuffle a table's rows, over tensors that are already encoded."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

LEAST_ROWS_TIMED = 2_000_000
BARE = "randperm + index_select"


def draining(epoch: Callable[[], Iterable[Any]], least: int, most: float = np.inf) -> Callable[[], int]:
    """Return a run of whole epochs up to at least so many rows, or of part of one up to the most."""

    def run() -> int:
        done = 0
        while done < least:
            for numeric, _, _ in epoch():
                if (done := done + numeric.shape[0]) >= most:
                    return done
        return done

    return run


class BareLoop:
    """The fastest that plain torch shuffles tensors that are already encoded."""

    def __init__(self, tensors: list[torch.Tensor], size: int) -> None:
        self._tensors, self._size = tensors, size

    def __len__(self) -> int:
        return -(-len(self._tensors[0]) // self._size)

    def __iter__(self) -> Iterator[Any]:
        numeric, categorical, target = self._tensors
        for ids in torch.randperm(len(target)).split(self._size):
            yield numeric.index_select(0, ids), categorical.index_select(0, ids), target.index_select(0, ids)


def peers(tensors: list[torch.Tensor], size: int) -> dict[str, Any]:
    """Return a run of the two fastest peers."""
    from tensordict import TensorDict

    rows = TensorDict(dict(zip(("numeric", "categorical", "target"), tensors, strict=True)), [len(tensors[0])])

    def tensordict() -> Iterator[Any]:
        for ids in torch.randperm(len(rows)).split(size):
            batch = rows[ids]
            yield batch["numeric"], batch["categorical"], batch["target"]

    return {
        BARE: draining(BareLoop(tensors, size).__iter__, LEAST_ROWS_TIMED),
        "tensordict": draining(tensordict, LEAST_ROWS_TIMED // 2),
    }


def further_peers(tensors: list[torch.Tensor], size: int) -> dict[str, Any]:
    import torch_frame

    numeric, categorical, target = tensors
    features = {torch_frame.numerical: numeric, torch_frame.categorical: categorical}
    names = {kind: [f"{kind}{i}" for i in range(values.shape[1])] for kind, values in features.items()}
    frame = torch_frame.TensorFrame(features, names, target)

    def pytorch_frame() -> Iterator[Any]:  # its own DataLoader is slower than this
        for ids in torch.randperm(len(target)).split(size):
            batch = frame[ids]
            yield batch.feat_dict[torch_frame.numerical], batch.feat_dict[torch_frame.categorical], batch.y

    plain = DataLoader(TensorDataset(*tensors), size, shuffle=True)
    return {
        "pytorch-frame": draining(pytorch_frame, LEAST_ROWS_TIMED // 2),
        "TensorDataset in a DataLoader": draining(plain.__iter__, 50_000, max(50_000, len(target) // 40)),
    }


def copying(numeric: torch.Tensor) -> Callable[[], int]:
    """Return a run that only copies the numeric rows, in an order drawn beforehand, into memory that is used again."""
    jobs, into = torch.randperm(len(numeric)).split(1 << 15), torch.empty(1 << 15, numeric.shape[1])

    def epoch() -> Iterator[Any]:
        for ids in jobs:
            if torch.get_num_threads() > 1:
                yield torch.index_select(numeric, 0, ids, out=into[: len(ids)]), None, None
            else:
                yield numeric.numpy().take(ids.numpy(), 0, into.numpy()[: len(ids)], "clip"), None, None

    return draining(epoch, LEAST_ROWS_TIMED)
