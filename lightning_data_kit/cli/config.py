"""Build a DataModule from what LightningCLI takes: the ``data`` section of YAML files, and ``--data.*`` flags."""

import argparse
import inspect
import os
import pkgutil
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jsonargparse
import yaml
from lightning.pytorch import seed_everything
from torch.utils.data import IterableDataset

from lightning_data_kit.classification import ImageClassificationDataModule
from lightning_data_kit.datamodule import DataModule
from lightning_data_kit.detection import DetectionDataModule
from lightning_data_kit.engine.other_names import advice
from lightning_data_kit.errors import DataError
from lightning_data_kit.generic import DatasetDataModule, StreamDataModule
from lightning_data_kit.segmentation import SegmentationDataModule
from lightning_data_kit.storage.files import Location
from lightning_data_kit.tabular import TabularDataModule
from lightning_data_kit.tabular.timeseries import TimeSeriesDataModule
from lightning_data_kit.text import LanguageModelDataModule, TextDataModule
from lightning_data_kit.vision.folders import images_among

YAML_SUFFIXES = (".yaml", ".yml")

_FLAG = "--data.NAME"
_OF_FILES = (
    TabularDataModule,
    TextDataModule,
    LanguageModelDataModule,
    DetectionDataModule,
    SegmentationDataModule,
    TimeSeriesDataModule,
    ImageClassificationDataModule,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments that describe a DataModule."""
    parser.add_argument("configs", nargs="*", metavar="CONFIG", help="LightningCLI's YAML; later files override")
    parser.add_argument("-c", "--config", action="append", default=[], help="the same")
    parser.add_argument("--data", metavar="CLASS", help="the DataModule, such as train.Birds, or a YAML of it")
    parser.add_argument(_FLAG, dest="flags", action="append", default=[], metavar="VALUE", help="any of its arguments")


def with_data_flags_gathered(argv: Iterable[str]) -> Iterator[str]:
    """Turn every ``--data.*`` flag into the one that argparse knows."""
    for word in (words := iter(argv)):
        if word.startswith("--data."):
            flag = word.removeprefix("--data.").removeprefix("init_args.")
            word = f"{_FLAG}={flag}" if "=" in flag else f"{_FLAG}={flag}={next(words, '')}"
        yield word


def datamodule(args: argparse.Namespace) -> DataModule:
    """Return the DataModule that the arguments describe."""
    configs, name = list(map(_read, [*args.configs, *args.config])), args.data
    if name and name.lower().endswith(YAML_SUFFIXES):
        configs, name = [*configs, {"data": _loaded(name)}], None
    class_path, given = None, dict[str, Any]()
    for config in configs:
        if type(seed := config.get("seed_everything")) is int:
            seed_everything(seed, verbose=False)
        section = config["data"]
        class_path = section.get("class_path", class_path)
        given |= section.get("init_args") or {} if section.keys() & {"class_path", "init_args"} else section
    if os.getcwd() not in sys.path:  # where a training script would find the user's own classes
        sys.path.append(os.getcwd())
    if name := name or class_path:
        kind = _imported(name if "." in name else f"lightning_data_kit.{name}")
        if not (isinstance(kind, type) and issubclass(kind, DataModule)):
            raise DataError(f"{name!r} is not a lightning_data_kit DataModule.")
    elif given or args.flags:
        kind = _fitting({**given, **dict(flag.split("=", 1) for flag in args.flags)})
    else:
        raise DataError("Give a YAML file with a data: section, or flags such as --data.annotations boxes.csv.")
    return _built(kind, given, args.flags)


def _built(kind: type, given: dict[str, Any], flags: list[str]) -> DataModule:
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--config", action="config")
    parser.add_class_arguments(kind, "data", fail_untyped=False)
    try:
        parsed = parser.parse_args([f"--config={yaml.safe_dump({'data': given})}", *(f"--data.{f}" for f in flags)])
    except argparse.ArgumentError as error:
        raise DataError(f"The arguments do not fit {kind.__name__}: {error}") from None
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of what LightningCLI calls too
        try:
            module: DataModule = parser.instantiate_classes(parsed).data
        except ValueError as error:
            raise _refusal_in(error) or error from None
    return module


def _refusal_in(error: BaseException | None) -> DataError | None:
    """Find the library's own message below those that jsonargparse has wrapped around it."""
    if error is None or isinstance(error, DataError):
        return error
    return _refusal_in(error.__cause__ or error.__context__)


def _read(path: str) -> dict[str, Any]:
    """Return a config with its ``data`` section, which may also be a class's name or a file beside it."""
    config = _loaded(path)
    config = config.get("fit") or config
    if isinstance(section := config.get("data") or {}, str):
        is_file = section.lower().endswith(YAML_SUFFIXES)
        section = _loaded(Path(path).parent / section) if is_file else {"class_path": section}
    if not isinstance(section, dict):
        raise DataError(f"{path} is not a LightningCLI config with the DataModule's arguments under data:.")
    return {**config, "data": section}


def _loaded(path: str | Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(Path(path).read_bytes())
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)  # the message itself would quote the line, which may hold a key
        raise DataError(f"{path} is not valid YAML{f' at line {mark.line + 1}' if mark else ''}.") from None
    if not isinstance(config, dict):
        raise DataError(f"{path} is not a LightningCLI config.")
    return config


def _imported(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise DataError(f"Could not import {name!r}: {error}") from None


def _fitting(given: dict[str, Any]) -> type[DataModule]:
    """Return the first ready DataModule that takes all these arguments. A script's config does not name its class."""
    kinds: tuple[type[DataModule], ...] = _OF_FILES
    if "data.class_path" in given or "class_path" in str(data := given.get("data")):
        class_path = given.get("data.class_path") or (isinstance(data, dict) and data.get("class_path"))
        own = class_path and _imported(class_path)
        is_stream = isinstance(own, type) and (issubclass(own, IterableDataset) or not hasattr(own, "__getitem__"))
        kinds = (StreamDataModule,) if is_stream else (DatasetDataModule, StreamDataModule)
    elif _holds_images_or_shards(data):
        kinds = (ImageClassificationDataModule, *kinds)
    names = {name.partition(".")[0].rstrip("+") for name in given}
    kind = min(kinds, key=lambda kind: len(names - _arguments(kind)))
    if unknown := sorted(names - _arguments(kind)):
        raise DataError(
            f"{kind.__name__} fits best, but has no argument {unknown[0]!r}. If the DataModule is your own, name it as "
            f"in --data train.Birds. {advice(unknown[0], list(inspect.signature(kind).parameters))}"
        )
    return kind


def _holds_images_or_shards(data: Any) -> bool:
    if not (isinstance(data, str) and os.path.isdir(data)):
        return False
    files = Location.of_folder(data, None).walk()
    return 2 * len(images_among(files)) > len(files) or any(file.name.endswith(".tar") for file in files)


def _arguments(kind: type) -> set[str]:
    return set(inspect.signature(kind).parameters)
