"""`Preprocessor`."""

import copy
import dataclasses
import json
from typing import Any, Self

from lightning_data_kit.engine.arguments import savable
from lightning_data_kit.engine.preprocessing import preprocessing_state
from lightning_data_kit.errors import CellError, DataError
from lightning_data_kit.serving.checkpoints import read_plain_values
from lightning_data_kit.serving.server import CPU
from lightning_data_kit.serving.spec import Spec
from lightning_data_kit.storage.files import Location, PathLike


class Preprocessor:
    """Preprocesses new inputs exactly as evaluation did, and decodes a model's outputs into labels, units and pixels.

    It needs no training data and imports no Lightning. Threads can share one, it pickles, and each batch is in memory
    of its own. Build one with `from_checkpoint`, `from_datamodule` or `load`.

    Example:
        >>> table = pd.DataFrame({"age": range(100), "churned": ["yes", "no"] * 50})
        >>> Preprocessor.from_datamodule(TabularDataModule(table, "churned")).save("preprocessor.json")
        >>> preprocessor = Preprocessor.load("preprocessor.json")
        >>> preprocessor([{"age": 30}, {"age": "60"}]).numeric.shape
        torch.Size([2, 1])
        >>> preprocessor.decode(torch.tensor([[0.1, 0.9], [0.8, 0.2]])).tolist()
        ['yes', 'no']
    """

    def __init__(self, spec: Spec, given: dict[str, Any]) -> None:
        self._spec, self._given, self._server = spec, given, spec.server(given)

    @classmethod
    def from_checkpoint(
        cls, path: Any, *, member: str | None = None, storage_options: dict[str, Any] | None = None, **arguments: Any
    ) -> Self:
        """Read a Trainer's checkpoint. The model's weights are not loaded, and no pickled code is run.

        Args:
            path: A path, URL or open file.
            member: Which member of a `CombinedDataModule`.
            storage_options: fsspec's options, if the path is a URL.
            **arguments: Those of the DataModule that a checkpoint cannot hold, such as ``eval_transforms``, or that
                are to differ. For an overridden method such as ``collate``, a function. ``None`` goes without.

        Raises:
            ResumeError: If evaluation depended on something that could not be saved and is not given. It is named.
        """
        return cls(Spec.of_checkpoint(read_plain_values(path, storage_options), member), arguments)

    @classmethod
    def from_datamodule(cls, datamodule: Any, *, member: str | None = None, **arguments: Any) -> Self:
        """Build from a DataModule's fitted state, transforms, tokenizer and hooks, except its own ``read``."""
        from lightning_data_kit.engine.run import run_of  # which imports Lightning, as any DataModule has

        if member in getattr(datamodule, "members", ()):
            datamodule, member = datamodule.members[member], None
        spec = Spec.of_checkpoint(copy.deepcopy(preprocessing_state(run_of(datamodule))), member)
        own = {name: getattr(datamodule, name) for name in spec.needs if name != "read" and hasattr(datamodule, name)}
        return cls(spec, own | arguments)

    @classmethod
    def load(cls, path: PathLike, *, storage_options: dict[str, Any] | None = None, **arguments: Any) -> Self:
        """Read a file that `save` wrote. The arguments are those of `from_checkpoint`."""
        location = Location.of(path, storage_options)
        return cls(Spec.of_file(location.read_json(), location), arguments)

    def save(self, path: PathLike, *, storage_options: dict[str, Any] | None = None) -> None:
        """Write a JSON file. It names the functions and objects that it cannot hold, which `load` then asks for."""
        plain, unsaved = savable(self._given)
        arguments = {name: value for name, value in (self._spec.arguments | plain).items() if name not in unsaved}
        spec = dataclasses.replace(self._spec, arguments=arguments, needs=sorted(unsaved))
        Location.of(path, storage_options).write("", json.dumps(spec.for_file(), indent=1).encode())

    def __call__(self, inputs: Any) -> Any:
        """Return a batch on the CPU, without targets.

        Args:
            inputs: A list of images (paths, URLs, bytes, arrays or Pillow images), of rows as dicts, of strings or of
                pairs of strings. For tables, time series and texts also a DataFrame.
        """
        hooks = self._server.arguments
        try:
            batch = self._server.batch(hooks["read"](inputs) if hooks["read"] else inputs)
        except CellError as error:  # whose advice is for training, since the columns are settled now
            raise DataError(error.cells) from None
        if hook := hooks["on_before_batch_transfer"]:
            batch = hook(batch, 0)
        if hook := hooks["transfer_batch_to_device"]:
            batch = hook(batch, CPU, 0)
        if hook := hooks["on_after_batch_transfer"]:
            batch = hook(batch, 0)
        return batch

    def decode(self, output: Any, batch: Any = None) -> Any:
        """Return a model's output as labels, values in the data's units, or boxes and masks in each image's own pixels.

        Args:
            output: What the model gave for a batch.
            batch: That batch. Detection, segmentation and time series need it.
        """
        return self._server.decode(output, batch)

    @property
    def classes(self) -> list[Any] | None:
        """The label of each class number, or ``None`` without classes."""
        classes: list[Any] | None = copy.deepcopy(self._server.classes)
        return classes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._spec, self._given)

    def __repr__(self) -> str:
        return f"Preprocessor({self._spec.task})"
