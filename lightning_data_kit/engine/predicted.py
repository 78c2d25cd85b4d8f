"""A batch's predictions in the form that `PredictionWriter` writes."""

from collections.abc import Mapping
from typing import IO, Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
import torch

from lightning_data_kit.engine.loading.batch import Batch
from lightning_data_kit.engine.outputs import to_numpy
from lightning_data_kit.errors import DataError


class Predicted(NamedTuple):
    """A batch's predictions, ready to be written."""

    rows: pd.DataFrame  # indexed by the id of each row's sample
    files: tuple[tuple[str, bytes | IO[bytes]], ...] = ()  # by their names in the folder


class Stitcher(Protocol):
    """Joins the predictions for samples that are parts of something larger, such as the tiles of a scene."""

    def pieces(self, batch: Any, output: Any) -> list[Any]:
        """Return what ``predict_step`` gave, as it is to be sent to the first rank."""

    def add(self, pieces: list[Any]) -> list[Predicted]:
        """Take all ranks' pieces of a step, and return what they have made whole."""

    def finish(self) -> list[Predicted]:
        """Return what some pieces have not come for, as in a trial run."""


def as_columns(batch: Batch, output: Any) -> Predicted:
    """Return a tensor or array, or a dict of them, as a row for each sample. Each further axis gives columns."""
    ids = batch.ids.cpu().numpy()
    columns: dict[str, Any] = {"id": ids} | ({"name": batch.names} if hasattr(batch, "names") else {})
    for name, values in output.items() if isinstance(output, Mapping) else [("prediction", output)]:
        if isinstance(values, torch.Tensor):
            values = to_numpy(values)
        if isinstance(values, tuple) or np.shape(values := np.array(values))[:1] != ids.shape:
            raise DataError(f"predict_step must return {len(ids)} values, one for each sample, or a dict of such.")
        flat = values.reshape(len(ids), -1).T
        columns |= {name: flat[0]} if len(flat) == 1 else {f"{name}_{n}": column for n, column in enumerate(flat)}
    return Predicted(pd.DataFrame(columns, ids))
