"""The groups of ``batch_by``, such as the rows of one query, which stay in one split, one batch and one rank."""

import itertools
from collections.abc import Mapping

import numpy as np
import pandas as pd

from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import Ids, Order, listed, permutation, spans
from lightning_data_kit.order.plan import GroupedBatches
from lightning_data_kit.tabular.source import TableSource


def group_numbers(source: TableSource) -> Ids:
    """Return each row's group, numbered from 0 in the order of their first rows."""
    return pd.factorize(source.groups, use_na_sentinel=False)[0]


def refuse_torn(source: TableSource, numbers: Ids, splits: Mapping[str, Order]) -> None:
    """Refuse splits that separate a group's rows, as a column or lists of ids can."""
    rows = {split: listed(ids) for split, ids in splits.items()}
    for (first, own), (second, other) in itertools.combinations(rows.items(), 2):
        if len(torn := own[np.isin(numbers[own], numbers[other])]):
            mate = other[numbers[other] == numbers[torn[0]]][0]
            raise DataError(
                f"batch_by keeps a group in one split, but {source.where(torn[0])} is in {first}, and "
                f"{source.where(mate)} of the same group is in {second}. Move the group to one split."
            )


class GroupedRows:
    """A split's rows by group. Within a group they keep the order of the table."""

    def __init__(self, numbers: Ids, ids: Order) -> None:
        rows = np.sort(listed(ids))
        self._rows = rows[np.argsort(numbers[rows], kind="stable")]
        self._edges = np.flatnonzero(np.diff(numbers[self._rows], prepend=-1, append=-1))

    def __len__(self) -> int:
        return len(self._edges) - 1

    def in_order(self, size: int) -> GroupedBatches:
        """Return the groups as the table has them, ``size`` to a step."""
        return GroupedBatches(self._rows, self._edges, size)

    def shuffled(self, size: int, key: int) -> GroupedBatches:
        """Return the groups in a random order that depends on the key alone."""
        groups = listed(permutation(len(self), key))
        sizes = np.diff(self._edges)[groups]
        return GroupedBatches(self._rows[spans(self._edges[groups], sizes)], np.append(0, np.cumsum(sizes)), size)
