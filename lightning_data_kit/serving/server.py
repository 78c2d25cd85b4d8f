"""Runs a `Kind` on the inputs of one call, as a DataModule would on its ``predict`` split."""

import contextlib
import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from lightning_data_kit.engine.kind import Kind
from lightning_data_kit.engine.loading.assembler import SKIP_ADVICE, Assembler, Job, Recipe
from lightning_data_kit.engine.loading.batch import Packed
from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.placement import Placement
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.engine.preprocessing import TRANSFER_HOOKS
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection.sources import Split
from lightning_data_kit.engine.selection.splitting import SPLIT_SETTINGS
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import listed
from lightning_data_kit.order.plan import Share

CPU = torch.device("cpu")
ONE_AT_A_TIME = threading.RLock()
"""Held while the user's code runs: that seeds the global generators, and need not be thread-safe."""

_NO_TRAINING = {
    **dict.fromkeys((*SPLIT_SETTINGS, "data", "train_transforms", "batch_transforms", "storage_options")),
    **dict.fromkeys(("val_sets", "test_sets", "sampler", "batch_sampler")),
    "split_seed": 0,
    "cache": False,
    "on_error": "raise",
}


class ServingRequest:
    """Stands where both the DataModule and its `Run` would, for one call. No two calls share one.

    Args:
        arguments: The DataModule's attributes.
        inputs: What its ``read`` is to return.
    """

    driver = running = None
    kind: Any

    def __init__(self, arguments: Mapping[str, Any], learned: State, trained: State, inputs: Any) -> None:
        vars(self).update(_NO_TRAINING)
        vars(self).update({name: value for name, value in arguments.items() if name not in Server.hooks})
        self.predict, self.saved, self._learned = inputs, trained, learned
        self.sources: dict[str, Any] = {}
        self.summaries: dict[str, str] = {}
        self.shared: dict[str, Any] = {}

    # As a DataModule.

    def read(self, data: Any) -> Any:
        return data

    def augment(self) -> None:
        """Kinds ask whether this is overridden."""

    augment_batch = augment

    # As a run.

    @functools.cached_property
    def splits(self) -> Any:
        return self.kind.splits(None)

    def source(self, split: str) -> Any:
        if split != "predict":
            raise DataError("That needs the training data, which a Preprocessor does not have.")
        if split not in self.sources:
            self.sources[split] = self.kind.open(self.predict, split)
        return self.sources[split]

    def fitted(self) -> State:
        return self._learned

    def placement(self) -> Placement:
        return Placement()

    def summarize(self, topic: str, text: str) -> None:
        self.summaries[topic] = text


class Server(ABC):
    """Serves one task. It holds nothing that a call changes, so that threads can share it.

    Attributes:
        kind_class: Whose code makes the batches, and whose ``preprocessing_defaults`` name the arguments.
        hooks: The methods of a DataModule for which a function can be given.
        fixed: Further attributes that the kind asks its DataModule for.
    """

    kind_class: ClassVar[type[Kind]]
    hooks: ClassVar[tuple[str, ...]] = ("read", "collate", *TRANSFER_HOOKS)
    fixed: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, arguments: State, learned: State, trained: State) -> None:
        self.arguments, self.learned, self.trained = {**self.fixed, **arguments}, learned, trained
        for hook in self.hooks:
            if not (arguments[hook] is None or callable(arguments[hook])):
                raise DataError(f"{hook} must be a function, or None.")

    @classmethod
    def arguments_in(cls, state: State, is_ours: bool) -> State:
        """Return the arguments that an older state shows, given whether its class is one of the library's."""
        return {}

    @property
    def classes(self) -> Any:
        """The label of each class number, if there are classes."""
        return self.learned.get("classes")

    @abstractmethod
    def kind(self, request: Any) -> Any:
        """Return the kind for a request."""

    @abstractmethod
    def batch(self, inputs: Any) -> Any:
        """Return the batch of some inputs."""

    @abstractmethod
    def decode(self, output: Any, batch: Any) -> Any:
        """Return a model's output in the terms of the inputs and the training data."""

    def request(self, data: Any) -> ServingRequest:
        """Return a request whose ``predict`` split is this data."""
        request = ServingRequest(self.arguments, self.learned, self.trained, data)
        request.kind = self.kind(request)
        return request

    def recipe(self, kind: Kind, subset: Split) -> Recipe:
        """Return what evaluation does with some samples."""
        transforms = kind.transforms(self.arguments["eval_transforms"], "eval_transforms")
        collate = self.arguments["collate"]
        return Recipe("predict", subset, transforms, collate or kind.collate, False, own_collate=collate is not None)

    def loaded(self, request: ServingRequest) -> Any:
        """Return all of a request's samples as one batch."""
        return whole_batch(request.kind.assembler(self.recipe(request.kind, request.splits["predict"])))


def whole_batch(assembler: Assembler) -> Any:
    """Return an assembler's split as one batch, in memory of its own."""
    ids = listed(assembler.recipe.subset.ids)
    job = Job(Share(ids, np.arange(len(ids)), np.array([0, len(ids)])), 0, 0)
    try:
        with ONE_AT_A_TIME if assembler.runs_user_code else contextlib.nullcontext():
            payload = assembler.load(job, Arena()).payload
    except DataError as error:
        raise DataError(str(error).removesuffix(SKIP_ADVICE)) from error.__cause__
    finally:
        assembler.close()
    return next(iter(payload.unpack(CPU, BufferPool()))) if isinstance(payload, Packed) else payload


def checked_list(inputs: Any, what: str) -> list[Any]:
    """Return a call's inputs, which must be one or more in a list."""
    if isinstance(inputs, str | bytes | bytearray) or not isinstance(inputs, Sequence):
        raise DataError(f"Pass a list of {what}, even of one, not a {type(inputs).__name__}.")
    if not inputs:
        raise DataError(f"The list of {what} is empty.")
    return list(inputs)


def required(batch: Any) -> Any:
    """Return the batch that `Server.decode` cannot do without."""
    if not hasattr(batch, "ids"):
        raise DataError("Pass the batch too, as the Preprocessor returned it: decode(output, batch).")
    return batch
