"""A tar as a file that caches know by a key."""

import contextlib
import functools
import hashlib
import os

from lightning_data_kit.storage.ranged import RangedFile


class Tar(RangedFile):
    """A tar as it was when it was listed."""

    @property
    def name(self) -> str:
        """The file's name, without its folder."""
        return os.path.basename(self.location.url.partition("::")[0].partition("?")[0])

    @functools.cached_property
    def changed(self) -> int:
        """A local file's ``st_ctime``, which shows an edit that has kept the size and the other date. Else 0."""
        with contextlib.suppress(OSError):
            return os.stat(self.location.path()).st_ctime_ns if self.version and self.location.is_local else 0
        return 0

    @property
    def key(self) -> str:
        """Names this state of this file in caches."""
        options = self.location.options  # of which the credentials come and go
        server = [it.get("endpoint_url") for it in (options, options.get("client_kwargs") or {})]
        version = f"{self.version} {self.changed}" if self.changed else self.version
        return hashlib.sha256(repr((self.location.identity, server, self.size, version)).encode()).hexdigest()[:32]
