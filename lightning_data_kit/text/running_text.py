"""Tokenize a document of any size a part at a time: by line, or with the result of tokenizing it whole."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

EncodeBatch = Callable[[list[str]], list[list[Any]]]

PIECE = 1 << 16
"""Characters in one call of the tokenizer, roughly."""
LONGEST_PIECE = 1 << 23
"""A piece that grows to so many characters is cut even though that may change the tokens at the cut."""

_CONTEXT = 256  # characters on either side of a cut that can affect it
_CUTS_TRIED = 24


def by_line(blocks: Iterable[str]) -> Iterator[tuple[list[str], bool]]:
    """Yield the lines of consecutive blocks of text, and whether they are the last. A line of several blocks is cut."""
    blocks = iter(blocks)
    text = next(blocks, "")
    for more in blocks:
        cut = _last_break(text)
        yield _lines_of(text[:cut]), False
        text = text[cut:] + more
    yield _lines_of(text), True


def _lines_of(text: str) -> list[str]:
    """Split a text into lines that keep their ends."""
    *whole, rest = text.split("\n")
    return [line + "\n" for line in whole] + ([rest] if rest or not whole else [])


def as_a_whole(blocks: Iterable[str], encode: EncodeBatch) -> Iterator[list[list[Any]]]:
    """Yield lists of tokens that add up to those of the joined blocks.

    No place is safe to cut for every tokenizer: GPT-2 has one token for two line ends, and SentencePiece marks the
    start of each text. So the tokenizer is asked where a cut changes nothing, and each piece is tokenized behind the
    end of the one before it, whose tokens are then dropped.
    """
    context, text, searched = "", "", 0
    for block in blocks:
        text, start, pieces = text + block, 0, []
        while searched + PIECE + _CUTS_TRIED + _CONTEXT <= len(text):
            searched += PIECE
            if cut := next((at for at in range(searched, searched + _CUTS_TRIED) if _is_safe(text, at, encode)), 0):
                pieces.append((context, text[start:cut]))
                context, start, searched = text[cut - _CONTEXT : cut], cut, cut
            elif searched - start >= LONGEST_PIECE:
                cut = start + _last_break(text[start:searched])
                pieces.append((context, text[start:cut]))
                context, start = "", cut
        if pieces:
            yield _without_context(pieces, encode)
        text, searched = text[start:], searched - start
    yield _without_context([(context, text)], encode)


def _is_safe(text: str, cut: int, encode: EncodeBatch) -> bool:
    """Tell whether the tokens before a cut are the same with and without the text after it.

    It is asked from two starts, since in a long run of digits or of one letter the tokens depend on where it began.
    """
    for start in (cut - _CONTEXT, cut - _CONTEXT + 1):
        before, across = encode([text[start:cut], text[start : cut + _CONTEXT]])
        if across[: len(before)] != before:
            return False
    return True


def _without_context(pieces: list[tuple[str, str]], encode: EncodeBatch) -> list[list[Any]]:
    rows = encode([context + piece for context, piece in pieces])
    for row, (context, piece) in enumerate(pieces):
        if context:
            (before,) = encode([context])
            is_repeatable = rows[row][: len(before)] == before  # BPE dropout is not
            rows[row] = rows[row][len(before) :] if is_repeatable else encode([piece])[0]
    return rows


def _last_break(text: str) -> int:
    return text.rfind("\n") + 1 or max(text.rfind(" "), 0) or len(text)
