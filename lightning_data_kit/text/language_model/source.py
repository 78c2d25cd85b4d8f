"""Running text, tokenized once into a memory-mapped file, and read in windows."""

import contextlib
import errno
import functools
import hashlib
import itertools
import json
import os
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import working
from lightning_data_kit.order.hashing import derive
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.storage.cache import Arrays, Cache, cached_arrays
from lightning_data_kit.storage.tables.files import TableFile
from lightning_data_kit.text.batch import PackedText
from lightning_data_kit.text.language_model.batch import LanguageModelBatch
from lightning_data_kit.text.language_model.records import TextRecords
from lightning_data_kit.text.tokenizing import Tokenizer
from lightning_data_kit.text.tokens import TOKENS_AT_ONCE, Lexicon, Types, counts_of, starts_of
from lightning_data_kit.text.vocab import Vocab

_CHARACTERS_AT_ONCE = 1 << 21


class Corpus:
    """Documents end to end, as windows of ``length`` tokens and the one after. Less than a window is left at the end.

    Args:
        documents: Files, strings, or the `TextRecords` of a table.
        tokenizer: Splits each document.
        eos: The token for the end of a line, if any.
        length: The inputs in each window.
        cache: The argument of that name.

    Attributes:
        starts: The token at which each of a table's documents starts, or ``None`` for running text.
    """

    def __init__(
        self, documents: Iterable[TableFile | str], tokenizer: Tokenizer, eos: str | None, length: int, cache: Any
    ) -> None:
        self._cache = Cache(cache)  # which keeps a temporary folder alive
        with _writing_to(cache):
            folder = self._cache.folder("text")
        build = functools.partial(_written, documents, tokenizer, eos, folder)
        if self._cache.enabled and tokenizer.key and (files := _versions(documents)):
            found = cached_arrays("text", f"corpus-2-{derive(files, tokenizer.key, repr(eos)):016x}", build)
            if not _has_size(folder / f"{found['digest']}.tokens", int(found["size"])):
                found = build()
        else:
            found = build()
        self.length, self.size = length, int(found["counts"].sum())
        self.types: Types | None = json.loads(found["types"].tobytes())
        self.fingerprint = f"{found['digest']}-{length}"
        self._path, self._dtype = folder / f"{found['digest']}.tokens", str(found["dtype"])
        self._counts, self.starts = found["counts"], found.get("starts")
        if self.size <= length:
            raise DataError(f"The text has {self.size:,} tokens, too few for sequence_length={length}.")

    def __len__(self) -> int:
        return (self.size - 1) // self.length

    def __getitem__(self, index: Any) -> NDArray:
        return self._windows[index]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("codes", "_windows")}

    def counts(self, without: Ids) -> Ids:
        """Count each code, but not among the targets of these windows, given in rising order, or what is left after."""
        counts, step = self._counts.copy(), TOKENS_AT_ONCE // self.length + 1
        for start in range(0, len(without), step):
            counts -= counts_of(self[without[start : start + step]][:, 1:].ravel(), len(counts))
        if len(without) and without[-1] == len(self) - 1:
            counts -= counts_of(self.codes[len(self) * self.length + 1 :], len(counts))
        return counts

    @functools.cached_property
    def codes(self) -> NDArray:
        """The whole text."""
        return np.asarray(np.memmap(self._path, self._dtype, "r"))

    @functools.cached_property
    def _windows(self) -> NDArray:
        return sliding_window_view(self.codes, self.length + 1)[:: self.length]


