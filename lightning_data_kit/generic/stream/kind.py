"""The kind of data that can only be read in order."""

from typing import Any

import torch.distributed as dist

from lightning_data_kit.engine.arguments import check_count
from lightning_data_kit.engine.epochs import Batching, Epochs
from lightning_data_kit.engine.loading.assembler import Assembler, Recipe
from lightning_data_kit.engine.loading.transforms import Call
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection.splits import SPLITS_OF_STAGE, Splits, argument_of
from lightning_data_kit.engine.selection.splitting import SplitSettings, is_id_list
from lightning_data_kit.errors import DataError
from lightning_data_kit.generic.base import AnySamplesKind
from lightning_data_kit.generic.stream.assembler import StreamAssembler
from lightning_data_kit.generic.stream.epochs import StreamEpochs
from lightning_data_kit.generic.stream.levelling import WHOLE
from lightning_data_kit.generic.stream.orders import StreamOrders, whole_steps
from lightning_data_kit.generic.stream.source import Stream
from lightning_data_kit.generic.stream.splits import StreamSplits

_NEED_RANDOM_ACCESS = ("stratify", "group_by", "order_by", "split_column", "folds", "sampler", "batch_sampler")


class StreamKind(AnySamplesKind):
    """Splits a stream by the hashes of its keys, and reads it in the loader's process."""

    loading_arguments = AnySamplesKind.loading_arguments | {"buffer_size"}
    sample_arguments = AnySamplesKind.sample_arguments | {"copy_samples"}
    has_random_access = False
    takes_parts = False

    @property
    def orders(self) -> StreamOrders:
        """What reads the splits."""
        return StreamOrders(self.module, self.run)

    def check_arguments(self) -> None:
        check_count("buffer_size", self.module.buffer_size)
        check_count("steps_per_epoch", self.module.steps_per_epoch)
        refused = [name for name in _NEED_RANDOM_ACCESS if getattr(self.module, name) is not None]
        refused += [f"{name} as a list of ids" for name in ("val", "test") if is_id_list(getattr(self.module, name))]
        refused += [
            f"{n}={v!r}" for n, v in (("shuffle", "global"), ("on_error", "skip")) if getattr(self.module, n) == v
        ]
        if refused:
            raise DataError(
                f"{refused[0]} needs random access, which a stream lacks. Use DatasetDataModule, or leave it out. "
                "To keep groups whole, pass key=."
            )
        super().check_arguments()

    def open(self, data: Any, split: str) -> Stream:
        module = self.module
        return Stream(
            module.read(data), argument_of(split), decode_in_workers=module.key is None, copies=module.copy_samples
        )

    def splits(self, earlier: State | None) -> Splits:
        module, with_paths = self.module, self.orders.version == 1
        settings = SplitSettings.of(module)
        return StreamSplits(self.run.source, settings, module.predict, earlier, module.key, module.sharded, with_paths)

    def setup(self, stage: str) -> None:
        """See that the ranks read the same streams, or different ones under ``sharded=True``."""
        if (driver := self.run.running) and dist.is_initialized() and (placement := driver.placement()).world_size > 1:
            splits = (split for split in SPLITS_OF_STAGE[stage] if split in self.run.splits)
            for stream in dict.fromkeys(self.orders.split(split).stream for split in splits):
                stream.compare_among_ranks((placement.rank, placement.world_size), self.module.sharded)

    def epochs(self, batching: Batching) -> Epochs:
        return StreamEpochs(whole_steps(batching), self.orders, self.module.sharded)

    def assembler(self, recipe: Recipe) -> Assembler:
        transforms = [*map(Call, self.orders.split(recipe.split).stream.decoding), *recipe.transforms]
        shard = (recipe.rank, recipe.world_size) if self.module.sharded else WHOLE
        return StreamAssembler(self.completed(recipe._replace(transforms=transforms)), shard, self.module.copy_samples)

    def order_settings(self) -> State:
        module, version = self.module, self.orders.version
        own = {
            "buffer_size": module.buffer_size,
            "sharded": module.sharded,
            "endless": module.steps_per_epoch is not None,
        }
        return super().order_settings() | own | ({"version": version} if version > 1 else {})

    def extra_state(self, position: State | None) -> State:
        if self.module.steps_per_epoch and position and (epochs := self.run.training_epochs):
            stretch = self.orders.stretch(position["epoch"], epochs.batching.size)
            return {"stretch": [stretch.start, stretch.stop]}
        return {"stretch": self.run.saved and position and self.run.saved.get("stretch")}
