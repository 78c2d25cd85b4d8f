"""The base DataModule: the shared arguments, the hooks for subclasses, and Lightning's entry points."""

import copy
import functools
from collections.abc import Iterator
from typing import Any, Literal, Self

import numpy as np
import PIL.Image
import torch
from torch.utils.data import default_collate

from lightning_data_kit.engine.arguments import check_choice, check_count, shown
from lightning_data_kit.engine.changes import Changing
from lightning_data_kit.engine.loading.assembler import Assembler, Recipe, error_message
from lightning_data_kit.engine.loading.batch_transforms import BatchTransforms
from lightning_data_kit.engine.loading.loader import Feed, Loader
from lightning_data_kit.engine.loading.transforms import Call, Transforms, as_steps, flattened
from lightning_data_kit.engine.progress.schedule import Schedule
from lightning_data_kit.engine.randomness import epoch_key
from lightning_data_kit.engine.selection import sampling
from lightning_data_kit.engine.selection.sampling import BatchSamplerArgument, SamplerArgument
from lightning_data_kit.engine.selection.sources import Lookup, Split
from lightning_data_kit.engine.selection.splits import SPLITS
from lightning_data_kit.engine.selection.splitting import DEFAULT_VAL, is_auto
from lightning_data_kit.errors import DataError
from lightning_data_kit.inspection import Inspector, Report
from lightning_data_kit.order.orders import Order, shuffled
from lightning_data_kit.order.plan import Batches
from lightning_data_kit.storage.files import PathLike

DEFAULT_BATCH_SIZE = 32

_NOT_CACHE_FOLDERS = ("ram", "memory", "disk", "none", "false", "true", "off", "on")


