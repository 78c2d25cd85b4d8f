"""Has a kind read the data of a split, alone or in parts, and checks what it gives."""

from typing import Any

from lightning_data_kit.engine.arguments import shown
from lightning_data_kit.engine.dataset_dict import labeled_splits, unread_splits
from lightning_data_kit.engine.kind import overrides
from lightning_data_kit.engine.parts.part import Part, parts_in
from lightning_data_kit.engine.parts.reading import leaves_validation_open, read_parts
from lightning_data_kit.engine.selection.splits import argument_of
from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import working


def open_source(run: Any, split: str) -> None:
    """Add a split's source to a run's ``sources``."""
    data = getattr(run.module, argument_of(split))
    outer, run.opening = run.opening, split  # opening one split may open another
    try:
        parts = parts_in(data, run.kind.takes_part_dicts)
        with working(f"Reading the {split} data"):
            source = read_parts(run, parts, split) if parts else run.kind.open(data, split)
    finally:
        run.opening = outer
    if run.kind.has_random_access:
        _check_source(run, source, data, argument_of(split))
    run.sources[split] = source
    if split == "train" and not overrides(run.module, "read"):
        _name_unread_splits(run, parts)


def _name_unread_splits(run: Any, parts: list[Part]) -> None:
    takes_val = bool(parts) and leaves_validation_open(run.module)
    for number, data in enumerate([part.data for part in parts] or [run.module.data]):
        read = ["train", "val"] if takes_val and "val" in labeled_splits(data) else ["train"]
        if text := unread_splits(data, run.module, read):
            run.summarize(f"unread splits {number}", text)


def _check_source(run: Any, source: Any, data: Any, argument: str) -> None:
    if isinstance(source, str | bytes) or not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise DataError(
            f"{type(run.module).__name__}.read gave {shown(source)} for {argument}. It must return the samples: "
            "anything with __len__ and __getitem__."
        )
    if not len(source):
        raise DataError(f"{argument}={shown(data)} holds no samples.")
