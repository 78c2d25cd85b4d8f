"""Gather the predictions for tiles into one for each scene."""

from abc import ABC, abstractmethod
from collections import Counter
from typing import Any, NamedTuple, Protocol

from lightning_data_kit.engine.predicted import Predicted
from lightning_data_kit.engine.selection.sources import Split
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import listed
from lightning_data_kit.tiles.source import TileSource


class TilePrediction(NamedTuple):
    """What is predicted for one tile."""

    id: int
    scene: int
    content: Any


class ScenePrediction(Protocol):
    """One scene's prediction, while its tiles come in."""

    def add(self, piece: TilePrediction) -> None:
        """Take a tile's."""

    def finished(self) -> Predicted:
        """Return what is to be written, whether or not every tile has come."""


class SceneStitcher(ABC):
    """A `Stitcher` that keeps only the scenes of which some tiles have come and others have not."""

    def __init__(self, subset: Split) -> None:
        assert isinstance(subset.source, TileSource)
        self.source, ids = subset.source, listed(subset.ids)
        if self.source.tile(int(ids[0])).owned is None:
            raise DataError("Training's random windows cannot be stitched. Give its scenes as predict=.")
        self._left = Counter(self.source.scenes_of(ids).tolist())
        self._open: dict[int, ScenePrediction] = {}

    @abstractmethod
    def contents(self, batch: Any, output: Any) -> list[Any]:
        """Return what ``predict_step`` gave for each tile of a batch, in a form that can be sent to another rank."""

    @abstractmethod
    def begin(self, first: TilePrediction) -> ScenePrediction:
        """Return an empty prediction for the scene of a piece, which is added next."""

    def pieces(self, batch: Any, output: Any) -> list[TilePrediction]:
        return list(map(TilePrediction, batch.ids.tolist(), batch.scene_ids.tolist(), self.contents(batch, output)))

    def add(self, pieces: list[TilePrediction]) -> list[Predicted]:
        done = []
        for piece in sorted(pieces, key=lambda piece: piece.id):  # so that sums round alike on any number of ranks
            if piece.scene not in self._open:
                self._open[piece.scene] = self.begin(piece)
            self._open[piece.scene].add(piece)
            self._left[piece.scene] -= 1
            if not self._left[piece.scene]:
                done.append(self._open.pop(piece.scene).finished())
        return done

    def finish(self) -> list[Predicted]:
        return [self._open.pop(scene).finished() for scene in list(self._open)]
