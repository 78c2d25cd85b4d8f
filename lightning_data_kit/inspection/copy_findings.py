"""Turn the copies that an inspector has found into findings, and into groups for ``group_by``."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.engine.parts.layout import layout_of
from lightning_data_kit.engine.selection.groups import ACROSS_PARTS, ALONE, Groups, lookup_in
from lightning_data_kit.engine.selection.splitting import is_id_list
from lightning_data_kit.engine.wording import counted
from lightning_data_kit.errors import DataError
from lightning_data_kit.inspection import copies
from lightning_data_kit.inspection.copies import Links, Places
from lightning_data_kit.inspection.findings import Place, Severity
from lightning_data_kit.inspection.pool import Pool
from lightning_data_kit.order.splits import components, greatest_in_group

Inspector = Any  # which imports this module

_GROUP_THEM = (
    "Keep copies in one split with group_by=report.groups(), or run `ldk check --groups groups.json` and set "
    "group_by to that file."
)


def find_copies(inspector: Inspector, surveys: list[Any]) -> None:
    """Add to an inspector's report the copies in the splits that have samples, and their groups."""
    if not surveys:
        return
    report, pool = inspector.report, Pool(surveys, inspector.run.splits.is_separate)
    found = _CopyFindings(inspector, pool, inspector.links(pool))
    found.report()
    if not inspector.has_groups:
        report.grouping = f"group_by cannot keep the copies of a {report.title} together. {inspector.remedy}"
    elif surveys[0].split == "train":
        try:
            report.grouping = found.groups()
        except DataError as error:
            report.grouping = str(error)


