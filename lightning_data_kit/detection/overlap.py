"""Keep the images of separate held-out annotations out of training."""

from collections.abc import Iterable

from lightning_data_kit.annotations.source import BoxSource
from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.storage.files import Location


def not_held_out(root: Location, names: list[str], held_out: Iterable[BoxSource]) -> list[str]:
    """Return those files below a folder that none of some sources has."""
    taken = {path for source in held_out for path in source.paths()}
    return [name for name, path in zip(names, root.resolved(names), strict=True) if path not in taken]


def check_apart(train: BoxSource, ids: Ids, held_out: BoxSource, split: str, argument: str) -> None:
    """Refuse held-out annotations that name training images, unless they are, on purpose, the very same data."""
    trained = set(train.root.resolved(train.names[ids].tolist()))
    shared = [name for name, path in zip(held_out.names, held_out.paths(), strict=True) if path in trained]
    if shared and held_out.fingerprint != train.fingerprint:
        raise DataError(
            f"{len(shared):,} images of {split}={argument} are also trained on:{first_few(shared, len(shared))}\n"
            f"Remove them from one of the tables. If they are other images of the same names, pass {split}_images=."
        )
