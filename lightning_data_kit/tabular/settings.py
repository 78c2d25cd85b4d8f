"""The arguments of `TabularDataModule` that decide the encoder."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from lightning_data_kit.engine.arguments import check_choice, check_count
from lightning_data_kit.errors import DataError
from lightning_data_kit.labels.tasks import Task

Scale = Literal["standard", "robust", "quantile"] | None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The checked arguments. They are plain values, so their ``repr`` is a key to the cache.

    Attributes:
        named: The columns that each of ``target``, ``weight``, ``drop``, ``numeric``, ``categorical`` and ``dates``
            names.
        stacked: Whether ``target`` is a list.
    """

    named: Mapping[str, list[str]]
    stacked: bool
    task: Task | None
    scale: Scale
    encode: str
    min_count: int | None
    scale_target: bool
    classes: list[Any] | None
    label_map: Mapping[Any, Any]

    def __post_init__(self) -> None:
        check_choice("task", self.task, ("classification", "regression", None))
        check_choice("scale", self.scale, ("standard", "robust", "quantile", None))
        check_choice("encode", self.encode, ("codes", "one_hot"))
        check_count("min_count", self.min_count)
        if self.classes is not None and (len(self.targets) != 1 or self.task == "regression"):
            raise DataError("classes= is for one target with task='classification'.")

    @property
    def targets(self) -> list[str]:
        """The columns to predict."""
        return self.named["target"]
