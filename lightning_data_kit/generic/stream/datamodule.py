"""`StreamDataModule`: datapipes, iterable datasets, generators and webdataset pipelines."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import IterDataPipe

from lightning_data_kit.generic.base import AnySamplesDataModule
from lightning_data_kit.generic.stream.checks import StreamInspector
from lightning_data_kit.generic.stream.kind import StreamKind
from lightning_data_kit.generic.stream.shuffle import DEFAULT_BUFFER_SIZE
from lightning_data_kit.order.orders import Ids


class StreamDataModule(AnySamplesDataModule):
    """Shuffles, splits and distributes data that can only be read in order, with exact and resumable epochs.

    Each rank reads the whole stream and keeps its own share. Put expensive work in ``train_transforms`` and
    ``eval_transforms``, which the workers run on that share only. A batch is what a DataLoader would return, or what
    ``collate_fn`` returns.

    Args:
        data: A datapipe, an IterableDataset, a webdataset pipeline, or a function that returns an iterable. It must
            start from its beginning each time.
        buffer_size: The number of samples in the shuffle buffer.
        key: The field, or a function of the sample, whose hash decides which split it is in. Samples with one key
            stay together. By default webdataset's ``__key__``, or else the sample's content.
        steps_per_epoch: A fixed epoch length, for infinite streams. Each epoch continues where the last one stopped,
            and a stream that ends is restarted.
        sharded: Whether the streams already give each rank different samples.
        copy_samples: Copy each sample as it is read. ``False`` is faster, but is safe only if the stream never modifies
            a tensor, array or dict that it has yielded.

    Example:
        >>> def rows():
        ...     return ({"id": n, "value": float(n)} for n in range(1000))
        >>> dm = StreamDataModule(rows, key="id", val=0.1, batch_size=50)
        >>> batch = next(iter(dm.train_dataloader()))
    """

    _kind: StreamKind

    def __init__(
        self,
        data: Callable | Any,
        *,
        buffer_size: int = DEFAULT_BUFFER_SIZE,
        key: int | str | Callable | None = None,  # in this order, or LightningCLI takes "id" for the built-in
        steps_per_epoch: int | None = None,
        sharded: bool = False,
        copy_samples: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(data, **kwargs)
        self.buffer_size, self.key, self.steps_per_epoch, self.sharded = buffer_size, key, steps_per_epoch, sharded
        self.copy_samples = copy_samples
        self._compose(StreamKind, StreamInspector)

    def indices(self, split: str = "train") -> Ids:
        """Read the stream, and return the positions of a split's samples in it."""
        samples = self._kind.orders.in_order(split) if self.has_split(split) else ()
        return np.array([number for number, _ in samples], np.int64)

    def datapipe(self, split: str = "train") -> IterDataPipe:
        """Return a split's samples as they are read, with no shuffle, transforms or sharing among ranks."""
        self._run.splits.require(split)
        return _Pipe(functools.partial(self._kind.orders.decoded, split))


class _Pipe(IterDataPipe):
    def __init__(self, begin: Callable[[], Iterator[Any]]) -> None:
        self._begin = begin

    def __iter__(self) -> Iterator[Any]:
        yield from self._begin()
