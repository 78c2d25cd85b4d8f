"""`PredictionWriter`: every rank's predictions, in the order of the source, in one file or folder."""

import io
import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import torch

from lightning_data_kit.engine.loading.batch import Batch
from lightning_data_kit.engine.loading.loader import Loader
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.files import Location, PathLike

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".json", ".jsonl")

LISTING = "predictions.csv"
"""Lists the masks in a folder of predictions, which are all that a later run may remove or replace."""

_LISTING_HEADER = b"id,name,mask"
_STEPS_AT_ONCE = 32


class Predicted(NamedTuple):
    """A batch's predictions, ready to be written."""

    rows: pd.DataFrame  # indexed by the id of each row's sample
    files: tuple[tuple[str, bytes], ...] = ()  # by their names in the folder


class PredictionWriter(pl.Callback):
    """Writes what ``predict_step`` returns on all ranks, once for each sample and in the order of the source.

    Boxes and masks are mapped back to each file's own pixels, and a table's predictions to its labels and units. Only
    the first rank writes, so the machines need share no disk.

    Args:
        path: A ``.csv``, ``.tsv``, ``.parquet``, ``.json`` or ``.jsonl`` file, or for masks a folder. It may be a URL.
            What an earlier run wrote there is replaced. Detections in a ``.json`` are COCO results.
        storage_options: For fsspec.
    """

    def __init__(self, path: PathLike, storage_options: dict[str, Any] | None = None) -> None:
        self.location = Location.of(path, storage_options)
        suffix = posixpath.splitext(self.location.url.partition("::")[0])[1].lower()
        self._suffix = suffix if suffix in TABLE_SUFFIXES else ""
        self._waiting: list[Predicted] = []
        self._rows: list[pd.DataFrame] = []
        self._folder = _Folder(self.location)

    def on_predict_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._waiting, self._rows, self._folder = [], [], _Folder(self.location)
        taken = trainer.is_global_zero and not self._suffix and not self._folder.is_usable()
        if trainer.strategy.broadcast(taken):
            raise DataError(
                f"{self.location} holds files that masks could replace. Give PredictionWriter a new folder."
            )

    def on_predict_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not isinstance(batch, Batch):
            raise DataError("PredictionWriter needs batches that know their samples' ids, as the ready kinds' do.")
        module = _loader(trainer).module
        own = getattr(module, "_predicted", None)
        predicted = own(batch, outputs, self._suffix) if own else as_columns(batch, outputs)
        if not (self._suffix or predicted.files):
            raise DataError(
                f"PredictionWriter's path, {self.location}, must end in one of {', '.join(TABLE_SUFFIXES)}."
            )
        self._waiting.append(predicted)
        if len(self._waiting) == _STEPS_AT_ONCE:  # all ranks take the same number of steps
            self._gather(trainer)

    def on_predict_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._gather(trainer)
        if trainer.is_global_zero and self._rows:
            filled = [rows for rows in self._rows if len(rows)] or self._rows
            rows = pd.concat(filled).sort_index(kind="stable")
            _write(self.location, "" if self._suffix else LISTING, _encoded(rows, self._suffix or ".csv"))
        self._rows = []
        trainer.strategy.barrier()  # so that every rank can go on to read the file

    def _gather(self, trainer: pl.Trainer) -> None:
        """Send what is waiting to the first rank. Tensor-parallel ranks share their data, so they count once."""
        shares: list[Any] = [(_loader(trainer).placement.rank, self._waiting)] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.gather_object(shares[0], shares if trainer.is_global_zero else None)
        self._waiting = []
        if trainer.is_global_zero and (batches := [batch for share in dict(shares).values() for batch in share]):
            self._rows += [batch.rows for batch in batches]
            if not self._suffix:
                self._folder.add(batches)


class _Folder:
    """A run's masks. Each is listed before it is written, so that the next run knows them even after a crash."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._written: set[str] = set()
        self._foreign: set[str] = set()

    def is_usable(self) -> bool:
        """Tell whether the folder is new, empty or an earlier run's."""
        return self._listed() is not None or not self._files()

    def add(self, batches: list[Predicted]) -> None:
        """Write some batches' files. The first ones take the place of all of an earlier run's."""
        fs, files = self._location.connect()[0], [file for batch in batches for file in batch.files]
        if not self._written:
            self._clear()
        for name, _ in files:
            if name in self._foreign:
                raise DataError(f"No earlier run lists {name!r} in {self._location}. Remove it, or give a new folder.")
            if name in self._written:
                raise DataError(f"Two samples would both be {name!r} in {self._location}. Rename one of them.")
            self._written.add(name)
        with fs.open(self._location.path(LISTING), "ab") as listing:
            listing.write(pd.concat([batch.rows for batch in batches]).to_csv(index=False, header=False).encode())
        for name, content in files:
            _write(self._location, name, content)

    def _clear(self) -> None:
        files, earlier = self._files(), self._listed() or set()
        self._foreign = files - earlier
        for name in files & earlier:
            self._location.connect()[0].rm_file(self._location.path(name))
        _write(self._location, LISTING, _LISTING_HEADER + b"\n")

    def _files(self) -> set[str]:
        return {file.name for file in self._location.walk()} if self._location.is_folder() else set()

    def _listed(self) -> set[str] | None:
        """Return the masks of an earlier run, or ``None`` if none has written here."""
        if not self._location.connect()[0].isfile(self._location.path(LISTING)):
            return None
        if (listing := self._location.read(LISTING)).splitlines()[:1] != [_LISTING_HEADER]:
            return None
        return set(pd.read_csv(io.BytesIO(listing), dtype=str)["mask"])


def as_columns(batch: Batch, output: Any) -> Predicted:
    """Return a tensor or array, or a dict of them, as a row for each sample. Each further axis gives columns."""
    ids = batch.ids.cpu().numpy()
    columns: dict[str, Any] = {"id": ids} | ({"name": batch.names} if hasattr(batch, "names") else {})
    for name, values in output.items() if isinstance(output, Mapping) else [("prediction", output)]:
        if isinstance(values, torch.Tensor):
            values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
        if isinstance(values, tuple) or np.shape(values := np.array(values))[:1] != ids.shape:
            raise DataError(f"predict_step must return {len(ids)} values, one for each sample, or a dict of such.")
        flat = values.reshape(len(ids), -1).T
        columns |= {name: flat[0]} if len(flat) == 1 else {f"{name}_{n}": column for n, column in enumerate(flat)}
    return Predicted(pd.DataFrame(columns, ids))


def _loader(trainer: pl.Trainer) -> Loader:
    if not isinstance(loader := trainer.predict_dataloaders, Loader):
        raise DataError("PredictionWriter needs one loader of a lightning_data_kit DataModule to predict on.")
    return loader


def _write(location: Location, name: str, content: bytes) -> None:
    fs, path = location.connect()[0], location.path(name)
    if location.is_local:
        fs.makedirs(posixpath.dirname(path), exist_ok=True)
    fs.pipe_file(path, content)


def _encoded(rows: pd.DataFrame, suffix: str) -> bytes:
    file = io.BytesIO()
    if suffix == ".parquet":
        rows.to_parquet(file, index=False)
    elif suffix in (".csv", ".tsv"):
        rows.to_csv(file, sep="," if suffix == ".csv" else "\t", index=False)
    else:
        rows.to_json(file, orient="records", lines=suffix == ".jsonl", double_precision=15)
    return file.getvalue()
