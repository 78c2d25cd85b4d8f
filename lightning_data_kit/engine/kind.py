"""The contract for a kind of data: all that differs between detection, tables, text and the rest."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

import pyarrow as pa
from torch.utils.data import default_collate

from lightning_data_kit.engine.arguments import check_choice, check_count, shown
from lightning_data_kit.engine.dataset_dict import labeled_splits, split_of
from lightning_data_kit.engine.epochs import Batching, Epochs, IndexedEpochs
from lightning_data_kit.engine.kept import Kept, kept_of, source_columns
from lightning_data_kit.engine.loading.assembler import Assembler, Recipe
from lightning_data_kit.engine.loading.placement import Placement
from lightning_data_kit.engine.loading.transforms import Transform, as_transforms
from lightning_data_kit.engine.parts.layout import Joined, Layout
from lightning_data_kit.engine.parts.part import Part
from lightning_data_kit.engine.parts.reading import check_parts
from lightning_data_kit.engine.predicted import Predicted, Stitcher, as_columns
from lightning_data_kit.engine.probabilities import Probabilities, no_classes_error
from lightning_data_kit.engine.progress.clocks import Driver
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection import sampling
from lightning_data_kit.engine.selection.predicting import chosen_split
from lightning_data_kit.engine.selection.sources import Source, Split
from lightning_data_kit.engine.selection.splits import SPLITS_OF_STAGE, Splits
from lightning_data_kit.engine.selection.splitting import SplitSettings, is_separate
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import Ids, Order, shuffled
from lightning_data_kit.order.plan import Batches
from lightning_data_kit.storage.cache import Cache


class Context(Protocol):
    """What a kind may ask of the `Run` that it serves. The members are documented there."""

    sources: dict[str, Source]
    set_name: str | None
    saved: State | None
    shared: dict[str, Any]
    driver: Driver | None

    @property
    def running(self) -> Driver | None: ...

    @property
    def overfits(self) -> bool: ...

    @property
    def splits(self) -> Splits: ...

    @property
    def training_epochs(self) -> Epochs | None: ...

    def source(self, split: str) -> Any: ...

    def fitted(self) -> State: ...

    def epoch_key(self, epoch: int) -> int: ...

    def batching(self, split: str, world_size: int) -> Batching: ...

    def placement(self) -> Placement: ...

    def identity(self) -> State: ...

    def summarize(self, topic: str, text: str) -> None: ...


class Kind:
    """Reads, fits, orders and assembles one kind of data. As it stands, it serves any source with random access.

    A kind holds no seed and no position, never sees the Trainer, and must pickle. Its methods are in the order in
    which a run calls them.

    Attributes:
        module: The DataModule, for its arguments and its public hooks.
        loading_arguments: The arguments that only decide how batches are made.
        batch_size_arguments: Those of them that only decide how an epoch is cut into steps.
        sample_arguments: Those with which the data is read again, for the same model.
        fixed_arguments: Those that only the constructor takes. All others decide what is read and fitted.
        has_random_access: Whether `open` returns a `Source`.
        takes_parts: Whether `open_part` and `joined` are right for it.
        takes_part_dicts: Whether a dict with the key ``data`` is a `Part`, since it cannot be a sample.
        predicts_any_batch: Whether `predictions` needs no more of a batch than its ids.
        split_settings: The class whose ``of(module)`` checks and holds the split arguments.
        served_as: The task's name in a `Preprocessor`'s file, if one can serve it.
        preprocessing_defaults: The arguments that decide an evaluation batch, and what a checkpoint without one means.
    """

    batch_size_arguments: ClassVar[frozenset[str]] = frozenset(
        {"batch_size", "global_batch_size", "eval_batch_size", "drop_last"}
    )
    loading_arguments: ClassVar[frozenset[str]] = batch_size_arguments | {
        *("shuffle", "sampler", "batch_sampler", "split_batches", "seed"),
        *("train_transforms", "eval_transforms", "batch_transforms"),
        *("num_workers", "on_error", "on_resume_conflict"),
    }
    sample_arguments: ClassVar[frozenset[str]] = frozenset({"cache", "storage_options"})
    fixed_arguments: ClassVar[frozenset[str]] = frozenset()
    has_random_access: ClassVar[bool] = True
    takes_parts: ClassVar[bool] = False
    takes_part_dicts: ClassVar[bool] = False
    predicts_any_batch: ClassVar[bool] = True
    split_settings: ClassVar[Any] = SplitSettings
    served_as: ClassVar[str | None] = None
    preprocessing_defaults: ClassVar[State] = {"eval_transforms": None}

    def __init__(self, module: Any, run: Context) -> None:
        self.module, self.run = module, run

    def check_arguments(self) -> None:
        """Refuse wrong arguments, when the DataModule is built and when one has been changed."""
        module = self.module
        for name in ("batch_size", "global_batch_size", "eval_batch_size"):
            check_count(name, getattr(module, name))
        check_count("num_workers", None if module.num_workers == "auto" else module.num_workers, least=0)
        check_choice("shuffle", module.shuffle, (True, False, "global"))
        check_choice("on_error", module.on_error, ("raise", "skip"))
        check_choice("on_resume_conflict", module.on_resume_conflict, ("raise", "next_epoch"))
        Cache(module.cache)
        for split in ("val", "test"):
            sets = getattr(module, f"{split}_sets") or {}
            if not isinstance(sets, Mapping) or split in sets or not all(map(is_separate, sets.values())):
                raise DataError(f"{split}_sets must be a dict of data, such as files, by names other than {split!r}.")
        for first, second in (("batch_size", "global_batch_size"), ("sampler", "batch_sampler")):
            if getattr(module, first) is not None and getattr(module, second) is not None:
                raise DataError(f"Give {first} or {second}, not both.")
        check_choice("split_batches", module.split_batches, (True, False))
        if module.batch_sampler is not None and module.drop_last and module.split_batches:
            raise DataError("batch_sampler makes the batches, so drop_last has nothing to drop. Leave it out.")
        self.split_settings.of(module)
        chosen_split(module)
        check_parts(module, self.takes_parts, self.takes_part_dicts)

    def open(self, data: Any, split: str) -> Any:
        """Return the source of an argument: call the DataModule's ``read``, and finish what that returns."""
        return self.module.read(data)

    def read(self, data: Any, split: str) -> Any:
        """Do what the DataModule's ``read`` does unless a subclass overrides it."""
        return split_of(data, split)

    def open_part(self, part: Part, split: str) -> Any:
        """Return the source of a part. This runs on a copy of the kind and of its DataModule, which it may change."""
        for name in ("images", "label_map"):
            if getattr(part, name) is not None:
                raise DataError(f"a Part of a {type(self.module).__name__} takes no {name}.")
        return self.open(part.data, split)

    def declares_validation(self) -> bool:
        """Tell whether a part, which is this copy's ``data``, has a validation split that `open_part` can read."""
        return "val" in declared_splits(self.module, self.module.data)

    def joined(self, layout: Layout, split: str) -> Any:
        """Return one source with the samples of several parts, end to end."""
        return Joined(layout)

    def files_of(self, subset: Split) -> dict[str, str]:
        """Return the files that are a split's samples, each by its real path and with its name for a message."""
        return {}

    def splits(self, earlier: State | None) -> Splits:
        """Return what cuts the sources into splits, given those that the model has been trained with."""
        return Splits(self.run.source, self.split_settings.of(self.module), self.module.predict, earlier)

    def prepare(self, stage: str) -> None:
        """Read what a stage needs. This runs once on each machine, and then in `setup`."""
        for split in SPLITS_OF_STAGE[stage]:
            self.run.splits.find(split)

    def setup(self, stage: str) -> None:
        """Get ready for a stage, on every rank."""
        self.prepare(stage)

    def fit(self) -> State:
        """Return, as plain values, what is fitted to the training data and travels in the checkpoint."""
        return {}

    def fit_all(self) -> None:
        """Fit now whatever is otherwise fitted to the training split when it is first needed."""
        self.run.fitted()

    def restore(self, fitted: State) -> State:
        """Return a checkpoint's `fit` result to use in place of a fresh one, or raise if an argument contradicts it."""
        return fitted

    def epochs(self, batching: Batching) -> Epochs:
        """Return the epochs of a split."""
        return IndexedEpochs(batching, functools.partial(self.order, batching))

    def order(self, batching: Batching, epoch: int, size: Any) -> Order | Batches:
        """Return an epoch's ids for global batches of a size: a sampler's, else those of `default_order`."""
        module, subset, key = self.module, self.run.splits[batching.split], batching.epoch_key(epoch)
        if batching.split == "train" and module.batch_sampler is not None:
            batches = sampling.batch_sampled if module.split_batches else sampling.dealt_whole
            return batches(module.batch_sampler, subset, epoch, key, batching.world_size)
        if batching.split == "train" and module.sampler is not None:
            return sampling.sampled(module.sampler, subset, epoch, key)
        batching = batching._replace(size=size)
        if batching.split == "train" and (mixture := self.run.splits.mixture) is not None:
            ids: Order = mixture.order(
                epoch, batching.epoch_key, lambda own, key: self.default_order(own, batching, key), module.shuffle
            )
            return ids
        return self.default_order(subset, batching, key)

    def default_order(self, subset: Split, batching: Batching, key: int) -> Order | Batches:
        """Return the order that suits the storage. It must follow from these arguments and ``shuffle`` alone."""
        return shuffled(subset.ids, key) if batching.split == "train" and self.module.shuffle else subset.ids

    def transforms(self, value: Any, argument: str) -> list[Transform]:
        """Return what a transforms argument holds."""
        return as_transforms(value, argument)

    def assembler(self, recipe: Recipe) -> Assembler:
        """Return what makes the batches of a split, in the workers."""
        return Assembler(recipe)

    def collate(self, samples: list[Any]) -> Any:
        """Do what the DataModule's ``collate`` does unless a subclass overrides it."""
        return default_collate(samples)

    def predictions(self, batch: Any, output: Any, suffix: str) -> Predicted:
        """Return what ``predict_step`` gave, as `PredictionWriter` is to write it to a file with this suffix."""
        return as_columns(batch, output)

    def probabilities(self, output: Any, convert: Probabilities) -> dict[str, Any]:
        """Return a classifier's scores as named columns, for `predictions`."""
        raise no_classes_error(self.module)

    def kept(self, subset: Split, names: Sequence[str]) -> Kept:
        """Return the input's own columns for a split's predictions."""
        return kept_of(subset, lambda source, ids: self.input_columns(source, names, ids))

    def input_columns(self, source: Any, names: Sequence[str], ids: Ids) -> pa.Table:
        """Return columns of one dataset's samples with the values that the input has."""
        return source_columns(source, names, ids)

    def stitcher(self, subset: Split, suffix: str) -> Stitcher | None:
        """Return what takes the place of `predictions`, if a split's samples are parts of what is to be written."""
        return None

    def order_settings(self) -> State:
        """Return what decides the training order beside the seed, for the checkpoint."""
        return {name: shown(getattr(self.module, name)) for name in ("shuffle", "sampler", "batch_sampler")}

    def preprocessing_arguments(self) -> State:
        """Return the value of each of `preprocessing_defaults`, for the checkpoint."""
        return {name: getattr(self.module, name, default) for name, default in self.preprocessing_defaults.items()}

    def own_hooks(self) -> list[str]:
        """Return the user's own methods that an evaluation batch depends on."""
        return [hook for hook in ("read", "collate") if overrides(self.module, hook)]

    def extra_state(self, position: State | None) -> State:
        """Return further entries for the checkpoint, which come back in the run's ``saved``."""
        return {}


def declared_splits(module: Any, data: Any) -> list[str]:
    """Return the held-out splits that some data brings along. A subclass's own ``read`` gets none this way."""
    return [] if overrides(module, "read") else labeled_splits(data)


def overrides(module: Any, hook: str) -> bool:
    """Tell whether a method of a DataModule is the user's own."""
    method = getattr(module, hook)
    is_bound = getattr(method, "__self__", None) is module
    home = getattr(getattr(method, "__func__", None), "__globals__", {}).get("__name__", "")
    return not (is_bound and home.startswith("lightning_data_kit."))
