"""The result of a check, for a terminal, for programs and as a page."""

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from lightning_data_kit.engine.selection.groups import Groups
from lightning_data_kit.engine.wording import aligned, counted, printable
from lightning_data_kit.errors import DataError
from lightning_data_kit.inspection import page
from lightning_data_kit.inspection.figures import Gallery, Section
from lightning_data_kit.inspection.findings import Chart, Finding
from lightning_data_kit.storage.files import redact

FORMAT = 1

_NO_GROUPS = "There are no groups, since the training data could not be read. Fix that, and check again."
_PLACES_PRINTED = 5
_CLASSES_PRINTED = 30


@dataclass(repr=False)
class Report:
    """What `DataModule.check` found. It prints as ``ldk check`` does, and a notebook shows it as a page.

    Attributes:
        samples: The number of samples in each split that could be set up.
        findings: Errors first.
        classes: Each split's count of each class, if there are classes.
        histograms: Of box sizes and text lengths.
        overview: What the page shows above the findings. It is no part of the JSON.

    Example:
        >>> report = DatasetDataModule([(float(n), n % 2) for n in range(50)]).check()
        >>> report.ok, report.samples
        (True, {'train': 40, 'val': 10})
    """

    title: str
    samples: dict[str, int] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    classes: Chart | None = None
    histograms: list[Chart] = field(default_factory=list)
    overview: list[Section] = field(default_factory=list)
    grouping: Groups | str = field(default=_NO_GROUPS, kw_only=True, compare=False)  # or why there are none

    @property
    def ok(self) -> bool:
        """Whether there is no error. There may be warnings."""
        return all(finding.severity != "error" for finding in self.findings)

    def groups(self) -> Groups:
        """Return a value for ``group_by`` that keeps copies, near copies and the present groups together."""
        if isinstance(self.grouping, str):
            raise DataError(self.grouping)
        return self.grouping

    def include(self, other: "Report", splits: dict[str, str], name: str) -> None:
        """Add what another report says of some splits, under new names, and its overview under its own."""
        for section in other.overview:
            if "train" in splits or not any(isinstance(figure, Gallery) for figure in section.figures):
                self.overview.append(dataclasses.replace(section, title=f"{name}: {section.title}"))
        self.samples |= {splits[split]: count for split, count in other.samples.items() if split in splits}
        self.findings += [
            dataclasses.replace(it, split=splits[it.split]) for it in other.findings if it.split in splits
        ]
        self.findings.sort(key=lambda finding: finding.severity)

    def to_json(self) -> str:
        """Return the report as JSON, without thumbnails."""
        fields = dataclasses.asdict(dataclasses.replace(self, overview=[], grouping=""))
        del fields["overview"], fields["grouping"]
        for finding in fields["findings"]:
            finding["places"] = [redact(place["text"]) for place in finding["places"]]
        return json.dumps({"format": FORMAT, "ok": self.ok, **fields}, indent=1)

    def to_html(self) -> str:
        """Return the report as one page that loads nothing and runs nothing."""
        return page.document(self.title, self._verdict, self.samples, self.overview, self.findings)

    def __repr__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _repr_html_(self) -> str:
        return page.framed(self.to_html())

    @property
    def _sizes(self) -> str:
        return ", ".join(f"{count:,} {split}" for split, count in self.samples.items()) or "Nothing could be read"

    @property
    def _verdict(self) -> str:
        errors = sum(finding.severity == "error" for finding in self.findings)
        tally = f"{counted(errors, 'error')}, {counted(len(self.findings) - errors, 'warning')}."
        return tally if self.findings else "No problems found."

    def _lines(self) -> Iterator[str]:
        yield f"{self.title}: {self._sizes}"
        if chart := self.classes:
            columns = ([f"{count:,}" for count in counts[:_CLASSES_PRINTED]] for counts in chart.counts.values())
            yield from ("", *aligned([[chart.title, *chart.counts], *zip(chart.labels, *columns, strict=False)]))
            yield from _rest(len(chart.labels) - _CLASSES_PRINTED)
        for finding in self.findings:
            yield from ("", f"{finding.severity.upper()} in {finding.split}: {finding.summary}")
            yield from (f"    {place.text}" for place in finding.places[:_PLACES_PRINTED])
            yield from _rest(finding.count - _PLACES_PRINTED if finding.places else 0)
            yield from (f"  {line}" for line in finding.advice.splitlines())
        yield from ("", self._verdict)


def _rest(count: int) -> list[str]:
    return [f"    ... and {count:,} more"] * (count > 0)