class _CopyFindings:
    """Says which samples have a copy in another split, in their own, or under another label."""

    def __init__(self, inspector: Inspector, pool: Pool, links: Links) -> None:
        self._inspector, self._pool, self._links = inspector, pool, links
        self._same = components(len(pool), *links.where(links.is_exact)[:2])
        self._alike = components(len(pool), links.copies, links.originals)

    def report(self) -> None:
        """Add the findings."""
        pool = self._pool
        in_groups = np.flatnonzero(np.bincount(self._alike)[self._alike] > 1)
        members = {survey.split: in_groups[pool.owners[in_groups] == at] for at, survey in enumerate(pool.surveys)}
        for known, held_out in itertools.combinations(members, 2):
            self._report_leaks(known, held_out, members[known], members[held_out])
        if self._inspector.links_all_copies:
            for own in members.values():
                self._report_repeats(own)
            self._report_labels(in_groups)

    def groups(self) -> Groups:
        """Return the groups of copies in the training data, joined with those of ``group_by``."""
        pool, run = self._pool, self._inspector.run
        source, earlier = run.source("train"), run.module.group_by
        layout = layout_of(source)
        sources, edges = (layout.sources, layout.edges) if layout else ([source], [0, len(source)])
        is_cut = [not piece.is_validation for piece in layout.pieces] if layout else [True]
        pieces = np.repeat(np.arange(len(sources)), np.diff(edges))
        places = np.flatnonzero(pool.origins == 0)
        ids = self._inspector.units(pool.ids[places])
        places, ids = (some[np.array(is_cut)[pieces[ids]]] for some in (places, ids))
        pairs = [ids[copies.repeats(self._alike[places])]]
        for own, start in itertools.compress(zip(sources, edges, strict=False), is_cut):
            if isinstance(earlier, Groups):
                numbers = earlier.numbers(own)
                grouped = np.flatnonzero(numbers > ACROSS_PARTS)
                pairs.append(start + grouped[copies.repeats(numbers[grouped])])
        roots = components(len(pieces), *np.concatenate(pairs).T)
        numbers = np.where(np.bincount(roots)[roots] > 1, roots + 1, ALONE)
        if layout:
            numbers[greatest_in_group(pieces, roots.astype(np.uint64)) != pieces[roots]] = ACROSS_PARTS
        each = zip(sources, np.split(numbers, edges[1:-1]), strict=True)
        return Groups.of(list(itertools.compress(each, is_cut)), lookup_in(earlier), run.module.split_column)

    def _report_leaks(self, known: str, held_out: str, theirs: Places, own: Places) -> None:
        inspector = self._inspector
        same, alike = (copies.equal(roots[theirs], roots[own]) for roots in (self._same, self._alike))
        advice = f"These make the model's scores too good. {self._remedy(known, held_out)}"
        exact = np.column_stack([own[same >= 0], theirs[same[same >= 0]]])
        is_stray = len(exact) <= inspector.stray_copies * inspector.report.samples[held_out]
        self._add("leak", "warning" if is_stray else "error", exact, f"also in {known}", advice)
        if len(chained := own[(same < 0) & (alike >= 0)]):
            self._add("near_leak", "warning", self._near_pairs(chained, theirs), f"with a near copy in {known}", advice)

    def _near_pairs(self, chained: Places, theirs: Places) -> Places:
        """Pair samples with the place where their chain enters another split, if they are still like it.

        Each frame of a video is like the next, but its last frames are no copies of its first.
        """
        pairs = np.column_stack([self._links.copies, self._links.originals])
        is_theirs = np.isin(pairs, theirs)
        ends, entries = np.concatenate([pairs[is_theirs[:, 1]], pairs[is_theirs[:, 0], ::-1]]).T
        roots = components(len(self._pool), *pairs[~is_theirs.any(axis=1)].T)
        direct, nearest = copies.equal(ends, chained), copies.equal(roots[ends], roots[chained])
        found = np.column_stack([chained, entries[np.where(direct >= 0, direct, nearest)]])
        return self._confirmed(found, direct >= 0)

    def _confirmed(self, pairs: Places, is_sure: NDArray[np.bool_]) -> Places:
        """Return the pairs that are known to be copies, and those of the others that prove to be."""
        kept = is_sure.copy()
        if not is_sure.all():
            kept[~is_sure] = self._inspector.are_alike(self._pool, pairs[~is_sure])
        return pairs[kept]

    def _remedy(self, *splits: str) -> str:
        run = self._inspector.run
        if not self._inspector.has_groups:
            return self._inspector.remedy
        for split in splits:
            if run.splits.is_separate(split):
                return f"Remove one of each pair: {split} is separate data, so group_by cannot move them."
            if is_id_list(getattr(run.module, split, None)):
                return f"Move or remove one of each pair: {split} is a list of ids, so group_by cannot move them."
        layout = layout_of(run.source("train"))
        if layout and any(piece.is_validation for piece in layout.pieces):
            return f"Remove those in a part's own validation split, which group_by cannot move. {_GROUP_THEM}"
        if column := run.module.split_column:
            return f"Correct column {column!r} where it separates them, since group_by cannot move those. {_GROUP_THEM}"
        return _GROUP_THEM

    def _report_repeats(self, own: Places) -> None:
        advice = "These count more than once. Remove the repeats, unless they are intended."
        exact = copies.repeats(self._same[own])
        self._add("duplicate", "warning", own[exact], "repeated within the split", advice)
        distinct = own[copies.others(len(own), exact)]
        near = self._closest(distinct[copies.repeats(self._alike[distinct])], own)
        self._add("near_duplicate", "warning", near, "nearly repeated within the split", advice)

    def _report_labels(self, places: Places) -> None:
        """Report the copies whose label is not that of the first of them."""
        pool = self._pool
        if any(survey.labels is None for survey in pool.surveys):
            return
        labels = pool.gathered(lambda survey: survey.labels)
        places = places[labels[places] != 0]
        roots = self._alike if self._inspector.near_copies_share_labels else self._same
        pairs = places[copies.repeats(roots[places])]
        pairs = pairs[labels[pairs[:, 0]] != labels[pairs[:, 1]]]
        pairs = self._confirmed(pairs, self._same[pairs[:, 0]] == self._same[pairs[:, 1]])
        for owner in range(len(pool.surveys)):
            own, advice = pairs[pool.owners[pairs[:, 0]] == owner], "Decide which label is right, and keep one copy."
            self._add("conflicting_labels", "warning", own, "with a copy that has another label", advice)

    def _closest(self, pairs: Places, among: Places) -> Places:
        """Give each sample a partner that it was compared with, where it has one, and put those pairs first."""
        near = self._links.where(~self._links.is_exact)
        ends, partners = np.append(near.copies, near.originals), np.append(near.originals, near.copies)
        kept = np.isin(partners, among)
        found = copies.equal(ends[kept], pairs[:, 0])
        pairs[found >= 0, 1] = partners[kept][found[found >= 0]]
        return pairs[np.argsort(found < 0, kind="stable")]

    def _add(self, kind: str, severity: Severity, pairs: NDArray, fault: str, advice: str) -> None:
        inspector, pool = self._inspector, self._pool

        def both(pair: NDArray) -> Place:
            first, second = (inspector.place(*pool.sample(place)) for place in pair)
            text = f"{first.text} and {second.text}"
            return Place(text, first.thumbnails + second.thumbnails, first.excerpts + second.excerpts)

        if len(pairs):
            split, summary = pool.sample(pairs[0, 0])[0], f"{counted(len(pairs), inspector.noun)} {fault}"
            inspector.add(kind, severity, split, summary, advice, pool.ids[pairs[:, 0]], map(both, pairs))
