"""``val_sets`` and ``test_sets``. A copy of the DataModule reads each set, as its ``val`` or ``test``."""

from typing import Any

from lightning_data_kit.engine.selection.splits import STAGE_OF_SPLIT
from lightning_data_kit.engine.selection.splitting import SPLIT_SETTINGS

Run = Any  # which imports this module


def sets_of(run: Run, split: str) -> dict[str, Any]:
    """Return the data of a split's sets by name."""
    return dict(getattr(run.module, f"{split}_sets") or {}) if split in ("val", "test") else {}


def set_names(run: Run) -> list[tuple[str, str]]:
    """Return the split and the name of each set."""
    return [(split, name) for split in ("val", "test") for name in sets_of(run, split)]


def with_set(run: Run, split: str, name: str) -> Run:
    """Return the run of a copy that has all the training data, and one set as its only other split."""
    others = dict.fromkeys([*SPLIT_SETTINGS, "val_sets", "test_sets", "predict"]) | {"split_seed": 0}
    copied = run.view(**others | {split: sets_of(run, split)[name]})
    copied.earlier, copied.shared, copied.set_name = None, run.shared, name
    copied.sources = {key: source for key, source in run.sources.items() if key == "train"}
    return copied


def run_named(run: Run, split: str, name: str | None) -> Run:
    """Return the run that makes a loader's batches: a set's, a member's, or without a name the run itself."""
    if name is None or name in run.members:
        return run if name is None else run.members[name]
    run.kind.fit_all()  # for the copy to share, whose training split has what this run holds out
    return read_set(run, split, name)


def read_set(run: Run, split: str, name: str) -> Run:
    """Return `with_set`, with the set's data read once for all copies."""
    copied, key = with_set(run, split, name), f"{split}/{name}"
    if key in run.sources:
        copied.sources[split] = run.sources[key]
    else:  # which also compares it with the training data, if that has been read
        copied.kind.prepare("fit" if split == "val" and "train" in copied.sources else STAGE_OF_SPLIT[split])
        run.sources[key] = copied.source(split)
    return copied
