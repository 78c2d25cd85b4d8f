"""The check that tables and time series share: it lists every bad cell, where a run stops at the first."""

from collections.abc import Iterable
from typing import Any

from lightning_data_kit.engine.selection.splits import SPLITS
from lightning_data_kit.engine.wording import counted
from lightning_data_kit.inspection import Finding, Inspector, Place, Report


class CellInspector(Inspector):
    """For a kind that reads past bad cells after ``note_faults()``, and has each split's `Faults` in ``faults``."""

    def check(self) -> Report:
        """Read as a run would, with its cache. If that is refused, read again, and take bad cells for empty ones."""
        kind: Any = self.run.kind
        if any(finding.kind == "refused" for finding in super().check().findings):
            self.report = Report(type(self.module).__name__)
            kind.note_faults()
            self.run.forget_splits()
            super().check()
        found = []
        for split in SPLITS:
            for name, message, rows in (kind.faults or {}).get(split, ()):
                summary = f"{counted(len(rows), 'cell')} of column {name!r} cannot be used"
                ids = rows.tolist() if self.noun == "row" else []
                found.append(Finding("refused", "error", split, summary, message, len(rows), ids=ids))
        self.report.findings[:0] = found
        return self.report

    def warn_of_giveaway(self, split: str, target: str, columns: Iterable[str], advice: str) -> None:
        """Report the columns that a target can be read off. They may be repeated."""
        names, origin = list(dict.fromkeys(columns)), self.source(split).origin
        summary = f"the target {target!r} can be read off {', '.join(map(repr, names))}"
        places = [Place(f"column {name!r} of {origin}") for name in names]
        self.report.findings.append(Finding("giveaway", "warning", split, summary, advice, len(names), places))