class EncodedWindows:
    """A corpus's windows as ids of one vocabulary."""

    def __init__(self, corpus: Corpus, vocab: Vocab) -> None:
        self._corpus, self.mean_length = corpus, corpus.length
        self._ids = None if corpus.types is None else vocab.ids_of(corpus.types)

    def __len__(self) -> int:
        return len(self._corpus)

    def windows(self, index: Any) -> NDArray:
        """Return the inputs and the token after them, of one window or of an array of them."""
        return self._corpus[index] if self._ids is None else self._ids.take(self._corpus[index])

    def __getitem__(self, index: Any) -> dict[str, Any]:
        window = self.windows(index)
        return {"id": index, "inputs": window[..., :-1].astype(np.int64), "targets": window[..., 1:].astype(np.int64)}

    def steps(self, ids: Ids, sizes: Ids) -> PackedText:
        """Return batches of these sizes."""
        return PackedText(LanguageModelBatch, sizes.tolist(), self[ids])


@contextlib.contextmanager
def _writing_to(folder: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            raise
        raise DataError(f"Could not write the tokens to {folder}: {error}. Pass cache= a folder with room.") from error


def _written(documents: Iterable[TableFile | str], tokenizer: Tokenizer, eos: str | None, folder: Path) -> Arrays:
    """Write the codes to a file named by its content, which ranks and runs can share, and which is never stale."""
    lexicon, state, dtype = Lexicon(), hashlib.sha256(), np.dtype(np.uint32)
    lengths = array("q")
    with _writing_to(folder), tempfile.TemporaryDirectory(dir=folder, prefix=".") as partial:
        with (path := Path(partial, "tokens")).open("wb") as out, working("Tokenizing", unit="token") as advance:
            for codes in _tokenized(documents, tokenizer, eos, lexicon):
                out.write(codes.data)
                state.update(codes.data)
                dtype = codes.dtype
                advance(len(codes))
                lengths.append(len(codes))
        types = json.dumps(tokenizer.types(lexicon)).encode()
        state.update(types)
        name, size = state.hexdigest()[:32], path.stat().st_size
        counts = counts_of(np.memmap(path, dtype, "r") if size else np.zeros(0, dtype), len(tokenizer.vocab or lexicon))
        try:
            os.replace(path, folder / f"{name}.tokens")
        except PermissionError:  # Windows cannot replace a file that is mapped, which has the same content
            if not _has_size(folder / f"{name}.tokens", size):
                raise
    facts = {"digest": name, "size": size, "dtype": dtype.str, "counts": counts}
    if isinstance(documents, TextRecords):
        facts["starts"] = starts_of(np.array(lengths))
    return {"types": np.frombuffer(types, np.uint8), **{key: np.asarray(value) for key, value in facts.items()}}


def _has_size(path: Path, size: int) -> bool:
    return path.exists() and path.stat().st_size == size


def _tokenized(
    documents: Iterable[TableFile | str], tokenizer: Tokenizer, eos: str | None, lexicon: Lexicon
) -> Iterator[NDArray]:
    """Yield the codes of the documents, of which files are read a few megabytes at a time. An empty file has none."""
    if isinstance(documents, TextRecords):  # in one piece each
        yield from (codes for texts in documents.blocks() for codes in tokenizer.documents(texts, eos, lexicon))
        return
    for document in documents:
        if isinstance(document, str):
            yield from tokenizer.document([document], eos, lexicon)
            continue
        if not isinstance(document, TableFile):
            raise DataError(f"read must return strings, not a {type(document).__name__}.")
        stream: Any
        with document.open_text() as stream:
            stream.reconfigure(newline=None)
            blocks = iter(functools.partial(stream.read, _CHARACTERS_AT_ONCE), "")
            if first := next(blocks, ""):
                yield from tokenizer.document(itertools.chain([first], blocks), eos, lexicon)


def _versions(documents: Any) -> str | None:
    """Return what changes when one of the files does, or ``None`` if that is unknown."""
    if isinstance(documents, TextRecords):
        files = _versions(documents.table.files) if documents.table.files else None
        return files and repr((files, "column", documents.text))
    if isinstance(documents, list) and all(isinstance(file, TableFile) and file.entry.version for file in documents):
        return repr([(file.location.key_of(file.entry), file.options.encoding) for file in documents])
    return None
