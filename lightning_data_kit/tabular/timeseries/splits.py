"""The windows of each split, and a checkpoint's record of the times that it was cut at."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from lightning_data_kit.engine.progress.state import State, differences
from lightning_data_kit.engine.selection.sources import Split
from lightning_data_kit.engine.selection.splits import SPLITS, Splits
from lightning_data_kit.engine.wording import counted
from lightning_data_kit.errors import DataError, ResumeError
from lightning_data_kit.messages import inform
from lightning_data_kit.order.orders import Ids, probe
from lightning_data_kit.tabular.timeseries.cuts import TimeCuts
from lightning_data_kit.tabular.timeseries.encoder import SeriesEncoder
from lightning_data_kit.tabular.timeseries.panel import Panel

_EDGES, _UNTIL = ("starts", "stops"), "trained_until"


class SeriesData(Protocol):
    """What the splits ask of their kind."""

    module: Any

    @property
    def encoder(self) -> SeriesEncoder: ...

    def forecast_windows(self) -> Split: ...


class TimeSplits(Splits):
    """Cuts all series at the same times.

    The record, ``held_out`` in the state, has the ``settings``, the first time of each held-out split in ``starts``,
    the time after each that ends before the data does in ``stops``, and ``trained_until``, before which all targets
    lie that the model has ever been trained on.
    """

    def __init__(self, source: Callable[[str], Panel], kind: SeriesData, earlier: State | None) -> None:
        self._panel_of, self._kind, self._saved = source, kind, earlier
        self._cuts = TimeCuts.of(kind.module)
        self._ids: dict[str, Ids] = {}
        self._has_reported = False

    def __contains__(self, split: str) -> bool:
        if split == "predict":  # it can always be loaded, but is only checked and counted on request
            return self._kind.module.predict is not None
        return split == "train" or (split in SPLITS and getattr(self._cuts, split) is not None)

    def is_separate(self, split: str) -> bool:
        return split == "predict" and split in self

    def find(self, split: str) -> Split | None:
        if split == "predict":
            return self._forecast
        if split not in SPLITS:
            return super().find(split)
        if split not in self:
            return None
        if not len(ids := self._windows(split)):
            raise DataError(self._why_empty(split))
        return Split(self._panel, ids)

    def size_of(self, split: str) -> str:
        size = counted(len(self[split].ids), "window")
        return size if split == "predict" else f"{size} ({self._times(self.steps[split])})"

    @functools.cached_property
    def steps(self) -> dict[str, range]:
        """The steps in which each split's targets lie."""
        span = self._panel.span
        if self._saved:
            self._kind.encoder.check_fits(self._panel)
        if self._is_followed:
            starts, stops = ({it: self._step(time) for it, time in self._record[key].items()} for key in _EDGES)
            held_out = {split: range(start, stops.get(split, span.stop)) for split, start in starts.items()}
        else:
            held_out = self._cuts.held_out(self._panel)
        stop = min((steps.start - self._cuts.gap for steps in held_out.values()), default=span.stop)
        return {"train": range(span.start, min(stop, span.stop)), **held_out}

    def check(self, split: str) -> None:
        """Refuse held-out time that begins before the last target that was trained on or scaled by."""
        name = "val" if split == "train" else split  # a fit should not get as far as its first validation
        if split == "predict" or name not in self:
            return
        if (start := self.steps[name].start) < self._trained_until:
            until = self._panel.timeline.text(self._trained_until)
            raise ResumeError(
                f"The {name} split would start at {self._panel.timeline.text(start)}, but the model was trained on the "
                f"time before {until}, so targets that it has trained on would be scored."
                f"{differences(self._record.get('settings', {}), self._cuts.described()) if self._record else ''}\n"
                f"Use the settings that it was trained with, or pass {name}={until!r} or later. To start a new "
                "experiment, build a new DataModule and load the model's weights alone."
            )

    @functools.cached_property
    def has_changed(self) -> bool:
        return self._saved is not None and self._saved["data"] != self.identity["data"]

    @functools.cached_property
    def identity(self) -> State:
        ids = {split: self._windows(split) for split in self.steps}
        return {
            "data": {"samples": len(self._panel), "fingerprint": self._panel.fingerprint},
            "splits": {split: f"{len(own):,} windows ({probe(own)})" for split, own in ids.items()},
            "split_settings": self._cuts.described(),
        }

    @functools.cached_property
    def state(self) -> State:
        text, end = self._panel.timeline.text, self._panel.span.stop
        held_out = {split: steps for split, steps in self.steps.items() if split != "train"}
        record = {
            "settings": self._cuts.described(),
            "starts": {split: text(steps.start) for split, steps in held_out.items()},
            "stops": {split: text(steps.stop) for split, steps in held_out.items() if steps.stop < end},
        }
        trained_until = text(max(self._trained_until, self.steps["train"].stop))
        return {**self.identity, "held_out": (self._record if self._is_followed else record) | {_UNTIL: trained_until}}

    def changes(self) -> str:
        if not (self._is_followed and self.has_changed and self._record["starts"]):
            return ""
        starts = ", ".join(f"{split} from {time}" for split, time in self._record["starts"].items())
        return (
            f"The data has changed since the splits were cut. They keep their times ({starts}), so later rows are held "
            "out. To train on those, pass later times as val and test."
        )

    def report_changes(self) -> None:
        if not self._has_reported and (changes := self.changes()):
            inform(changes)
        self._has_reported = True

    @property
    def _panel(self) -> Panel:
        return self._panel_of("train")

    @functools.cached_property
    def _forecast(self) -> Split:
        return self._kind.forecast_windows()

    @property
    def _record(self) -> State:
        return self._saved["held_out"] if self._saved else {}

    @property
    def _is_followed(self) -> bool:
        return self._record.get("settings") == self._cuts.described()

    @property
    def _trained_until(self) -> int:
        return max(map(self._step, filter(None, [self._kind.encoder.until, self._record.get(_UNTIL)])))

    def _step(self, time: str) -> int:
        return self._panel.timeline.first_from(time, "The checkpoint's time")

    def _windows(self, split: str) -> Ids:
        if split not in self._ids:
            module, steps = self._kind.module, self.steps[split]
            if split == "train":
                self._ids[split] = self._panel.windows(steps, module.stride, steps.stop - module.horizon)
            else:
                self._ids[split] = self._panel.windows(steps, module.eval_stride, steps.start)
        return self._ids[split]

    def _times(self, steps: range) -> str:
        return f"{self._panel.timeline.text(steps.start)} to {self._panel.timeline.text(steps.stop - 1)}"

    def _why_empty(self, split: str) -> str:
        panel, steps = self._panel, self.steps[split]
        _, horizon, min_history = panel.shape
        needed = horizon + min_history * (split == "train")
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self._cuts).items() if value)
        if len(steps) < needed:
            cause = f"it has {counted(len(steps), 'step')} and needs {needed:,}" + f" ({settings})" * bool(settings)
        else:
            cause = f"no series has {horizon:,} steps from {self._times(steps)} with {min_history:,} before them"
        return (
            f"The {split} split has no window: {cause}. The data has {counted(len(panel.span), 'step')} of "
            f"{panel.timeline.frequency}, from {self._times(panel.span)}. Move val or test, shorten history or "
            "horizon, or pass min_history= to pad short histories."
        )
