"""The interface of a tokenizer, and those that are a function from a text to its tokens."""

import functools
import itertools
import numbers
import re
import unicodedata
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_data_kit.errors import DataError
from lightning_data_kit.text.running_text import as_a_whole, by_line
from lightning_data_kit.text.tokens import Lexicon, Padding, Tokens, Types
from lightning_data_kit.text.vocab import UNK, Vocab

SEP, EOS = "<sep>", "<eos>"

_LONGEST_REMEMBERED = 16  # characters in a word, on average
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # and kana: written without spaces


class Framing(NamedTuple):
    """How a text or a pair becomes one sequence."""

    max_length: int | None = None
    bos: str | None = None
    eos: str | None = None


class Tokenizer(ABC):
    """Turns blocks of texts into flat arrays.

    Attributes:
        name: Must be the same when a checkpoint is loaded.
        key: Changes with the results, or is ``None`` if that cannot be known, so that they are not cached.
        vocab: Its own vocabulary, if it has one. Its codes are then ids, and it leaves the lexicon alone.
        padding: How its model expects a batch to be padded.
    """

    name: str
    key: str | None
    vocab: Vocab | None = None
    padding = Padding()

    @abstractmethod
    def texts(self, columns: Sequence[Sequence[str]], framing: Framing, lexicon: Lexicon) -> Tokens:
        """Return a sequence of at least one token for each text, or for each pair of two columns."""

    @abstractmethod
    def document(
        self, blocks: Iterable[str], eos: str | None, lexicon: Lexicon, *, complete: bool = True
    ) -> Iterator[np.ndarray]:
        """Yield the codes of a text that comes in consecutive blocks. A prompt is not ``complete``, so has no end."""

    def documents(self, texts: Sequence[str], eos: str | None, lexicon: Lexicon) -> list[np.ndarray]:
        """Return the codes of each of some whole documents."""
        return [np.concatenate(list(self.document([text], eos, lexicon))) for text in texts]

    def prompt(self, text: str, eos: str | None, lexicon: Lexicon) -> np.ndarray:
        """Return the codes of a text that is to be continued."""
        return np.concatenate(list(self.document([text], eos, lexicon, complete=False)))

    def types(self, lexicon: Lexicon) -> Types | None:
        """Return what the codes stand for."""
        if self.vocab is not None:
            return None
        if odd := [token for token in lexicon if not isinstance(token, str | numbers.Integral)]:
            raise DataError(f"The tokenizer must return strings or ids, but gave a {type(odd[0]).__name__}.")
        return [token if isinstance(token, str) else int(token) for token in lexicon]


class Function(Tokenizer):
    """A function from a text to its tokens."""

    def __init__(self, function: Callable[[str], Iterable[Any]], name: str | None = None) -> None:
        self._function, self.name, self.key = function, name or "a function", name

    def texts(self, columns: Sequence[Sequence[str]], framing: Framing, lexicon: Lexicon) -> Tokens:
        bos, eos = ([mark] if mark else [] for mark in (framing.bos, framing.eos))
        paired = len(columns) == 2
        room = framing.max_length and framing.max_length - len(bos) - len(eos) - paired
        if room is not None and room < len(columns):
            raise DataError(f"max_length={framing.max_length} leaves no room beside the special tokens.")
        if not paired:
            return _coded(((bos + self._split(text)[:room] + eos) or [UNK] for text in columns[0]), lexicon)
        pairs = (_cut(self._split(first), self._split(second), room) for first, second in zip(*columns, strict=True))
        codes, halves, *_ = _coded((half for one, two in pairs for half in ([*bos, *one, SEP], two + eos)), lexicon)
        segments = np.repeat(np.tile(np.array([0, 1], np.uint8), len(columns[0])), halves)
        return Tokens(codes, halves[::2] + halves[1::2], segments)

    def document(
        self, blocks: Iterable[str], eos: str | None, lexicon: Lexicon, *, complete: bool = True
    ) -> Iterator[np.ndarray]:
        if eos is None:
            for rows in as_a_whole(blocks, lambda texts: list(map(self._split, texts))):
                yield _coded(rows, lexicon).codes
            return
        for lines, last in by_line(blocks):
            codes, lengths, *_ = _coded((self._split(line.removesuffix("\n")) for line in lines), lexicon)
            unfinished = not ((last and complete) or lines[-1].endswith("\n"))
            yield np.insert(codes, np.cumsum(lengths)[: len(lines) - unfinished], lexicon[eos])

    def _split(self, text: str) -> list[Any]:
        try:
            if type(tokens := self._function(text)) is list:
                return tokens
            if isinstance(tokens, str) or hasattr(tokens, "keys"):
                raise TypeError(f"it must return a list of tokens, not a {type(tokens).__name__}")
            return list(tokens.tolist() if hasattr(tokens, "tolist") else tokens)
        except Exception as error:
            raise DataError(f"The tokenizer failed on {text[:80]!r}: {error}") from error


def _cut(first: list[Any], second: list[Any], room: int | None) -> tuple[list[Any], list[Any]]:
    """Fit a pair into so many tokens. The longer text gives way."""
    if room is None:
        return first, second
    first = first[: max(room - len(second), (room + 1) // 2)]
    return first, second[: room - len(first)]


def _coded(sequences: Iterable[list[Any]], lexicon: Lexicon) -> Tokens:
    codes, ends, code = array("I"), [0], lexicon.__getitem__
    for tokens in sequences:
        try:
            codes.extend(map(code, tokens))
        except TypeError as error:
            raise DataError(f"The tokenizer must return strings or ids, but gave {tokens!r:.80}.") from error
        ends.append(len(codes))
    return Tokens(np.frombuffer(codes, np.uint32), np.diff(ends))


def simple_tokenize(text: str) -> list[str]:
    """Split a text into lower-case words and single marks. This is the default tokenizer, ``"simple"``.

    Words keep inner apostrophes, markers such as ``<unk>`` stay whole, ``<br />`` is a space, and each Chinese or
    Japanese character is a token.
    """
    chunks = text.replace("<br />", " ").split()
    are_words = len(text) <= _LONGEST_REMEMBERED * len(chunks)  # remembering text without spaces would fill memory
    return list(itertools.chain.from_iterable(map(_remembered_pieces if are_words else _pieces, chunks)))


def _pieces(chunk: str) -> list[str]:
    return _token_pattern().findall(unicodedata.normalize("NFC", chunk).lower().replace("\u2019", "'"))


_remembered_pieces = functools.lru_cache(1 << 17)(_pieces)


@functools.cache
def _token_pattern() -> re.Pattern[str]:
    marks = "".join(mark for mark in map(chr, range(0x300, 0x10000)) if unicodedata.category(mark)[0] == "M")
    word = rf"(?:[^\W{_IDEOGRAPHS}]+|[{marks}\u200c\u200d]+)+"  # \w alone would tear words apart at their vowel signs
    return re.compile(rf"<[a-z]+>|{word}(?:'{word})*|\S")


NAMED: dict[str, Callable[[str], list[str]]] = {"simple": simple_tokenize, "whitespace": str.split, "characters": list}
