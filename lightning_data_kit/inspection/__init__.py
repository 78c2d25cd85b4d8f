"""What checks and previews are made of, whatever the kind of data: the report, the search for copies, and pictures."""

from lightning_data_kit.inspection.findings import Finding
from lightning_data_kit.inspection.report import Report

__all__ = ["Finding", "Report"]
