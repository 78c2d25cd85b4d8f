"""Serves forecasts."""

from typing import Any

from lightning_data_kit.engine.arguments import as_list
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import warn
from lightning_data_kit.serving.labels import only_output
from lightning_data_kit.serving.server import Server, required
from lightning_data_kit.serving.tables import are_records, read_options_of, table_of
from lightning_data_kit.storage.tables import cells
from lightning_data_kit.tabular.timeseries import forecasts
from lightning_data_kit.tabular.timeseries.encoder import SeriesEncoder
from lightning_data_kit.tabular.timeseries.kind import SeriesKind
from lightning_data_kit.tabular.timeseries.settings import SeriesSettings


class _FittedSeriesKind(SeriesKind):
    """Has the server's encoder, which is parsed once for all calls."""

    @property
    def encoder(self) -> SeriesEncoder:
        encoder: SeriesEncoder = self.module.encoder
        return encoder

    def check_arguments(self) -> None:
        """The DataModule has checked them."""


class SeriesServer(Server):
    """The inputs are the latest rows of some series, and the batch has a window past the end of each."""

    kind_class = SeriesKind
    fixed = {"gap": 0}  # noqa: RUF012

    def __init__(self, arguments: State, learned: State, trained: State) -> None:
        self._encoder = SeriesEncoder.from_state(learned["series"])
        super().__init__({**arguments, "encoder": self._encoder}, learned, trained)
        self._settings, self._options = SeriesSettings.of(arguments), read_options_of(arguments)
        self._missing = list(map(cells.trimmed_text, as_list(arguments["missing"])))

    def kind(self, request: Any) -> Any:
        return _FittedSeriesKind(request, request, self._settings, self._missing, self._options)

    def batch(self, inputs: Any) -> Any:
        request = self.request(table_of(inputs) if are_records(inputs) else inputs)
        targets = self._settings.named["target"]
        if not forecasts.has_targets(request.source("predict"), targets):
            raise DataError(
                f"A forecast needs the latest {self.arguments['history']} steps of each series, with {targets}."
            )
        batch = self.loaded(request)
        panel, ids = request.splits["predict"]
        if len(ids) < len(panel.keys):
            warn(request.summaries["predict"])
        return batch if self.arguments["collate"] else batch.replace(panel=panel)

    def decode(self, output: Any, batch: Any) -> Any:
        ids, codes = map(forecasts.as_array, (required(batch).ids, batch.series))
        return forecasts.forecast_frame(self._encoder, batch.panel, ids, codes, only_output(output))
