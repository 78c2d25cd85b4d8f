"""Copy the samples of a stream that fills one object again for each."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from lightning_data_kit.engine.content import content_digest
from lightning_data_kit.engine.loading.copying import copied


def unshared(samples: Iterator[Any]) -> Iterator[Any]:
    """Return samples that can be kept, also from a stream that fills one dict or array again for each."""
    first = list(islice(samples, 1))
    kept = copied(first)
    rest = chain(list(islice(samples, 1)), samples)
    return chain(kept, map(copied, rest)) if _differ(kept, first) else chain(first, rest)


def _differ(original: Any, copy: Any) -> bool:
    if original is copy:
        return False
    if type(original) is type(copy) and isinstance(copy, dict | list | tuple):
        members = (value.items() if isinstance(value, dict) else value for value in (original, copy))
        return len(original) != len(copy) or any(map(_differ, *members))
    return content_digest(original) != content_digest(copy)
