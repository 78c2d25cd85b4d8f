"""Find the classes that a split lacks, and those that are spelled in several ways."""

from collections.abc import Iterator

import numpy as np

from lightning_data_kit.engine.wording import counted
from lightning_data_kit.inspection.findings import MOST_PLACES, Chart, Finding, Place
from lightning_data_kit.labels.spelling import lookalikes, respellings

_BETWEEN_WORDS = r"(?<=[^\W\d])[\s_-]+(?=[^\W\d])"  # so that -10 is not 10, nor "BB-" "BB"


def class_findings(chart: Chart) -> Iterator[Finding]:
    """Yield the findings in each split's count of each class."""
    totals = np.sum(list(chart.counts.values()), axis=0)
    if groups := lookalikes(chart.labels, _BETWEEN_WORDS):
        by_name = dict(zip(chart.labels, totals.tolist(), strict=True))
        places = [Place(" and ".join(f"{name!r} ({by_name[name]:,})" for name in own)) for own in groups[:MOST_PLACES]]
        summary = f"{counted(len(groups), 'class')} spelled in several ways"
        merged = respellings(groups[:MOST_PLACES], by_name)
        advice = f"If they are one class, correct the labels or pass label_map={merged}."
        yield Finding("similar_classes", "warning", next(iter(chart.counts)), summary, advice, len(groups), places)
    for split, own in chart.counts.items():
        if lacking := sorted(np.flatnonzero((np.array(own) == 0) & (totals > 0)), key=lambda at: -totals[at]):
            places = [Place(f"{chart.labels[at]!r} ({totals[at]:,} in other splits)") for at in lacking[:MOST_PLACES]]
            summary = f"the split lacks {counted(len(lacking), 'class')}"
            advice = "Add samples, or merge rare classes with label_map. For a split by fraction, try stratify=True."
            yield Finding("missing_class", "warning", split, summary, advice, len(lacking), places)
