"""Check a DataModule's data and draw its batches. Each kind of data adds what is particular to it in a subclass."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import PIL.Image
from numpy.typing import NDArray

from lightning_data_kit.engine.kind import overrides
from lightning_data_kit.engine.loading.assembler import MOST_SKIPPED, Assembler, Job, error_message
from lightning_data_kit.engine.loading.loader import Loader
from lightning_data_kit.engine.parts.marking import unmarked
from lightning_data_kit.engine.randomness import seed_globals
from lightning_data_kit.engine.run import Run
from lightning_data_kit.engine.selection.sources import describe
from lightning_data_kit.engine.selection.splits import STAGE_OF_SPLIT
from lightning_data_kit.engine.wording import counted
from lightning_data_kit.errors import DataError
from lightning_data_kit.inspection import copies, overview
from lightning_data_kit.inspection.attempts import read_splits, reporting
from lightning_data_kit.inspection.class_findings import class_findings
from lightning_data_kit.inspection.copies import Links
from lightning_data_kit.inspection.copy_findings import find_copies
from lightning_data_kit.inspection.figures import Section
from lightning_data_kit.inspection.findings import MOST_PLACES, Chart, Finding, Place, Severity
from lightning_data_kit.inspection.overview import Glimpse
from lightning_data_kit.inspection.parallel import SAMPLES_IN_A_JOB, in_workers
from lightning_data_kit.inspection.pictures import batch_picture, brief
from lightning_data_kit.inspection.plain_samples import class_of, content_hash, inputs_of, measures
from lightning_data_kit.inspection.pool import Pool
from lightning_data_kit.inspection.report import Report
from lightning_data_kit.inspection.surveys import Look, Survey, glimpses_of
from lightning_data_kit.order.hashing import derive
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.order.plan import Plan
from lightning_data_kit.storage.files import PathLike

_FEW_CLASSES, _REPEATS = 20, 5


class Inspector:
    """Checks and draws samples of any form."""

    noun = "sample"
    counts = "Samples"
    """What is counted by class."""
    examples = 4
    """How many samples of a class the overview shows at most."""
    stray_copies = 0.0
    """The share of a split that may equal samples of another for a warning, and not yet an error."""
    has_groups = True
    """Whether ``group_by`` can keep copies together."""
    remedy = "Remove one of each pair."
    """What to do about a leak if it cannot."""
    links_all_copies = True
    """Whether `links` looks within a split too."""
    near_copies_share_labels = False
    """Whether a near copy with another label is a fault. One word can turn a text's meaning."""

    def __init__(self, run: Run) -> None:
        self.run, self.module, self._skips = run, run.module, run.module.on_error == "skip"
        self.report = Report(type(run.module).__name__)

    def check(self) -> Report:
        """Read everything, and return what was found. This changes the DataModule's arguments, so give it a copy."""
        surveys = self._surveys()
        for survey in surveys:
            with reporting(self.report.findings, survey.split):
                self.module.setup(STAGE_OF_SPLIT[survey.split])
                if len(survey.ids) == self.report.samples[survey.split]:
                    self._batch(survey.split, 0, 0)
        if labeled := [survey for survey in surveys if survey.split != "predict"]:
            self._count_classes(labeled)
            self.examine(labeled)
        self.report.overview = self._overview([survey for survey in labeled or surveys if len(survey.ids)])
        find_copies(self, [survey for survey in labeled if len(survey.ids)])
        self.run.close()
        self.report.findings.sort(key=lambda finding: finding.severity)
        return self.report

    def preview(
        self, split: str, epoch: int, step: int, path: PathLike | None, predictions: Any, min_score: float
    ) -> PIL.Image.Image:
        """Draw a step's batch with any predictions, and write it to a file if one is named."""
        prepared(self.module)
        batch = self._batch(split, epoch, step)
        picture = self.draw(batch) if predictions is None else self.compare(batch, predictions, min_score)
        if path is not None:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            picture.save(path, PIL.Image.registered_extensions().get(Path(path).suffix.lower(), "PNG"))
        return picture

    # What a kind of data may override.

    def survey(self, split: str) -> Survey:
        """Read and transform every sample of a split, as its loader would."""
        ids, assembler = self.ids(split), self.assembler(split)
        with contextlib.closing(assembler):
            jobs = assembler.jobs(Plan(ids, SAMPLES_IN_A_JOB), 0, 0, 0)
            read = functools.partial(self._read, assembler)
            return self.gathered(split, in_workers(read, jobs, len(ids), f"Reading {split}", self.module.num_workers))

    def assembler(self, split: str) -> Assembler:
        """Return what reads a split."""
        return self.run.assembler(split)

    def look(self, sample: Any) -> Look:
        """Fingerprint a sample's inputs, and note its class."""
        return Look(content_hash(inputs_of(sample)), class_of(sample))

    def examine(self, surveys: list[Survey]) -> None:
        """Add the findings and histograms of this kind of data."""

    def links(self, pool: Pool) -> Links:
        """Find the samples that are copies of each other."""
        pairs = copies.repeats(pool.gathered(lambda survey: survey.marks))
        is_varied = (len(pool) - len(pairs)) * _REPEATS > len(pool)  # a few values recur by chance
        return Links.of(pairs if is_varied else None)

    def are_alike(self, pool: Pool, pairs: NDArray) -> NDArray[np.bool_]:
        """Tell which pairs that a chain of `links` joins are copies themselves."""
        return np.ones(len(pairs), bool)

    def units(self, ids: Ids) -> Ids:
        """Return what is split in place of some samples of the training data: by default they themselves."""
        return ids

    def class_names(self, found: Counter[Any]) -> Mapping[Any, Any]:
        """Name the classes that the surveys have counted, in order. Labels that hardly recur are no classes."""
        are_classes = len(found) <= max(_FEW_CLASSES, found.total() / _REPEATS)
        return {label: label for label in sorted(found, key=lambda it: (isinstance(it, str), it)) if are_classes}

    def place(self, split: str, index: int) -> Place:
        """Name a sample's file or line."""
        return Place(describe(self.source(split), index))

    def notes(self, sample: Any) -> Mapping[str, Any]:
        """Measure a sample for the overview."""
        return measures(sample)

    def example(self, split: str, index: int, label: Any) -> Place:
        """Show a sample in the overview, as one of a class or of ``None``."""
        return Place(overview.shortened(brief(self.source(split)[index])))

    def typicality(self, survey: Survey) -> NDArray:
        """Score a split's samples from 0 to 1 as examples for the overview."""
        return np.ones(len(survey.ids), np.float32)

    def sections(self, surveys: list[Survey]) -> list[Section]:
        """Return what the overview has beside examples, classes and parts."""
        return [Section("Fields", overview.measured(glimpses_of(surveys)), self.sampling_note(surveys))]

    def draw(self, batch: Any) -> PIL.Image.Image:
        """Draw a batch: by default a column for each field, and a row for each sample."""
        return batch_picture(batch)

    def compare(self, batch: Any, predictions: Any, min_score: float) -> PIL.Image.Image:
        """Draw a batch beside a model's output, or beside what a model makes of it."""
        raise DataError(
            "preview draws predictions for the batches of DetectionDataModule, SegmentationDataModule and "
            f"ImageClassificationDataModule, and not for a {type(batch).__name__} of {self.report.title}."
        )

    # For subclasses to call.

    def source(self, split: str) -> Any:
        """Return the source that a split's samples come from."""
        return self.run.splits[split].source

    def ids(self, split: str) -> Ids:
        """Return a split's ids in order."""
        return np.sort(self.module.indices(split))

    def sampling_note(self, surveys: list[Survey]) -> str:
        """Say that the notes are on a sample, if they are."""
        return overview.sampling_note((len(survey.ids) for survey in surveys), self.noun)

    def add(
        self, kind: str, severity: Severity, split: str, summary: str, advice: str, ids: Any, places: Iterable[Place]
    ) -> None:
        """Report some cases, if there are any, given each one's sample. Only the first few places are asked for."""
        if len(ids):
            first, distinct = list(itertools.islice(places, MOST_PLACES)), np.unique(ids).tolist()
            self.report.findings.append(Finding(kind, severity, split, summary, advice, len(ids), first, distinct))

    def gathered(self, split: str, looks: Iterable[tuple[int, Look | str]]) -> Survey:
        """Make a survey of each sample's id with its look, and report those that came with a fault in its place."""
        ids, marks, classes, faults = [], [], Counter[Any](), {}
        glimpse, labels = Glimpse(), []
        for index, look in looks:
            if isinstance(look, str):
                faults[index] = look
            else:
                ids.append(index)
                marks.append(look.mark)
                classes.update(look.classes)
                glimpse.add(index, (label for label, count in look.classes.items() if count), look.notes)
                labels.append((look.label or derive(*sorted(map(str, look.classes)))) if look.classes else 0)
        self.report.samples[split] = len(ids) + len(faults)
        self.add(
            "unreadable",
            "warning" if self._skips and len(faults) <= max(MOST_SKIPPED * self.report.samples[split], 1) else "error",
            split,
            f"{counted(len(faults), self.noun)} cannot be used",
            "Fix or remove the files, or change the argument that is named.",
            list(faults),
            map(Place, faults.values()),
        )
        return Survey(split, np.array(ids, np.int64), marks, classes, glimpse, np.array(labels, np.uint64))

    # The inspector's side.

    def _surveys(self) -> list[Survey]:
        """Survey each split that can be read."""
        on_error = self.module.on_error
        if self._skips:  # which would hide the files that set-up leaves out
            self.module.on_error, self.run.sources = "raise", {}
        with contextlib.suppress(DataError):  # reading will say so
            prepared(self.module)
        self.module.on_error = on_error
        return read_splits(self.run, self._surveyed, self.report.findings)

    def _surveyed(self, split: str) -> Survey | None:
        if split not in self.run.splits:
            return None
        survey = self.survey(split)
        self.report.samples.setdefault(split, len(survey.ids))
        return survey

    def _batch(self, split: str, epoch: int, step: int) -> Any:
        with contextlib.closing(Loader(self.run, split, {})) as loader:
            return unmarked(loader.batch_at(epoch, step))

    def _read(self, assembler: Assembler, job: Job) -> list[tuple[int, Look | str]]:
        looks: list[tuple[int, Look | str]] = []
        for index in job.share.ids.tolist():
            seed_globals(index)
            try:
                look = self.look(sample := assembler.fetch(index, job))._replace(notes=self.notes(sample))
                assembler.process(sample, index)
                looks.append((index, look))
            except Exception as error:
                looks.append((index, f"{describe(assembler.source, index)}: {error_message(error)}"))
        return looks

    def _overview(self, surveys: list[Survey]) -> list[Section]:
        """Describe the splits that have samples. A file that fails on its second reading must not cost the findings."""
        if not surveys:
            return []
        try:
            found = sum((survey.classes for survey in surveys), Counter())
            names = dict(sorted(self.class_names(found).items(), key=lambda pair: -found[pair[0]]))
            scores = {survey.split: pd.Series(self.typicality(survey), survey.ids) for survey in surveys}
            sections = [overview.galleries(names, glimpses_of(surveys), scores, self.example, self.examples)]
            sections += [overview.class_balance(self.report.classes)] if self.report.classes else []
            sections.append(overview.parts({it.split: (self.source(it.split), it.ids) for it in surveys}))
            return [section for section in (*sections, *self.sections(surveys)) if section.figures]
        except Exception as error:
            return [Section("No overview", note=error_message(error))]

    def _count_classes(self, surveys: list[Survey]) -> None:
        if not (names := self.class_names(sum((survey.classes for survey in surveys), Counter()))):
            return
        counts = {survey.split: [survey.classes[label] for label in names] for survey in surveys}
        self.report.classes = chart = Chart(f"{self.counts} by class", list(map(str, names.values())), counts)
        self.report.findings += class_findings(chart)


def prepared(module: Any) -> Any:
    """Return a DataModule after its own ``prepare_data``, which may fetch or write the files that it reads."""
    if overrides(module, "prepare_data"):
        module.prepare_data()
    return module
