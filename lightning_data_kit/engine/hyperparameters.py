"""A DataModule's arguments in the checkpoint's hyperparameters, and its settings in the Trainer's loggers."""

import inspect
import os
import re
import weakref
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

from lightning_data_kit.engine.arguments import savable, shown, without_secrets
from lightning_data_kit.engine.constructors import accepted, is_ours, own_parameters
from lightning_data_kit.engine.containers import DATA_ARGUMENTS, for_saving, is_config
from lightning_data_kit.engine.parts.part import parts_in
from lightning_data_kit.engine.run import Run

_MOST_LOGGED = 100  # items of a list or a dict
_MOST_FILES = 8
_LONGEST_LOGGED = 250  # characters, which some loggers allow no more of
_SECRET = re.compile(
    r"storage_options|secret|passw|passphrase|credential|auth(?!ors?(_|$))|cookie|apikey|(access|private|api)_key"
    r"|(access|sas|session|api)_token(_|$)|(^|_)(key|token|pwd|pass|dsn|connection_string)$"
)
_SECRET_TEXT = re.compile(r"(password|pwd|secret|token|key|sig(nature)?)\s*=|\bbearer\s|PRIVATE KEY", re.IGNORECASE)
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[-. ]")
_NO_SECRET = ("bos_token", "eos_token", "image_key", "mask_key", "label_key")

_logged: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def saved_arguments(module: Any, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Return the arguments that a checkpoint can hold, as plain values, and the names of the others.

    A whole config that a subclass takes is among the others: it would come back as a dict, without its attributes.
    """
    ours = {name for base in type(module).__mro__ if is_ours(base) for name in own_parameters(base)}
    prepared = {}
    for name, value in arguments.items():
        is_own_config = is_config(value, "DictConfig") and (name not in ours or accepted(module, name, value) is value)
        is_own_array = name not in ours and (hasattr(value, "ndim") or isinstance(value, range))  # perhaps the data
        prepared[name] = value if is_own_config or is_own_array else for_saving(name, value)
    return savable(prepared)


def is_for_loggers(frames: Iterable[FrameType]) -> bool:
    """Tell whether a call is Lightning's, which merges what it gets with the model's and logs them in one go."""
    return any(frame.f_code.co_name == "_log_hyperparams" for frame in frames)


def logged_settings(run: Run, trainer: Any) -> dict[str, Any]:
    """Return the settings of a fit, by names such as ``data/batch_size`` that no model's hyperparameter has.

    A logger that is used again gets the same values again, since some refuse a change.
    """
    if run.running is None or run.running.stage != "fit":
        return {}
    if trainer.logger not in _logged:
        _logged[trainer.logger] = _settings(run, "data/")
    return {
        name: value for name, value in _logged[trainer.logger].items() if name not in trainer.lightning_module.hparams
    }


def _settings(run: Run, prefix: str) -> dict[str, Any]:
    module = run.module
    parameters, attributes = inspect.signature(type(module)).parameters, vars(module)
    values = {name: it.default for name, it in parameters.items() if it.default is not it.empty}
    values |= {name: value for name, value in module.hparams.items() if not name.startswith("_")}
    values |= {name: attributes[name] for name in (*parameters, "data") if name in attributes}
    values |= {"class": type(module).__name__, "seed": run.seed}
    found = {}
    for name, value in values.items():
        is_empty = value is None or (isinstance(value, list | tuple | dict) and not value)
        if not is_empty and not _is_secret(name):
            is_data = name in DATA_ARGUMENTS or value is module.data or name == next(iter(parameters), None)
            found[prefix + name] = _data_shown(value) if is_data else _setting_shown(name, value)
    for name, member in run.members.items():
        found |= _settings(member, f"{prefix}{name}/")
    return found


def _setting_shown(name: str, value: Any) -> Any:
    """Return a number or a short text, which every logger takes."""
    kept = savable({name: for_saving(name, value)})[0]
    if name not in kept or (isinstance(value := kept[name], list | tuple | dict) and len(value) > _MOST_LOGGED):
        return shown(value)
    return value if isinstance(value, int | float) else str(_starred(value))[:_LONGEST_LOGGED]


def _is_secret(name: Any) -> bool:
    """Tell the name of a credential, also in camel case or as a header."""
    return name not in _NO_SECRET and bool(_SECRET.search(_WORD_BREAK.sub("_", str(name)).lower()))


def _starred(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_starred, value))
    if isinstance(value, dict):
        return {key: "***" if _is_secret(key) else _starred(it) for key, it in value.items()}
    return "***" if isinstance(value, str) and _SECRET_TEXT.search(value) else value


def _data_shown(value: Any) -> Any:
    """Name data by its files or its type, and never by its samples."""
    if isinstance(value, str | os.PathLike):
        return without_secrets(os.fspath(value))[-_LONGEST_LOGGED:]
    if parts := parts_in(value):
        return repr(parts)[:_LONGEST_LOGGED]
    items = list(value.values()) if type(value) is dict else value
    if isinstance(items, list | tuple) and len(items) <= _MOST_FILES and all(map(_is_path, items)):
        return ", ".join(map(_data_shown, items))[:_LONGEST_LOGGED]
    return value if isinstance(value, int | float) else shown(value)


def _is_path(value: Any) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and ("://" in value or os.path.exists(value)))
