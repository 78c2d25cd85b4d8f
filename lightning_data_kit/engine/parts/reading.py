"""Check the arguments that hold parts, and read each part with a copy of the kind."""

import contextlib
from collections.abc import Iterator
from typing import Any

from lightning_data_kit.engine.parts.layout import Layout, Piece
from lightning_data_kit.engine.parts.part import Part, names_of_parts, parts_in
from lightning_data_kit.engine.selection.splits import argument_of
from lightning_data_kit.engine.selection.splitting import DEFAULT_VAL, is_auto, is_fraction
from lightning_data_kit.errors import DataError


def check_parts(module: Any, takes_parts: bool, plain: bool) -> None:
    """Refuse parts where they cannot be used, and weights that make no sense."""
    held_out = held_out_parts(module, plain)
    parts = parts_in(module.data, plain)
    if parts_in(module.predict):
        raise DataError(
            "predict takes one dataset, not a Part. Pass the data itself, or the parts as test with predict='test'."
        )
    if (parts or held_out) and not takes_parts:
        raise DataError(f"{type(module).__name__} takes no Part. Join the data first, or use CombinedDataModule.")
    if any(part.weight is not None for part in held_out):
        raise DataError("Held-out samples are each scored once, so a Part of val or test takes no weight.")
    names_of_parts(parts)
    weights = [part.weight for part in parts if part.weight is not None]
    if weights and (len(weights) < len(parts) or not any(weights)):
        raise DataError("Weights are shares of an epoch, so give one to every Part or to none, and not 0 to all.")
    for name in ("sampler", "batch_sampler") if weights else ():
        if getattr(module, name) is not None:
            raise DataError(f"The parts' weights decide what an epoch draws, and so does {name}. Leave one out.")


def refuse_weights(module: Any, reason: str) -> None:
    """Refuse weighted parts, for a reason that follows an "and" in the message."""
    if any(part.weight is not None for part in parts_in(module.data)):
        raise DataError(f"The parts' weights draw some samples again and others not, and {reason}. Leave one out.")


def held_out_parts(module: Any, plain: bool) -> list[Part]:
    """Return the parts of ``val``, ``test``, ``val_sets`` and ``test_sets``."""
    sets = [data for given in (module.val_sets, module.test_sets) for data in dict(given or {}).values()]
    return [part for data in (module.val, module.test, *sets) for part in parts_in(data, plain)]


def leaves_validation_open(module: Any) -> bool:
    """Tell whether ``val`` is left to the data, so that a part's own validation split is used."""
    is_default = is_fraction(module.val) and module.val == DEFAULT_VAL and is_auto(module.hparams.get("val", "auto"))
    return bool(is_default and not (module.folds or module.split_column))


def read_parts(run: Any, parts: list[Part], split: str) -> Any:
    """Return the one source of some parts, with its ``part_layout``."""
    pieces, may_declare = [], split == "train" and leaves_validation_open(run.module)
    for number, (part, name) in enumerate(zip(parts, names_of_parts(parts), strict=True)):
        with naming(name):
            pieces.append(Piece(number, name, _read(run, part, name, split)))
            if may_declare and run.view(data=part.data).kind.declares_validation():
                pieces.append(Piece(number, name, _read(run, part, name, "val"), is_validation=True))
    source = run.kind.joined(layout := Layout(pieces), split)
    source.part_layout = layout
    return source


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Say in an error which part it is about."""
    try:
        yield
    except DataError as error:
        error.args = (f"In the part {name!r}: {error}",)
        raise


def _read(run: Any, part: Part, name: str, split: str) -> Any:
    view = run.view(**{argument_of(split): part.data})
    view.opening, view.kind.run = split, run
    before = run.summaries
    source = view.kind.open_part(part, split)
    new = {f"{topic} {name}": text for topic, text in run.summaries.items() if text is not before.get(topic)}
    run.summaries = before | new
    if not len(source):
        raise DataError("it holds no samples.")
    return source
