"""`PredictionWriter`: every rank's predictions, in the order of the source, in one file or folder."""

import posixpath
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import lightning.pytorch as pl
import pandas as pd
import torch

from lightning_data_kit.engine.arguments import as_list
from lightning_data_kit.engine.input_files import find_input
from lightning_data_kit.engine.kept import Kept, values_as_columns, with_columns
from lightning_data_kit.engine.loading.batch import Batch
from lightning_data_kit.engine.loading.loader import Loader
from lightning_data_kit.engine.mask_folder import MaskFolder
from lightning_data_kit.engine.predicted import Predicted, Stitcher
from lightning_data_kit.engine.prediction_files import TABLE_SUFFIXES, encoded
from lightning_data_kit.engine.probabilities import Probabilities, Scores, refuse_second_softmax
from lightning_data_kit.engine.progress.packages import Callback
from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import warn
from lightning_data_kit.storage.files import Location, PathLike
from lightning_data_kit.storage.urls import is_web

_STEPS_AT_ONCE = 32


class PredictionWriter(Callback):
    """Writes what ``predict_step`` returns on all ranks, once for each sample and in the order of the input.

    Boxes and masks are mapped back to the original images, and a table's predictions to its labels and units.
    Tiles are stitched into their scenes. Only rank 0 writes, so the machines need no shared disk.

    It replaces only the files that it writes again, each one atomically, and never an input of the DataModule.
    A trial run, under ``fast_dev_run`` or ``limit_predict_batches``, replaces nothing.

    Args:
        path: A ``.csv``, ``.tsv``, ``.parquet``, ``.json`` or ``.jsonl`` file, or for masks a folder. It may be a URL.
            Detections in a ``.json`` are COCO results.
        storage_options: fsspec's options, if the path is a URL.
        keep: Columns or fields of the input to write beside the predictions, unchanged.
        probabilities: Write a column for each class. ``"from_logits"`` applies a softmax or a sigmoid,
            according to the task. ``"as_given"`` is for a ``predict_step`` that returns probabilities.

    Example:
        >>> trainer = Trainer(callbacks=[PredictionWriter("predictions.csv")])  # doctest: +SKIP
        >>> trainer.predict(model, datamodule=dm, return_predictions=False)  # doctest: +SKIP
    """

    def __init__(
        self,
        path: PathLike,
        storage_options: dict[str, Any] | None = None,
        *,
        keep: str | Sequence[str] = (),
        probabilities: Scores | None = None,
    ) -> None:
        if probabilities and probabilities not in get_args(Scores):
            raise DataError(
                f"probabilities={probabilities!r} must say what predict_step returns: 'from_logits' for logits or "
                "log-probabilities, or 'as_given' if it has applied the softmax or sigmoid."
            )
        self.keep, self.probabilities = list(dict.fromkeys(as_list(keep))), probabilities
        self.location = Location.of(path, storage_options)
        url = self.location.url
        suffix = posixpath.splitext(url.partition("?" if is_web(url) else "::")[0])[1].lower()
        self._suffix = suffix if suffix in TABLE_SUFFIXES else ""
        self._waiting: list[Any] = []  # each batch's `Predicted`, or the stitcher's pieces
        self._stitcher: Stitcher | None = None
        self._rows: list[pd.DataFrame] = []
        self._folder: MaskFolder | None = None
        self._kept: Kept | None = None
        self._keeps_fields = False  # of each batch, as a stream's samples cannot be looked up
        self._convert: Probabilities | None = None
        self._writes = False

    def on_predict_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._waiting, self._rows, self._folder, self._writes = [], [], None, False
        loader, refusal = _loader(trainer), None
        kind, subset = loader.maker.kind, loader.maker.splits[loader.split]
        self._stitcher = kind.stitcher(subset, self._suffix)
        self._convert = Probabilities(self.probabilities) if self.probabilities else None
        self._keeps_fields = bool(self.keep) and not kind.has_random_access
        if getattr(loader.maker.module, "sharded", False) and loader.placement.world_size > 1:
            raise DataError("A sharded stream's samples have no fixed order across ranks. Predict on one device.")
        if trainer.is_global_zero:
            try:
                self._open(trainer, loader)
                self._kept = kind.kept(subset, self.keep) if self.keep and kind.has_random_access else None
            except (DataError, OSError) as error:
                refusal = str(error)
        if refusal := trainer.strategy.broadcast(refusal):
            raise DataError(refusal)

    def on_predict_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        loader, given = _loader(trainer), batch
        kind = loader.maker.kind
        if not isinstance(batch, Batch) or not hasattr(batch, "ids"):
            if not kind.predicts_any_batch or (ids := loader.producer.recent_ids.of_step(batch_idx)) is None:
                raise DataError("To write these predictions, `collate` must return the DataModule's own batch.")
            batch = Batch().replace(ids=ids)
        if self._convert:
            outputs = kind.probabilities(outputs, self._convert)
        if self._stitcher:  # scores for each pixel are too large to wait
            self._waiting = self._stitcher.pieces(batch, outputs)
            self._gather(trainer)
            return
        predicted = kind.predictions(batch, outputs, self._suffix)
        if self._keeps_fields:
            predicted = Predicted(with_columns(predicted.rows, self._fields_of(given, len(batch.ids), loader)))
        if not (self._suffix or predicted.files):
            raise self._wrong_path()
        self._waiting.append(predicted)
        if len(self._waiting) == _STEPS_AT_ONCE:  # all ranks take the same number of steps
            self._gather(trainer)

    def on_predict_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._gather(trainer)
        if self._stitcher:
            self._take(self._stitcher.finish())
        if self._folder:
            self._folder.flush()
        elif self._rows:
            filled = [rows for rows in self._rows if len(rows)] or self._rows
            self.location.write("", encoded(self._with_kept(pd.concat(filled).sort_index(kind="stable")), self._suffix))
        self._rows, self._folder, self._stitcher, self._kept = [], None, None, None
        trainer.strategy.barrier()  # so that every rank can go on to read the file

    def _open(self, trainer: pl.Trainer, loader: Loader) -> None:
        """Look at what the path holds, and decide whether this run may replace it."""
        if file := self.location.info():
            files = [file]
        elif self._suffix:
            files = []
        else:
            self._folder = MaskFolder(self.location)
            files = [file._replace(name=self.location.path(file.name)) for file in self._folder.files]
        of_images = hasattr(loader.maker.module, "image_size")
        if found := find_input(loader.maker.module, self.location, files, of_images=of_images):
            raise DataError(
                f"PredictionWriter could replace {found[1]}, which the DataModule's {found[0]} argument names as an "
                "input. Give it a path outside the data."
            )
        if self.location.is_folder() if self._suffix else file:
            raise self._wrong_path()
        limit = trainer.limit_predict_batches  # fast_dev_run sets it too
        self._writes = not (files and (isinstance(limit, int) or limit < 1))
        if not self._writes:
            warn(f"{self.location} exists, and is not overwritten under fast_dev_run or limit_predict_batches.")

    def _with_kept(self, rows: pd.DataFrame, last: bool = False) -> pd.DataFrame:
        return self._kept.beside(rows, last) if self._kept else rows

    def _fields_of(self, batch: Any, count: int, loader: Loader) -> Any:
        if lacking := [name for name in self.keep if not isinstance(batch, Mapping) or name not in batch]:
            raise DataError(f"keep={lacking[0]!r} needs a stream's batches to be dicts that have this key.")
        is_own = bool(loader.assembler.recipe.own_collate)
        return values_as_columns({name: _uncollated(batch[name], count, is_own) for name in self.keep})

    def _wrong_path(self) -> DataError:
        return DataError(
            f"PredictionWriter's path, {self.location}, must end in one of {', '.join(TABLE_SUFFIXES)} and be a file, "
            "or for masks be a folder."
        )

    def _gather(self, trainer: pl.Trainer) -> None:
        """Send what is waiting to the first rank. Ranks with the same data, as tensor-parallel ones, count once."""
        loader = _loader(trainer)
        share = loader.placement.rank % loader.epochs.batching.world_size
        shares: list[Any] = [(share, self._waiting)] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.gather_object(shares[0], shares if trainer.is_global_zero else None)
        self._waiting = []
        if self._convert:
            tallies = [self._convert.tally] * trainer.world_size
            if trainer.world_size > 1:
                torch.distributed.all_gather_object(tallies, self._convert.tally)
            refuse_second_softmax(tallies)
        if self._writes:
            gathered = [item for share in dict(shares).values() for item in share]
            self._take(self._stitcher.add(gathered) if self._stitcher else gathered)

    def _take(self, batches: list[Predicted]) -> None:
        if batches:
            rows = [batch.rows for batch in batches]
            if self._folder:
                self._folder.add(
                    self._with_kept(pd.concat(rows), last=True), [file for batch in batches for file in batch.files]
                )
            else:
                self._rows += rows


def _uncollated(field: Any, count: int, is_own: bool) -> list[Any]:
    """Return each sample's value. The default collation turns lists into a list of batches, but leaves text alone."""
    if isinstance(field, Mapping):
        columns = {key: _uncollated(value, count, is_own) for key, value in field.items()}
        return [{key: column[row] for key, column in columns.items()} for row in range(count)]
    if isinstance(field, list | tuple) and not is_own and not (field and isinstance(field[0], str | bytes)):
        return [list(row.values()) for row in _uncollated(dict(enumerate(field)), count, is_own)]
    if len(field) != count:
        raise DataError(f"keep= needs a value for each of a batch's {count} samples, but collation gave {len(field)}.")
    return field.tolist() if isinstance(field, torch.Tensor) else list(field)


def _loader(trainer: pl.Trainer) -> Loader:
    if not isinstance(loader := trainer.predict_dataloaders, Loader):
        raise DataError("PredictionWriter needs one loader of a lightning_data_kit DataModule to predict on.")
    return loader
