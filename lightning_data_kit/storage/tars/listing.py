"""Read a tar's headers, to find where each file's bytes lie."""

import posixpath
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.tars.file import Tar

HEADER = tarfile.BLOCKSIZE
MOST_MEMBERS = 10_000_000
MOST_HEADER_BYTES = 1 << 20
"""The most that a member's long name and attributes may take."""

_MOST_PADDING = 4 << 20
_LINK_ROUNDS = 4  # each doubles the length of the chains that are followed
_EXTENDED = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE, b"X")


class Member(NamedTuple):
    """A file in a tar, or a link to one."""

    name: str
    offset: int
    size: int
    check: int  # the CRC-32 of the header before its bytes


class _Header(tarfile.TarInfo):
    """Refuses sizes that would have ``tarfile`` go round in circles, or read a whole shard as one name."""

    def _proc_member(self, tar: tarfile.TarFile) -> Any:  # the method that tarfile offers to subclasses
        if self.size < 0 or (self.type in _EXTENDED and self.size > MOST_HEADER_BYTES):
            raise tarfile.ReadError
        member = super()._proc_member(tar)  # type: ignore[misc]
        if member.size < 0:
            raise tarfile.ReadError
        return member


def list_members(tar: Tar, shown: str) -> tuple[list[Member], list[str]]:
    """Return the files of an uncompressed tar, which messages call ``shown``, and the names that lead to no bytes."""
    files, links = [], {}
    with tar.open() as stream:
        for count, header in enumerate(_headers(stream, tar.size, shown)):
            if count == MOST_MEMBERS:
                raise DataError(f"{shown} has more than the {MOST_MEMBERS:,} members that a tar may have. Split it.")
            name = posixpath.normpath(header.name).lstrip("/")
            if header.issparse():
                raise DataError(f"In {shown}, {name!r} is a sparse file. Pack it again, without --sparse.")
            if header.isreg():
                stream.seek(header.offset_data - HEADER)
                files.append(Member(name, header.offset_data, header.size, zlib.crc32(stream.read(HEADER))))
            elif header.islnk():
                links[name] = posixpath.normpath(header.linkname).lstrip("/")
            elif header.issym():
                links[name] = posixpath.normpath(posixpath.join(posixpath.dirname(name), header.linkname))
    for _ in range(_LINK_ROUNDS):
        links = {name: links.get(target, target) for name, target in links.items()}
    by_name = {file.name: file for file in files}
    files += [by_name[to]._replace(name=name) for name, to in links.items() if to in by_name and to != name]
    return files, [name for name, target in links.items() if target not in by_name]


def is_undated(header: bytes) -> bool:
    """Tell whether a header lacks a date, so that other content of the same name and size would have it too."""
    return not header[136:148].strip(b"0 \0")


def _headers(stream: IO[bytes], size: int, shown: str) -> Iterator[tarfile.TarInfo]:
    """Yield the headers, also of tars that were joined end to end. Unlike ``tarfile``, take no damage for the end."""
    start, last = 0, None
    while start < size or not size:
        stream.seek(start)
        try:
            with tarfile.TarFile(fileobj=stream, tarinfo=_Header, encoding="utf-8", errors="backslashreplace") as tar:
                for last in iter(tar.next, None):
                    tar.members.clear()  # type: ignore[attr-defined]  # or they would all stay in memory
                    yield last
        except DataError:
            raise
        except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError):
            break
        stream.seek(tar.offset)
        rest = stream.read(_MOST_PADDING)
        padding = (len(rest) - len(rest.lstrip(b"\0"))) // HEADER * HEADER
        if not 0 < padding < _MOST_PADDING:
            break
        if not rest.strip(b"\0"):
            return
        start = tar.offset + padding
    if last is None:
        raise DataError(f"{shown} is not a tar file, or is truncated before its first member.")
    raise DataError(f"{shown} is truncated or damaged, in or just after {last.name!r}. Copy or write it again.")
