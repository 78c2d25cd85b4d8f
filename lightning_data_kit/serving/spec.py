"""All that a `Preprocessor` is made from, and how that is found in a checkpoint of any release.

Format 1 of its file is a JSON object:

- ``format``, ``version``: mark it.
- ``task``, ``arguments``, ``needs``: as in ``engine/preprocessing.py``. An argument that is absent has its default.
- ``learned``: classes, encoders, vocabularies and pixel statistics, as in the DataModule's state.
- ``trained``: for images, the state's ``normalization`` and ``pixel_format``, which arguments must not contradict.
"""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any, Self

from lightning_data_kit.engine.progress.state import FORMAT as STATE_FORMAT
from lightning_data_kit.engine.progress.state import State, checked_format, find_state
from lightning_data_kit.errors import DataError, ResumeError, suggestion
from lightning_data_kit.serving.server import Server

FORMAT = "lightning_data_kit.Preprocessor"
VERSION = 1

_SERVERS = {  # imported on demand, so that serving tables needs no OpenCV
    "images": ("images", "ImageServer"),
    "classification": ("images", "ClassificationServer"),
    "detection": ("images", "DetectionServer"),
    "segmentation": ("images", "SegmentationServer"),
    "table": ("tables", "TableServer"),
    "series": ("series", "SeriesServer"),
    "text": ("texts", "TextServer"),
    "language_model": ("texts", "PromptServer"),
}
_TASK_BY_LEARNED = (
    ({"encoder"}, "table"),
    ({"series"}, "series"),
    ({"tokenizer", "classes"}, "text"),
    ({"tokenizer"}, "language_model"),
    ({"categories"}, "detection"),
    ({"num_classes"}, "segmentation"),
    ({"task", "columns"}, "classification"),
)
_OUR_CLASSES = {
    f"{name}DataModule"
    for name in (
        *("Image", "Shard", "ImageClassification", "Detection", "Segmentation"),
        *("Tabular", "TimeSeries", "Text", "LanguageModel"),
    )
}


@dataclasses.dataclass(frozen=True)
class Spec:
    """The entries of the file."""

    task: str
    arguments: State
    needs: list[str]
    learned: State
    trained: State

    @classmethod
    def of_checkpoint(cls, checkpoint: Mapping[str, Any], member: str | None) -> Self:
        """Find it in a checkpoint, or in a DataModule's state."""
        state = dict(checkpoint) if checkpoint.get("format") == STATE_FORMAT else find_state(checkpoint)
        if state is None:
            raise ResumeError(
                "This checkpoint holds no lightning_data_kit DataModule. Pass one as datamodule= to the Trainer, and "
                "save without save_weights_only. Or use Preprocessor.from_datamodule(dm)."
            )
        saved = checkpoint.get("datamodule_hyper_parameters")
        members = checked_format(state).get("members", {})
        if members or member is not None:
            if member not in members:
                advice = f"Pass member=, one of {list(members)}." if members else "Leave member out."
                raise DataError(f"The checkpoint is of a {state['class']}. {advice}")
            state, saved = members[member], None
        record = state.get("preprocessing") or _record_of_older(state, saved)
        trained = {name: state[name] for name in ("normalization", "pixel_format") if name in state}
        return cls(record["task"], record["arguments"], record["needs"], state["learned"], trained)

    @classmethod
    def of_file(cls, content: Any, origin: object) -> Self:
        """Check what a file holds."""
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise DataError(f"{origin} is no saved Preprocessor. For a checkpoint, use Preprocessor.from_checkpoint.")
        if content.get("version") != VERSION:
            raise DataError(
                f"{origin} has format version {content.get('version')}, but this release reads {VERSION}. Upgrade "
                "lightning_data_kit."
            )
        try:
            return cls(*(content[field.name] for field in dataclasses.fields(cls)))
        except KeyError as error:
            raise DataError(f"{origin} is damaged: it has no {error}. Save it again.") from None

    def for_file(self) -> State:
        """Return what `of_file` takes."""
        return {"format": FORMAT, "version": VERSION, **vars(self)}

    def server(self, given: Mapping[str, Any]) -> Server:
        """Return what makes the batches, with these arguments and hooks in place of the saved ones."""
        server = server_class(self.task)
        defaults = {**server.kind_class.preprocessing_defaults, **dict.fromkeys(server.hooks)}
        if unknown := [name for name in given if name not in defaults]:
            raise DataError(f"{unknown[0]} has no effect on this Preprocessor. {suggestion(unknown[0], defaults)}")
        if unknown := [name for name in (*self.arguments, *self.needs) if name not in defaults]:
            raise DataError(f"The saved {unknown[0]} is unknown to this release. Upgrade lightning_data_kit.")
        if missing := [name for name in self.needs if name not in given]:
            without = ", ".join(f"{name}={defaults[name]!r}" for name in missing if name != "tokenizer")
            advice = f" To go without, pass {without}." * bool(without)
            advice += " A Hugging Face tokenizer may also be named, as 'hf:name'." * ("tokenizer" in missing)
            raise ResumeError(
                f"Evaluation depended on {', '.join(missing)}, which could not be saved. Pass what the DataModule "
                f"had, by name, with a function for a method.{advice} Or use Preprocessor.from_datamodule(dm)."
            )
        return server({**defaults, **self.arguments, **given}, self.learned, self.trained)


def server_class(task: str) -> type[Server]:
    """Return the class that serves a task."""
    if task not in _SERVERS:
        raise DataError(f"The task {task!r} is unknown to this release. Upgrade lightning_data_kit.")
    module, name = _SERVERS[task]
    found: type[Server] = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    return found


def _record_of_older(state: State, saved: Mapping[str, Any] | None) -> State:
    """Make the record for a state without one, from the hyperparameters. Those of a subclass do not tell all."""
    tasks = [task for keys, task in _TASK_BY_LEARNED if keys <= state["learned"].keys()]
    if (task := next(iter(tasks), "images" if "normalization" in state else None)) is None:
        raise DataError(
            f"The samples of a {state['class']} are made by your own code, so there is nothing to preprocess. Call "
            "that code, and your eval_transforms."
        )
    server, is_ours = server_class(task), state["class"] in _OUR_CLASSES
    defaults, given = server.kind_class.preprocessing_defaults, (saved or {}).get("init_args", saved or {})
    arguments = {name: given[name] for name in defaults if name in given} | server.arguments_in(state, is_ours)
    needs = {name for name in state["unsaved"] if name in defaults}
    if arguments.get("eval_transforms"):
        needs.add("eval_transforms")
    if not is_ours or saved is None:
        needs |= defaults.keys() - arguments.keys()
    if not is_ours:
        needs |= {"read", "collate"}
    kept = {name: value for name, value in arguments.items() if name not in needs}
    return {"task": task, "arguments": kept, "needs": sorted(needs)}
