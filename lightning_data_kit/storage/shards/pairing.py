"""Gather a tar's members into samples, in whatever order they lie and whatever dots their names hold."""

import collections
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError

Suffixes = dict[str, Sequence[str]]
Finder = Callable[[Iterable[Iterable[str]], Collection[str]], list[str]]
"""Given tiers of suffixes, and those that are taken, returns the first tier's that other members end with."""

_NOTES = ("json", "txt")  # without the rest of a sample, these are about the shard itself


@dataclass(frozen=True)
class Members:
    """Says which of a sample's members are read, and in which roles. A subclass can choose them by what it finds.

    Attributes:
        suffixes: For each role, what its member's name ends with. Every sample has a member in the first role.
        optional: The roles that a sample may lack.
        unread: Roles whose members are only told apart from the others.
    """

    suffixes: tuple[tuple[str, str | None], ...]
    optional: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()

    @property
    def roles(self) -> list[str]:
        """The roles that are read."""
        return [role for role, _ in self.suffixes if role not in self.unread]

    def choose(self, find: Finder) -> Suffixes:
        """Return each role's suffixes in one shard."""
        return {role: [suffix.lower().lstrip(".")] if suffix else [] for role, suffix in self.suffixes}

    def advice(self, role: str) -> str:
        """Say how to name a role's member."""
        return f"Name the member to read as {role!r}."


class PairingError(DataError):
    """A sample lacks a member, or has two for one role."""


class Paired(NamedTuple):
    """One shard's samples, in the order of their first members."""

    keys: pa.Array
    rows: NDArray[np.int64]  # for each sample and role, the member's row in the index, or -1


def pair(index: pa.RecordBatch, members: Members, shard: str) -> Paired:
    """Find the samples of one shard.

    A sample's key is its members' names without their suffixes: WebDataset's key, and what a field has before its
    suffix. Python only sees each distinct field, of which most shards have two or three.
    """
    fields, field_codes = index["field"].dictionary.to_pylist(), index["field"].indices.to_numpy()
    keys, key_codes = index["key"].dictionary, index["key"].indices.to_numpy().astype(np.int64)
    counts = np.bincount(field_codes, minlength=len(fields))
    claims = _claims(fields, members, counts * 2 > len(keys))
    roles = members.roles
    role_codes = np.array([roles.index(role) if role in roles else -1 for role, _ in claims], int)[field_codes]
    middles, middle_codes = np.unique([middle for _, middle in claims] or [""], return_inverse=True)
    used = np.flatnonzero(role_codes >= 0)
    samples, numbers = np.unique((key_codes * len(middles) + middle_codes[field_codes])[used], return_inverse=True)
    rows = np.full((len(samples), len(roles)), -1)
    rows[numbers, role_codes[used]] = used
    names = keys.take(samples // len(middles))
    if middles[-1]:
        names = pc.binary_join_element_wise(names, pa.array(middles[samples % len(middles)]), "")

    def fault(problem: str, role: int) -> DataError:
        listing = ", ".join(f"{fields[code]!r} ({counts[code]:,})" for code in np.argsort(-counts, kind="stable")[:12])
        return PairingError(f"In {shard}, {problem}. Its members end in: {listing}. {members.advice(roles[role])}")

    if len(twice := np.flatnonzero(rows[numbers, role_codes[used]] != used)):
        number, role = numbers[twice[0]], role_codes[used[twice[0]]]
        both = " and ".join(repr(fields[field_codes[row]]) for row in (used[twice[0]], rows[number, role]))
        raise fault(f"{names[number].as_py()!r} has two members that could be its {roles[role]}: {both}", role)
    if len(index) and (missing := _missing(rows >= 0, names, members)):
        raise fault(*missing)
    kept = np.flatnonzero(rows[:, 0] >= 0)
    kept = kept[np.argsort(index["offset"].to_numpy()[rows[kept, 0]], kind="stable")]
    return Paired(names.take(kept), rows[kept])


def _missing(present: NDArray[np.bool_], names: pa.Array, members: Members) -> tuple[str, int] | None:
    """Say what a sample lacks, and in which role, given whether each sample has a member in each role."""
    roles, has_first = members.roles, present[:, 0]
    if not has_first.any():
        return f"there is no {roles[0]}", 0
    for role, name in enumerate(roles):
        if name in members.optional:
            continue
        if len(lacking := np.flatnonzero(has_first & ~present[:, role])):
            share = f"{len(lacking):,} of {has_first.sum():,}"
            return f"{names[lacking[0]].as_py()!r} has no {name} ({share} lack one)", role
        if not name.endswith(_NOTES) and len(alone := np.flatnonzero(~has_first & present[:, role])):
            return f"{names[alone[0]].as_py()!r} has a {name} but no {roles[0]}", 0
    return None


def _claims(fields: list[str], members: Members, is_common: NDArray[np.bool_]) -> list[tuple[str | None, str]]:
    """Return each field's role, and the part of it that belongs to the key."""
    endings = [_endings(field.lower()) for field in fields]

    def find(tiers: Iterable[Iterable[str]], taken: Collection[str]) -> list[str]:
        free = {ending for some in endings for ending in takewhile(lambda ending: ending not in taken, some)}
        return next(filter(None, ([suffix for suffix in tier if suffix in free] for tier in tiers)), [])

    chosen = members.choose(find)
    role_of = {suffix: role for role, suffixes in chosen.items() for suffix in suffixes}
    claims: list[tuple[str | None, str]] = []
    for field, some in zip(fields, endings, strict=True):
        suffix = next((ending for ending in some if ending in role_of), None)
        claims.append((None, "") if suffix is None else (role_of[suffix], f".{field}"[: -len(suffix) - 1]))
    # Beside a.jpg and a.png, a.depth.png is another field of "a" if most samples have one and none has a.depth.jpg.
    roles_with: dict[str, set[str | None]] = collections.defaultdict(set)
    for role, middle in claims:
        roles_with[middle] |= {role} - {None}
    return [
        (None, "") if middle and common and len(roles_with[middle]) == 1 < len(roles_with[""]) else (role, middle)
        for (role, middle), common in zip(claims, is_common, strict=True)
    ]


def _endings(field: str) -> list[str]:
    """Return ``a.b.c``, ``b.c`` and ``c``."""
    parts = field.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]
