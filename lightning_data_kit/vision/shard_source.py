"""Image samples that are made of named members, as in WebDataset shards."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from lightning_data_kit.engine.selection.identities import Basis
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import Hashes
from lightning_data_kit.storage.shards import Members, Shards
from lightning_data_kit.storage.shards.encoding import decoded
from lightning_data_kit.storage.shards.pairing import Finder, Suffixes
from lightning_data_kit.storage.store import Store
from lightning_data_kit.vision.fields import Field
from lightning_data_kit.vision.fields.planes import resolution_ratio
from lightning_data_kit.vision.headers import IMAGE_SUFFIXES
from lightning_data_kit.vision.identities import ImageFiles, identifying_bytes
from lightning_data_kit.vision.pixel_checks import PixelFormatError
from lightning_data_kit.vision.resampling import Size, scaled, size_of
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.sources import ImageSource, Pixels

EXTENSIONS = tuple(suffix[1:] for suffix in IMAGE_SUFFIXES)
IMAGE_WORDS = ("img", "image", "rgb", "input", "photo")

T = TypeVar("T")


def worded(words: Iterable[str]) -> list[str]:
    """Return suffixes such as ``img.jpg`` for these words."""
    return [f"{word}.{extension}" for word in words for extension in (*EXTENSIONS, "gif", "npy")]


IMAGE_TIERS = worded(IMAGE_WORDS), EXTENSIONS, ("npy",)


@dataclass(frozen=True)
class ImageMembers(Members):
    """Finds the image by its usual names, where no suffix is given for it, and declared fields by theirs."""

    fields: tuple[str, ...] = field(default=(), kw_only=True)

    def choose(self, find: Finder) -> Suffixes:
        return self.filled(self.named(find), "image", IMAGE_TIERS, find)

    def named(self, find: Finder) -> Suffixes:
        """Return the suffixes that were given, and for each declared field those of the members of its name."""
        chosen = super().choose(find)
        for name in self.fields:
            word = name.lower()
            chosen = self.filled(chosen, name, ([*worded([word]), f"{word}.json"], [word]), find)
        return chosen

    @staticmethod
    def filled(chosen: Suffixes, role: str, tiers: Iterable[Iterable[str]], find: Finder) -> Suffixes:
        """Give a role that has no suffixes the usual ones, among the members that no other role has."""
        return {**chosen, role: chosen[role] or find(tiers, {suffix for some in chosen.values() for suffix in some})}

    def advice(self, role: str) -> str:
        if role in self.fields:
            return f"Each name in fields= must be that of a member, such as 'a.{role}.png' or 'a.{role}.npy'."
        argument = f"{role}_key" if role in ("image", "mask") else "extra_keys"
        return f"Fix the shard, or say with {argument}= what the member's name ends in."


class ShardSource(ImageSource):
    """The images of some shards, with their other members as fields.

    A subclass overrides `fields`, and gets a member's bytes from `member`.

    Args:
        store: What `ShardDataModule.open_shards` returns.

    Example:
        >>> class Captions(ShardSource):
        ...     def fields(self, index, extra=None):
        ...         return {"caption": self.member(index, "txt", extra).decode()}
        >>> class CaptionDataModule(ShardDataModule):
        ...     def read(self, data):
        ...         return Captions(self.open_shards(data, "txt"))
    """

    pixel_roles: tuple[str, ...] = ("image",)
    """The members that `pixels` and `field_pixels` read, which need not be fetched once it is cached."""

    store: Store

    def __init__(self, store: Store) -> None:
        self.store, self.cache_key, self.fingerprint = store, store.key, store.fingerprint

    def __len__(self) -> int:
        return len(self.store.names)

    @property
    def names(self) -> Sequence[str]:
        """Each sample's key."""
        return self.store.names

    @property
    def columns(self) -> Mapping[str, Any]:
        """The store's columns, for ``group_by`` and the like. Shards have ``"shard"``."""
        return self.store.columns

    def identity_basis(self, ignored: Collection[str]) -> Basis:
        """Know a sample by its image, so that it stays held out when its labels are corrected."""
        return self._files().basis()

    def identities(self, basis: Basis) -> Hashes:
        """Hash each image."""
        return self._files().identities(basis)

    def _files(self) -> ImageFiles:
        store = self.store
        read = functools.partial(identifying_bytes, store)
        return ImageFiles(store.names, store.sizes["image"], read, store.key, store.is_local)

    def declare(self, fields: Mapping[str, Field], required: bool) -> None:
        """Take the members with these fields' names for those fields."""
        if required and (lacking := [name for name in fields if name not in self.store.sizes]):
            raise DataError(
                f"fields names {lacking[0]!r}, but {self.store.place(0)} has no such files. Write shards with a member "
                "of that name, or return it from `read` in a subclass. SegmentationDataModule also takes folders as "
                f"its first argument: {{'images': ..., 'masks': ..., {lacking[0]!r}: ...}}."
            )
        self.stored_fields = {name: own for name, own in fields.items() if name in self.store.sizes}
        self.pixel_roles = tuple(dict.fromkeys([*self.pixel_roles, *self.stored_fields]))

    def field_pixels(self, index: int, first: Pixels, extra: Any, caches: Mapping[str, Any]) -> dict[str, Pixels]:
        found = {}
        for name, own in self.stored_fields.items():
            if self.store.sizes[name][index] < 0:
                continue
            if (pixels := caches[name].get(index) if name in caches else None) is None:
                pixels = self.decode_member(index, name, extra, functools.partial(self._decoded_field, own, first))
                if name in caches and pixels.image.size and 1 <= pixels.image.ndim <= 3:
                    caches[name].put(index, pixels)
            found[name] = pixels
        return found

    def _decoded_field(self, own: Field, first: Pixels, data: bytes) -> Pixels:
        def wanted(size: Size) -> Size:
            ratio, reduced = resolution_ratio(size, first.size), size_of(first.image)
            return size if reduced == first.size else scaled(reduced, ratio)

        return self.decode(data, wanted) if own.is_image else Pixels(own.decode(data), first.size)

    def member(self, index: int, role: str, extra: Any = None) -> bytes:
        """Return the bytes of a sample's member, from what has been read ahead if it is there."""
        data = (extra or {}).get((index, role)) or self.store.read(index, role)
        if data is None:
            raise DataError(f"it has no {role} in {self.store.place(index)}")
        return data

    def decode_member(self, index: int, role: str, extra: Any, decoder: Callable[[bytes], T]) -> T:
        """Decode a sample's member, and add its place to what goes wrong."""
        data = self.member(index, role, extra)
        try:
            return decoder(data)
        except PixelFormatError:  # which set-up gathers from several samples
            raise
        except ValueError as error:
            raise DataError(f"its {role} in {self.store.place(index)} cannot be used: {error}") from None

    def pixels(self, index: int, wanted: Callable[[Size], Size] | None = None, extra: Any = None) -> Pixels:
        return self.decode_member(index, "image", extra, lambda data: self.decode(data, wanted))

    def image_bytes(self, index: int) -> bytes:
        return self.member(index, "image")

    def fields(self, index: int, extra: Any = None) -> Sample:
        """Return the members that are not pixels, decoded by their extensions. Those that it lacks are ``None``."""
        if not isinstance(shards := self.store, Shards):
            return self.store.values(index)
        fields = dict.fromkeys(role for role in shards.sizes if role not in self.pixel_roles)
        for role in fields:
            if shards.sizes[role][index] >= 0:
                fields[role] = self.decode_member(index, role, extra, functools.partial(decoded, role))
        return fields
