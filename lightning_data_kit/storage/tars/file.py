"""A tar as a file that caches know by a key."""

import hashlib
import os

from lightning_data_kit.storage.addresses import Entry
from lightning_data_kit.storage.ranged import RangedFile


class Tar(RangedFile):
    """A tar as it was when it was listed."""

    @property
    def name(self) -> str:
        """The file's name, without its folder."""
        return os.path.basename(self.location.url.partition("::")[0].partition("?")[0])

    @property
    def key(self) -> str:
        """Names this state of this file in caches."""
        state = self.location.key_of(Entry("", self.size, self.version))
        return hashlib.sha256(repr(state).encode()).hexdigest()[:32]
