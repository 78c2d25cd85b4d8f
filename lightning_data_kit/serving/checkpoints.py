"""Read the plain values of a torch checkpoint, without its tensors and without running anything that it names."""

import pickle
import zipfile
from typing import IO, Any

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.files import Location

_PLAIN = {"set": set, "frozenset": frozenset}


class _Unread(dict):
    """Stands for any class, function or object in a pickle. It keeps the items of a mapping, and nothing else."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *_: Any, **__: Any) -> "_Unread":
        return _Unread()

    def __setstate__(self, _: Any) -> None:
        pass

    append = extend = add = __setstate__


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _PLAIN.get(name, _Unread) if module in ("builtins", "__builtin__") else _Unread

    def persistent_load(self, _: Any) -> None:
        """Leave a tensor's storage in the file."""


def read_plain_values(path: Any, storage_options: dict[str, Any] | None) -> dict[str, Any]:
    """Return the checkpoint at a path or URL, in an open file, or in the folder that FSDP or DeepSpeed wrote."""
    if hasattr(path, "read"):
        return _unpickled(path, "The file")
    location = Location.of(path, storage_options)
    if location.is_folder():
        files = [it for it in location.walk() if it.name == "meta.pt" or it.name.endswith("model_states.pt")]
        if not files:
            raise DataError(f"{location} is a folder, and no sharded checkpoint. Pass one .ckpt file.")
        entry = files[0]
    elif (found := location.info()) is None:
        raise DataError(f"There is no checkpoint at {location}.")
    else:
        entry = found
    with location.open(entry) as file:
        return _unpickled(file, location)


def _unpickled(file: IO[bytes], origin: object) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(file) as archive:
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as values:
                return dict(_PlainUnpickler(values).load())
    except (zipfile.BadZipFile, StopIteration, pickle.UnpicklingError, EOFError, TypeError, ValueError):
        raise DataError(
            f"{origin} is cut short, or is no checkpoint of torch.save. For a file that Preprocessor.save wrote, use "
            "Preprocessor.load."
        ) from None
