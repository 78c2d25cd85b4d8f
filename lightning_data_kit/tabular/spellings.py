"""Find the categories of a table that are spelled in several ways."""

from collections.abc import Iterator

from lightning_data_kit.engine.wording import counted
from lightning_data_kit.inspection.findings import MOST_PLACES, Finding, Place
from lightning_data_kit.labels.classes import misspelled
from lightning_data_kit.tabular.encoder import TabularEncoder


def category_findings(encoder: TabularEncoder) -> Iterator[Finding]:
    """Yield a finding for each column in which two spellings of a word have each got a code."""
    for column in encoder.categories:
        if groups := misspelled(column.values):
            summary = f"{counted(len(groups), 'value')} of column {column.name!r} spelled in several ways"
            advice = "The model takes them for unrelated categories. If they mean the same, correct the cells."
            places = [Place(" and ".join(map(repr, group))) for group in groups[:MOST_PLACES]]
            yield Finding("similar_categories", "warning", "train", summary, advice, len(groups), places)
