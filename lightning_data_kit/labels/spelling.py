"""One spelling for a label, whichever program wrote it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from lightning_data_kit.storage.tables import cells

_WHOLE = re.compile(r"(-?\d+)\.0*")


def spelled(label: Any) -> str:
    """Return a label as text. pandas writes 1 as 1.0 in a column with missing values, and macOS splits accents off."""
    text = label.strip() if isinstance(label, str) else cells.trimmed_text(label)
    text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")
    return whole[1] if "." in text and (whole := _WHOLE.fullmatch(text)) else text


def label_key(label: Any) -> str:
    """Return what two labels of one class have in common: their spelling, with true and false in lower case."""
    text = spelled(label)
    return text.lower() if text.lower() in ("true", "false") else text


def lookalikes(names: Iterable[str], ignored: str = r"[\s._-]") -> list[list[str]]:
    """Return the groups of names that differ only in case, width or what a pattern matches. Letters may well do so."""
    groups, pattern = defaultdict(list), re.compile(ignored)
    for name in names:
        groups[pattern.sub("", unicodedata.normalize("NFKC", name).casefold())].append(name)
    return [group for plain, group in groups.items() if len(group) > 1 and len(plain) > 1]


def respellings(groups: Iterable[list[str]], counts: Mapping[str, int]) -> dict[str, str]:
    """Return the ``label_map`` that merges each group of names into its commonest."""
    kept = [(group, max(group, key=lambda name: counts.get(name, 0))) for group in groups]
    return {name: commonest for group, commonest in kept for name in group if name != commonest}


def missing_markers(labels: Iterable[str]) -> list[str]:
    """Return the labels that programs write for a missing value. Among codes like DE and US, NA is not one."""
    labels = list(labels)
    among_codes = sum(len(label) == 2 and label.isupper() for label in labels) >= min(len(labels), 3)
    markers = {*cells.MISSING_WORDS, "?", ""} - {"none"}
    return [label for label in labels if label.casefold() in markers and not (label == "NA" and among_codes)]
