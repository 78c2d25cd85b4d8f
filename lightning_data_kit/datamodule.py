"""The base DataModule: the shared arguments, the hooks for subclasses, and the methods that users call."""

import copy
from collections.abc import Iterator
from typing import Any, Literal, Self

import numpy as np
import PIL.Image
import torch
from torch.utils.data import IterDataPipe

from lightning_data_kit.engine.constructors import FullSignature, accepting, is_ours, outermost_constructor
from lightning_data_kit.engine.datapipe import SamplesPipe
from lightning_data_kit.engine.entry_points import EntryPoints
from lightning_data_kit.engine.kind import Kind, declared_splits
from lightning_data_kit.engine.loading.loader import Loader
from lightning_data_kit.engine.loading.transforms import Transforms
from lightning_data_kit.engine.named_sets import set_names, sets_of, with_set
from lightning_data_kit.engine.parts.part import names_of_parts, parts_in
from lightning_data_kit.engine.progress.internals import call_stack, read_checkpoint
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.rebuilding import rebuilt
from lightning_data_kit.engine.run import DEFAULT_BATCH_SIZE, Run, run_of
from lightning_data_kit.engine.selection.groups import Groups
from lightning_data_kit.engine.selection.sampling import BatchSamplerArgument, SamplerArgument
from lightning_data_kit.engine.selection.sources import Lookup
from lightning_data_kit.engine.selection.splitting import DEFAULT_VAL, is_auto
from lightning_data_kit.errors import DataError
from lightning_data_kit.inspection import Inspector, Report
from lightning_data_kit.messages import working
from lightning_data_kit.order.orders import Ids, listed
from lightning_data_kit.storage.files import PathLike
from lightning_data_kit.vision.any_kind import AnyKind
from lightning_data_kit.vision.transforms.albumentations import turn_off_update_check


