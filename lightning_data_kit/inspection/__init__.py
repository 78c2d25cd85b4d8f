"""`DataModule.check` and `preview`: the `Inspector` that each kind's ``checks.py`` extends, and what it produces."""

from typing import TYPE_CHECKING

from lightning_data_kit.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_data_kit.inspection.copies import Links
    from lightning_data_kit.inspection.findings import Chart, Finding, Place
    from lightning_data_kit.inspection.inspector import Inspector
    from lightning_data_kit.inspection.pictures import MOST_SAMPLES, table_picture
    from lightning_data_kit.inspection.pool import Pool
    from lightning_data_kit.inspection.report import Report
    from lightning_data_kit.inspection.surveys import Look, Survey
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = [
    "MOST_SAMPLES",
    "Chart",
    "Finding",
    "Inspector",
    "Links",
    "Look",
    "Place",
    "Pool",
    "Report",
    "Survey",
    "table_picture",
]
