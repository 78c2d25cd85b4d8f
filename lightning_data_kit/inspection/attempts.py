"""Read as much of each split as can be read, and turn what would stop a run into findings."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lightning_data_kit.engine.loading.assembler import error_message
from lightning_data_kit.engine.run import Run
from lightning_data_kit.engine.selection.splits import SPLITS
from lightning_data_kit.inspection.findings import Finding, Severity
from lightning_data_kit.storage.refusals import noting


def read_splits(run: Run, read: Callable[[str], Any], findings: list[Finding]) -> list[Any]:
    """Return what is read of each split. If set-up refuses one, report that, and see whether the rest can be read."""
    module, on_error = run.module, run.module.on_error

    def tried(work: Callable[[str], Any], split: str) -> Any:
        module.on_error = "raise"
        with reporting(findings, split, "warning" if on_error == "skip" else "error"):
            return work(split)
        module.on_error = "skip"
        with reporting(findings, split):
            return work(split)

    for split in filter(run.splits.is_separate, SPLITS[1:]):  # so that no split's faults hide another's
        tried(run.splits.require, split)
    results = [result for split in SPLITS if (result := tried(read, split))]
    module.on_error = on_error
    return results


@contextlib.contextmanager
def reporting(findings: list[Finding], split: str, severity: Severity = "error") -> Iterator[None]:
    """Add a finding for any error, and for each fault that was noted and read on from."""
    with noting() as noted:
        try:
            yield
        except Exception as error:
            _refused(findings, split, error, severity)
        finally:
            for fault in noted:
                _refused(findings, split, fault, "error")


def _refused(findings: list[Finding], split: str, error: Exception, severity: Severity) -> None:
    """Report an error once, however many splits it stops."""
    if earlier := next((other for other in findings if other.advice == error_message(error)), None):
        earlier.severity = min(earlier.severity, severity)
    else:
        findings.append(Finding("refused", severity, split, "the DataModule refuses this data", error_message(error)))
