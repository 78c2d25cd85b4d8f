"""The files that each split of images reads, which no two splits may share."""

from collections.abc import Mapping
from typing import Any, ClassVar

from lightning_data_kit.engine.arguments import shown
from lightning_data_kit.engine.parts.layout import Joined, divided
from lightning_data_kit.engine.selection.sources import Split, fingerprint
from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.order.orders import listed
from lightning_data_kit.storage.cache import Cache
from lightning_data_kit.storage.files import Location, redact
from lightning_data_kit.storage.store import Store
from lightning_data_kit.vision.any_kind import AnyKind
from lightning_data_kit.vision.sources import store_of
from lightning_data_kit.vision.stores import StoreRequest, open_store
from lightning_data_kit.vision.stores.hugging_face import DatasetStore


class ImageFilesKind(AnyKind):
    """Opens stores, and keeps held-out files out of training."""

    overlap_advice: ClassVar[str] = (
        "Narrow the training data to a subfolder, or its shards with a glob or a brace pattern."
    )

    def whole(self, subset: Split) -> Split:
        """Return the whole images that a split's samples are, or are parts of."""
        return subset

    def files_of(self, subset: Split) -> dict[str, str]:
        if isinstance(subset.source, Joined):
            return {path: name for own in divided(subset) for path, name in self.files_of(own).items()}
        origins = () if (store := store_of(subset.source)) is None else store.origins()
        return {origin: redact(origin) for origin in origins}

    def not_held_out(self, root: Location, names: list[str]) -> list[str]:
        """Return those files below a folder that no separate validation or test data has."""
        splits = self.run.splits
        held_out = (self.whole(splits[split]) for split in ("val", "test") if splits.is_separate(split))
        taken = {path for subset in held_out for path in self.files_of(subset)}
        return [name for name, path in zip(names, root.resolved(names), strict=True) if path not in taken]

    def open_store(
        self, data: Any, split: str, pictures: Mapping[str, str | None], **wishes: Any
    ) -> tuple[Store | None, list[str]]:
        """Open data that holds its own images, if it does, with lines for the summary. See `StoreRequest`."""
        module = self.module
        request = StoreRequest(data, split, pictures, storage_options=module.storage_options, **wishes)
        request.cache, request.disk_cache_gb = Cache(module.cache), module.disk_cache_gb
        return open_store(request), request.notes

    def has_training_files(self) -> bool:
        """Tell whether the training data can be read, which a checkpoint's model does not need for evaluation."""
        try:
            self.run.splits.require("train")
        except (DataError, OSError):
            return False
        return True

    def refuse_overlap(self, split: str) -> None:
        """Refuse separate held-out data whose files are trained on, unless it is, on purpose, the very same data."""
        if not self.run.splits.is_separate(split):
            return
        train, held_out = self.whole(self.run.splits["train"]), self.whole(self.run.splits[split])
        trained = self.files_of(train)
        shared = [name for path, name in self.files_of(held_out).items() if path in trained]
        advice = self.overlap_advice.format(split=split)
        first, second = store_of(train.source), store_of(held_out.source)
        is_one_dict = getattr(self.module, split) is self.module.data
        if isinstance(first, DatasetStore) and isinstance(second, DatasetStore) and not is_one_dict:
            shared = second.rows_among(listed(held_out.ids), first, listed(train.ids))
            advice = "Pass the two parts of one train_test_split, or a fraction."
        if shared and fingerprint(train.source) != fingerprint(held_out.source):
            argument = f"{split}_sets[{self.run.set_name!r}]" if self.run.set_name else split
            raise DataError(
                f"{len(shared):,} files of {argument}={shown(getattr(self.module, split))} are also trained on:"
                f"{first_few(shared, len(shared))}\n{advice}"
            )
