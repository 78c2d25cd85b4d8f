"""The arguments of `TabularDataModule` that decide the encoder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_data_kit.engine.arguments import check_choice, check_count
from lightning_data_kit.errors import DataError, suggestion
from lightning_data_kit.labels.tasks import Task

Scale = Literal["standard", "robust", "quantile"] | None
Tasks = Task | list[Task] | dict[str, Task] | None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The checked arguments. They are plain values, so their ``repr`` is a key to the cache.

    Attributes:
        named: The columns that each of ``target``, ``weight``, ``drop``, ``numeric``, ``categorical``, ``dates``,
            ``vectors`` and ``tags`` names. Without the last two, no lists are used.
        stacked: Whether ``target`` is a list.
        task: For all targets, for each in turn, or for some by name.
        separators: Those that ``tags`` gives, by column.
    """

    named: Mapping[str, list[str]]
    stacked: bool
    task: Tasks
    scale: Scale
    encode: str
    min_count: int | None
    scale_target: bool
    classes: list[Any] | None
    label_map: Mapping[Any, Any]
    missing_target: str = "raise"
    separators: Mapping[str, str] = field(default_factory=dict)
    batch_by: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if isinstance(self.task, list) and len(self.task) != len(self.targets):
            raise DataError(f"task lists {len(self.task)} tasks for {len(self.targets)} targets. Give one for each.")
        for name in self.task if isinstance(self.task, dict) else ():
            if str(name).strip().casefold() not in map(str.casefold, self.targets):
                raise DataError(f"task names {name!r}, which is not a target. {suggestion(str(name), self.targets)}")
        for task in [self.task] if isinstance(self.task, str) else self.tasks:
            check_choice("task", task, ("classification", "regression", None))
        for name, separator in self.separators.items():
            if not (isinstance(separator, str) and separator):
                raise DataError(f"tags must give column {name!r} the text between its tags, not {separator!r}.")
        check_choice("missing_target", self.missing_target, ("raise", "mask"))
        check_choice("scale", self.scale, ("standard", "robust", "quantile", None))
        check_choice("encode", self.encode, ("codes", "one_hot"))
        check_count("min_count", self.min_count)
        if self.classes is not None and (len(self.targets) != 1 or "regression" in self.tasks):
            raise DataError("classes= is for one target with task='classification'.")

    @property
    def targets(self) -> list[str]:
        """The columns to predict."""
        return self.named["target"]

    @property
    def tasks(self) -> list[Task | None]:
        """The task that is given for each target."""
        if isinstance(self.task, dict):
            by_name = {str(name).strip().casefold(): task for name, task in self.task.items()}
            return [by_name.get(name.casefold()) for name in self.targets]
        return [*self.task] if isinstance(self.task, list) else [self.task] * len(self.targets)

    @property
    def masked(self) -> bool:
        """Whether targets may be missing."""
        return self.missing_target == "mask"