class DataModule(EntryPoints):
    """The base class, which gives random-access data exact, repeatable and resumable epochs on any number of ranks.

    A subclass overrides `read`, and may override `augment`, `collate` and `augment_batch`. Those run on a copy of the
    DataModule that has no Trainer, and need no knowledge of ranks, seeds or workers.

    Args:
        data: The training data, in the form that `read` takes.
        val: A fraction of the training data, a list of its ids, data of the same kind, or ``None`` for none.
            ``"auto"`` takes the validation split that the data declares, else 0.2.
        test: The same for the test split.
        val_sets: Several validation sets by name, each with its own loader. They replace the default fraction.
        test_sets: The same for the test split.
        predict: Data to predict on, which needs no labels. ``"val"``, ``"test"``, ``"train"`` or the name of a set
            predicts on that split, with the evaluation transforms.
        stratify: Keep each class's share in every split: ``True`` for the labels, or a column.
        group_by: Keep groups whole: a column, a regular expression over sample names, a function of the name, or
            the `Groups` of copies that `check` has found, or their file.
        order_by: Hold out the latest samples by this column, regular expression or function.
        split_column: A column that says train, val or test for each sample.
        folds: The number of cross-validation folds, one of which is for validation.
        fold: The fold to validate on, from 0.
        split_seed: The seed of the splits, which never depend on ``seed``.
        batch_size: Samples in a batch on each rank. 32 unless ``global_batch_size`` is given.
        global_batch_size: Samples in a step over all ranks, so that the steps are the same on any number of them.
        eval_batch_size: Samples on each rank for validation, test and prediction. By default as for training.
        drop_last: Leave out the last training batch of an epoch if it is not full.
        shuffle: Give each epoch a new order. Shards and large files are shuffled in an order that is fast to read,
            and ``"global"`` forces a full permutation.
        sampler: ``"balanced"``, a weight for each id, a torch sampler over ids, or a sampler's class.
        batch_sampler: A torch batch sampler, or lists of ids: the global batches of training.
        split_batches: Divide each batch of ``batch_sampler`` among the ranks. ``False`` gives each rank whole batches.
        seed: The seed of shuffling and augmentation. ``None`` takes ``seed_everything``'s seed, else 0.
        train_transforms: Applied to each training sample, in the workers.
        eval_transforms: Applied to each sample of the other splits.
        batch_transforms: Applied to each training batch, on the device.
        num_workers: Worker processes for each rank. ``"auto"`` shares the usable CPUs among the machine's ranks.
        cache: Where decoded images are kept: ``"auto"`` for free memory, ``False`` for nowhere, or a folder to keep
            them in between runs (``"folder"`` for the library's own).
        on_error: ``"skip"`` replaces an unreadable training sample and drops one from evaluation, up to 5% of a split.
        on_resume_conflict: ``"next_epoch"`` skips the rest of a checkpoint's epoch if it cannot be resumed exactly.
        storage_options: fsspec's options for data at a URL. They are never saved or logged.

    Example:
        >>> class Squares(DataModule):
        ...     def read(self, data):
        ...         return [(float(n), float(n * n)) for n in range(data)]
        >>> inputs, targets = next(iter(Squares(100, batch_size=8, num_workers=0).train_dataloader()))
    """

    __signature__ = FullSignature()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if is_ours(cls) and "__init__" in vars(cls):
            cls.__init__ = accepting(cls.__init__)  # type: ignore[method-assign]

    @accepting
    def __init__(
        self,
        data: Any = None,
        *,
        val: Any = "auto",
        test: Any = None,
        val_sets: dict[str, Any] | None = None,
        test_sets: dict[str, Any] | None = None,
        predict: Any = None,
        stratify: bool | Lookup | None = None,
        group_by: Lookup | Groups | None = None,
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
        split_batches: bool = True,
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
        turn_off_update_check()
        self._run = Run(self)
        super().__init__()
        self.save_hyperparameters(frame=outermost_constructor(self, call_stack()))
        declared = [] if split_column else declared_splits(self, data)
        test = data if test is None and "test" in declared else test
        if is_auto(val) and "val" in declared and not folds:
            val = data
        elif is_auto(val):
            val = None if val_sets and not (folds or split_column) else DEFAULT_VAL
        self.val_sets, self.test_sets = val_sets, test_sets
        self.data, self.val, self.test, self.predict = data, val, test, predict
        self.stratify, self.group_by, self.order_by, self.split_column = stratify, group_by, order_by, split_column
        self.folds, self.fold, self.split_seed = folds, fold, split_seed
        self.batch_size = DEFAULT_BATCH_SIZE if batch_size is None and global_batch_size is None else batch_size
        self.global_batch_size, self.eval_batch_size, self.drop_last = global_batch_size, eval_batch_size, drop_last
        self.shuffle, self.sampler, self.batch_sampler, self.seed = shuffle, sampler, batch_sampler, seed
        self.train_transforms, self.eval_transforms = train_transforms, eval_transforms
        self.split_batches, self.batch_transforms = split_batches, batch_transforms
        self.num_workers, self.cache, self.storage_options = num_workers, cache, storage_options
        self.on_error, self.on_resume_conflict = on_error, on_resume_conflict
        self._compose(AnyKind, Inspector)
        if "batch_size" in self.hparams and self.batch_size:
            self.hparams["batch_size"] = int(self.batch_size)  # where Lightning's batch size finder looks

    # The hooks for subclasses.

    def read(self, data: Any) -> Any:
        """Return the samples of ``data``, ``val``, ``test`` or ``predict`` as a `Source`. The default is the data."""
        return self._kind.read(data, self._run.opening)

    def augment(self, sample: Any, rng: np.random.Generator) -> Any:
        """Augment a training sample, after ``train_transforms``. Draws from ``rng`` repeat on any machine."""
        return sample

    def collate(self, samples: list[Any]) -> Any:
        """Return the samples as one batch. This runs in the workers."""
        return self._kind.collate(samples)

    def augment_batch(self, batch: Any, generator: torch.Generator) -> Any:
        """Augment a training batch on the device, after ``batch_transforms``."""
        return batch

    # Looking at the data.

    def indices(self, split: str = "train") -> Ids:
        """Return the ids of ``"train"``, ``"val"``, ``"test"`` or ``"predict"``: the samples' numbers in its source."""
        self._run.splits.check(split)
        subset = self._run.splits.find(split)
        return np.empty(0, np.int64) if subset is None else listed(subset.ids)

    @property
    def part_names(self) -> list[str]:
        """The names of the `Part`s of the training data, in the order that ``batch.parts`` counts in."""
        return names_of_parts(parts_in(self.data, self._kind.takes_part_dicts))

    def has_split(self, split: str) -> bool:
        """Return whether the DataModule has this split."""
        return bool(sets_of(self._run, split)) or split in self._run.splits

    def datapipe(self, split: str = "train") -> IterDataPipe:
        """Return a split's samples as they are read, with no shuffle, transforms or sharing among ranks."""
        self._run.splits.check(split)
        return SamplesPipe(self._run.splits[split])

    def batch_at(self, epoch: int, step: int, *, rank: int | None = None, world_size: int | None = None) -> Any:
        """Rebuild the training batch of any step, as a rank's loader yields it."""
        return self.loader("train", rank=rank, world_size=world_size).batch_at(epoch, step)

    def check(self) -> Report:
        """Read all the data, and report what is unreadable, mislabeled or on both sides of a split."""
        run = run_of(copy.copy(self))  # the user's own keeps its arguments and its workers
        with working("Checking the data"):
            report = self._inspector(run).check()
            for split, name in set_names(run):
                report.include(self._inspector(with_set(run, split, name)).check(), {split: f"{split}/{name}"}, name)
        return report

    def preview(
        self,
        split: str = "train",
        *,
        epoch: int = 0,
        step: int = 0,
        path: PathLike | None = None,
        predictions: Any = None,
        min_score: float = 0.5,
    ) -> PIL.Image.Image:
        """Draw the exact batch that the model gets at a step, and write it to ``path`` if given. A notebook shows it.

        Args:
            predictions: For images: a model, or what its ``predict_step`` returns for this batch, to draw beside the
                truth. A model keeps its mode and its device.
            min_score: The least score of a detection, or probability of one of several labels, that is drawn.
        """
        return self._inspector(self._run).preview(split, epoch, step, path, predictions, min_score)

    def each_fold(self) -> Iterator[Self]:
        """Yield a DataModule for each of ``folds``. They share what has been read, and nothing that is fitted."""
        if self.folds is None:
            raise DataError("each_fold() needs folds, the number of them.")
        self._run.source("train")
        for fold in range(self.folds):
            module = copy.copy(self)
            run_of(module).start_over()
            module.fold = fold
            yield module

    def loader(
        self,
        split: str,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        device: torch.device | str | None = None,
    ) -> Any:
        """Return a split's `Loader`, or under ``val_sets`` and ``test_sets`` a dict of them by name.

        What is not given comes from the running Trainer, else from the process group.
        """
        run, given = self._run, {"rank": rank, "world_size": world_size, "device": device}
        if not (sets := sets_of(run, split)):
            return Loader(run, split, given)
        own = {split: Loader(run, split, given)} if split in run.splits else {}
        return own | {name: Loader(run, split, given, name) for name in sets}

    # Checkpoints.

    def state_dict(self) -> State:
        """Return the position in the run, the splits' fingerprints and what was fitted, as a few plain values."""
        return self._run.state()

    def load_state_dict(self, state_dict: State) -> None:
        """Restore what was fitted and held out. In a loop of your own, training resumes with the next batch."""
        self._run.restore(state_dict)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: Any, map_location: Any = None, weights_only: bool | None = None, **kwargs: Any
    ) -> Self:
        """Rebuild the DataModule of a checkpoint, as the subclass that it was.

        With ``predict=``, the training files need not exist.

        Args:
            checkpoint_path: A path, URL or open file.
            map_location: Ignored: a DataModule has no tensors on a device.
            weights_only: As for ``torch.load``.
            **kwargs: Arguments that replace the saved ones.

        Raises:
            ResumeError: If an argument that could not be saved, such as a function, a DataFrame or credentials, is
                needed and is not given again.
        """
        turn_off_update_check()
        module, state, missing = rebuilt(cls, read_checkpoint(checkpoint_path, weights_only), kwargs)
        run = run_of(module)
        run.not_given_again, run.unsaved = missing, run.unsaved | missing
        run.restore(state)
        return module

    # For the library's own DataModules.

    @property
    def _kind(self) -> Kind:
        return self._run.kind

    def _compose(self, kind: type[Kind], inspector: type[Inspector], **fixed: Any) -> None:
        """End a constructor: choose the parts, and check the arguments. The kind gets those that are no attributes."""
        self._run.kind, self._inspector = kind(self, self._run, **fixed), inspector
        self._run.forget_splits()
        self._kind.check_arguments()