class DataModule(Changing):
    """Gives any random-access data exact, level, repeatable and resumable epochs on any number of ranks.

    A subclass overrides `read`, and may override `augment`, `collate` and `augment_batch`. Those run on a copy of the
    DataModule that has no Trainer, and need no knowledge of ranks, seeds or workers.

    Args:
        data: The training data, in the form that `read` takes.
        val: A fraction of the training data, a list of its ids, data of the same kind, or ``None`` for none.
            ``"auto"`` takes the validation split that the data declares, else 0.2.
        test: The same for the test split.
        predict: Data to predict on. It needs no labels.
        stratify: Keep each class's share in every split: ``True`` for the labels, or a column.
        group_by: Keep groups whole: a column, a regular expression over sample names, or a function of the name.
        order_by: Hold out the latest samples by this column, pattern or function.
        split_column: A column that says train, val or test for each sample.
        folds: Cut the data into this many folds, one of which is for validation.
        fold: Which fold that is, from 0.
        split_seed: Decides the splits, which never depend on ``seed``.
        batch_size: Samples in a batch on each rank. 32 unless ``global_batch_size`` is given.
        global_batch_size: Samples in a step over all ranks, so that the steps are the same on any number of them.
        eval_batch_size: Samples on each rank for validation, test and prediction. By default as for training.
        drop_last: Leave out the last training batch of an epoch if it is not full.
        shuffle: Give each epoch a new order. ``"global"`` insists on a full permutation where the default order is
            one that suits the storage.
        sampler: ``"balanced"``, a weight for each id, a torch sampler over ids, or a sampler's class.
        batch_sampler: A torch batch sampler, or lists of ids: the global batches of training.
        seed: Decides order and augmentation. ``None`` takes ``seed_everything``'s seed, else 0.
        train_transforms: Applied to each training sample, in the workers.
        eval_transforms: Applied to each sample of the other splits.
        batch_transforms: Applied to each training batch, on the device.
        num_workers: Worker processes for each rank. ``"auto"`` shares the usable CPUs among the machine's ranks.
        cache: Where decoded images are kept: ``"auto"`` for free memory, ``False`` for nowhere, or a folder to keep
            them in between runs (``"folder"`` for the library's own).
        on_error: ``"skip"`` replaces an unreadable training sample and drops one from evaluation, up to 5% of a split.
        on_resume_conflict: ``"next_epoch"`` gives up the rest of a checkpoint's epoch if it cannot be run exactly.
        storage_options: For fsspec, when data is at a URL. They are never saved or logged.
    """

    _inspector = Inspector
    _loader_type = Loader
    _loading_arguments = frozenset(
        {
            *("batch_size", "global_batch_size", "eval_batch_size", "drop_last", "shuffle", "sampler", "batch_sampler"),
            *("seed", "train_transforms", "eval_transforms", "batch_transforms"),
            *("num_workers", "on_error", "on_resume_conflict"),
        }
    )
    _sample_arguments = frozenset({"cache", "storage_options"})

    def __init__(
        self,
        data: Any = None,
        *,
        val: Any = "auto",
        test: Any = None,
        predict: Any = None,
        stratify: bool | Lookup | None = None,
        group_by: Lookup | None = None,
        order_by: Lookup | None = None,
        split_column: str | None = None,
        folds: int | None = None,
        fold: int | None = None,
        split_seed: int = 0,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        eval_batch_size: int | None = None,
        drop_last: bool = False,
        shuffle: bool | Literal["global"] = True,
        sampler: SamplerArgument = None,
        batch_sampler: BatchSamplerArgument = None,
        seed: int | None = None,
        train_transforms: Transforms = None,
        eval_transforms: Transforms = None,
        batch_transforms: Transforms = None,
        num_workers: int | Literal["auto"] = "auto",
        cache: bool | PathLike = "auto",
        on_error: Literal["raise", "skip"] = "raise",
        on_resume_conflict: Literal["raise", "next_epoch"] = "raise",
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        val = DEFAULT_VAL if is_auto(val) else val
        self.data, self.val, self.test, self.predict = data, val, test, predict
        self.stratify, self.group_by, self.order_by, self.split_column = stratify, group_by, order_by, split_column
        self.folds, self.fold, self.split_seed = folds, fold, split_seed
        self.batch_size = DEFAULT_BATCH_SIZE if batch_size is None and global_batch_size is None else batch_size
        self.global_batch_size, self.eval_batch_size, self.drop_last = global_batch_size, eval_batch_size, drop_last
        self.shuffle, self.sampler, self.batch_sampler, self.seed = shuffle, sampler, batch_sampler, seed
        self.train_transforms, self.eval_transforms = train_transforms, eval_transforms
        self.batch_transforms = batch_transforms
        self.num_workers, self.cache, self.storage_options = num_workers, cache, storage_options
        self.on_error, self.on_resume_conflict = on_error, on_resume_conflict
        self._check_arguments()
        if "batch_size" in self.hparams and self.batch_size:
            self.hparams["batch_size"] = int(self.batch_size)  # where Lightning's batch size finder looks

    def augment(self, sample: Any, rng: np.random.Generator) -> Any:
        """Return a training sample changed, after ``train_transforms``. Draws from ``rng`` repeat on any machine."""
        return sample

    def collate(self, samples: list[Any]) -> Any:
        """Return the samples as one batch. This runs in the workers."""
        return default_collate(samples)

    def augment_batch(self, batch: Any, generator: torch.Generator) -> Any:
        """Return a training batch changed, on the device, after ``batch_transforms``."""
        return batch

    def batch_at(self, epoch: int, step: int, *, rank: int | None = None, world_size: int | None = None) -> Any:
        """Rebuild the training batch of any step, as a rank's loader yields it."""
        return self.loader("train", rank=rank, world_size=world_size).batch_at(epoch, step)

    def check(self) -> Report:
        """Read all the data, and report what is unreadable, mislabelled or on both sides of a split."""
        return self._inspector(self).check()

    def preview(
        self, split: str = "train", *, epoch: int = 0, step: int = 0, path: PathLike | None = None
    ) -> PIL.Image.Image:
        """Draw the very batch that the model gets at a step, and write it to ``path`` if given. A notebook shows it."""
        return self._inspector(self).preview(split, epoch, step, path)

    def each_fold(self) -> Iterator[Self]:
        """Yield a DataModule for each of ``folds``. They share what has been read, and nothing that is fitted."""
        if self.folds is None:
            raise DataError("each_fold() needs folds, the number of them.")
        self._source("train")
        for fold in range(self.folds):
            module = copy.copy(self)
            module._saved = module._earlier = module._learned_cache = None
            module.fold = fold
            module._save_argument("fold", fold)
            yield module

    def loader(
        self,
        split: str,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        device: torch.device | str | None = None,
    ) -> Loader:
        """Return a split's loader. What is not given comes from the running Trainer, else from the process group."""
        given: dict[str, Any] = {"rank": rank, "world_size": world_size, "device": device and torch.device(device)}
        given = {name: value for name, value in given.items() if value is not None}
        feed = Feed(
            functools.partial(self._part, split),
            functools.partial(self._checked_schedule, split),
            functools.partial(self._assembler_of_rank, split),
            self._epoch_key,
            functools.partial(self._batch_transforms, split),
        )
        return self._loader_type(self, split, feed, given)

    def prepare_data(self) -> None:
        """Scan the running stage's data once on each machine, where the other ranks wait without a time limit."""
        link = self._run.running_link
        self._read_stage(link.trainer.state.fn if link else "fit")

    def setup(self, stage: str | None = None) -> None:
        """Read and split the data that a stage needs. Loaders and properties also do that when they are used."""
        self._read_stage(stage or "fit")

    def teardown(self, stage: str | None = None) -> None:
        """Stop all workers."""
        self._run.close()

    def train_dataloader(self) -> Loader:
        """Return the training loader."""
        loader = self.loader("train")
        if link := self._run.running_link:
            link.schedule = loader.schedule
        return loader

    def val_dataloader(self) -> Any:
        """Return the validation loader, or an empty list of loaders when there is no validation split to fit with."""
        link = self._run.running_link
        optional = link is None or link.trainer.state.fn == "fit"
        return [] if optional and not self.has_split("val") else self.loader("val")

    def test_dataloader(self) -> Loader:
        """Return the test loader."""
        return self.loader("test")

    def predict_dataloader(self) -> Loader:
        """Return the prediction loader."""
        return self.loader("predict")

    def __str__(self) -> str:
        """Read the data, and say what it holds and how it is split."""
        try:
            self._read_stage("fit")
            self._learned  # noqa: B018
            sizes = [f"{split}: {self._split_size(split)}" for split in SPLITS if self.has_split(split)]
            lines = [*self._summaries.values(), ", ".join(sizes), self._parts.changes()]
        except (DataError, OSError) as error:
            lines = [f"The data cannot be read yet: {error_message(error)}"]
        return "\n".join([f"{type(self).__name__}({shown(self.data)})", *filter(None, lines)])

    def __getstate__(self) -> dict[str, Any]:
        """Leave the Trainer, the loaders and their position out of copies and pickles."""
        kept = {name: value for name, value in vars(self).items() if name != "_parts"}
        return {**kept, "_run": copy.copy(self._run), "_sources": dict(self._sources)}

    # What a kind of data may override.

    def _assembler(self, recipe: Recipe) -> Assembler:
        return Assembler(recipe)

    def _check_own_arguments(self) -> None:
        """Refuse wrong values of a kind's loading arguments, when it is built and when one has been changed."""

    def _split_size(self, split: str) -> str:
        return f"{len(self._part(split).ids):,} samples"

    def _global_size(self, split: str, world_size: int) -> int:
        """Return the size of a global batch."""
        if split != "train" and self.eval_batch_size:
            return self.eval_batch_size * world_size
        return self.global_batch_size or (self.batch_size or DEFAULT_BATCH_SIZE) * world_size

    def _training_order(self, part: Split, epoch: int, key: int, size: int) -> Order | Batches:
        """Return an epoch's order, which must follow from these arguments alone."""
        if self.sampler is not None:
            return sampling.sampled(self.sampler, part, epoch, key)
        return shuffled(part.ids, key) if self.shuffle else part.ids

    def _evaluation_order(self, part: Split, size: int, world_size: int) -> Order | Batches:
        return part.ids

    # The engine's side.

    def _check_arguments(self) -> None:
        for name in ("batch_size", "global_batch_size", "eval_batch_size"):
            check_count(name, getattr(self, name))
        check_count("num_workers", None if self.num_workers == "auto" else self.num_workers, least=0)
        check_choice("shuffle", self.shuffle, (True, False, "global"))
        check_choice("on_error", self.on_error, ("raise", "skip"))
        check_choice("on_resume_conflict", self.on_resume_conflict, ("raise", "next_epoch"))
        if isinstance(self.cache, str) and (self.cache.casefold() in _NOT_CACHE_FOLDERS or "://" in self.cache):
            raise DataError(f"cache={shown(self.cache)} must be 'auto' for memory, a local folder's path, or False.")
        for first, second in (("batch_size", "global_batch_size"), ("sampler", "batch_sampler")):
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise DataError(f"Give {first} or {second}, not both.")
        if self.batch_sampler is not None and self.drop_last:
            raise DataError("batch_sampler makes the batches, so drop_last has nothing to drop. Leave it out.")
        self._parts  # noqa: B018  (checks the split settings)

    def _checked_schedule(self, split: str, world_size: int) -> Schedule:
        if set(self._changes) - {"checkpoint"}:
            self._check_arguments()
            self._check_own_arguments()
        return self._schedule(split, world_size)

    def _schedule(self, split: str, world_size: int) -> Schedule:
        self._part(split)
        arrange = functools.partial(self._arrange, split, world_size)
        size = int(self._global_size(split, world_size))
        return Schedule(split, arrange, self._seed, size, world_size, self.drop_last and split == "train")

    def _arrange(self, split: str, world_size: int, epoch: int, size: int) -> Order | Batches:
        part = self._part(split)
        if split != "train":
            return self._evaluation_order(part, size, world_size)
        if self.batch_sampler is not None:
            return sampling.batch_sampled(self.batch_sampler, part, epoch, self._epoch_key(epoch), world_size)
        return self._training_order(part, epoch, self._epoch_key(epoch), size)

    def _recipe(self, split: str) -> Recipe:
        if not self._parts.is_separate(split):
            self._parts.check(split)
            self._parts.report_changes()
        self._learned  # noqa: B018  (so that no worker has to learn it)
        hooks, training = copy.copy(self), split == "train"
        argument = "train_transforms" if training else "eval_transforms"
        steps = as_steps(getattr(self, argument), argument)
        if training and self._overrides("augment"):
            steps.append(Call(hooks.augment, with_rng=True))
        recipe = Recipe(split, self._part(split), steps, hooks.collate, self.on_error == "skip")
        if training and self.batch_sampler is not None:
            return recipe._replace(sampled=sampling.batch_sampled(self.batch_sampler, recipe.part, 0, 0, 1).order)
        if training and not (self.sampler is None or isinstance(self.sampler, str)):
            return recipe._replace(sampled=sampling.sampled(self.sampler, recipe.part, 0, 0))
        return recipe

    def _assembler_of_rank(self, split: str, rank: int) -> Assembler:
        return self._assembler(self._recipe(split)._replace(rank=rank))

    def _batch_transforms(self, split: str) -> BatchTransforms | None:
        steps = flattened(self.batch_transforms)
        has_any = split == "train" and (steps or self._overrides("augment_batch"))
        return BatchTransforms(steps, self.augment_batch) if has_any else None

    def _overrides(self, hook: str, base: type | None = None) -> bool:
        return getattr(getattr(self, hook), "__func__", None) is not getattr(base or DataModule, hook)

    def _epoch_key(self, epoch: int) -> int:
        link = self._run.running_link
        return epoch_key(self._seed(), 0 if link and link.overfits else epoch)
