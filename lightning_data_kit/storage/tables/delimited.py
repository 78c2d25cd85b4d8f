"""CSV and TSV files. CleverCSV finds the separator, Arrow parses regular text, and the csv module the rest."""

import contextlib
import csv
import functools
import io
import itertools
import re
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.tables import cells, footers, limits
from lightning_data_kit.storage.tables.files import RowFile, suffixes
from lightning_data_kit.storage.tables.layout import Row

_SEPARATORS = ",;\t|"
_SAMPLE_LINES = 40
_SAMPLE_CHARACTERS = 1 << 15
_BLOCK = 1 << 23
_ARROW_BLOCK = 1 << 20
_HINT = re.compile(r'"?sep=(.)"?[\r\n]')  # Excel's first line
_NUMBER_LIST = re.compile(r"\[[-+\d\s.,eE]+(?=\]|\Z)")
_SPACED_QUOTE = re.compile(r'" +(?=[,;|\t\r\n]|$)')


def _csv_reader(lines: Iterable[str], **dialect: Any) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MOST_CHARACTERS))  # there is one for the whole process
    return csv.reader(lines, **dialect)


def _likely_separator(lines: list[str], usual: str) -> str:
    """Choose among the marks that the first lines hold, given the one that the file's suffix stands for."""
    lines = io.StringIO(_NUMBER_LIST.sub("[", "".join(lines)), newline="").readlines()  # their commas say nothing
    if usual == "\t" and all(usual in line for line in lines):
        return usual
    marks = [mark for mark in _SEPARATORS if any(mark in line for line in lines[:10])]  # a title need not have it
    if usual == "\t" and usual not in marks:
        marks = [mark for mark in marks if mark in lines[0]]
    count = np.searchsorted(np.cumsum([len(line) for line in lines]), _SAMPLE_CHARACTERS) + 2
    sample = "".join(line.rstrip("\r\n") + "\n" for line in lines[:count]).replace("\0", "")
    if len(marks) > 1:
        from clevercsv.consistency import ConsistencyDetector  # it is slow to import
        from clevercsv.dialect import SimpleDialect

        dialects = [SimpleDialect(mark, quote, "") for mark in marks for quote in ('"', "")]
        scores = ConsistencyDetector().compute_consistency_scores(sample, dialects)
        return str(max(dialects, key=lambda dialect: (scores[dialect].Q or 0, dialect.delimiter == usual)).delimiter)
    mark = marks[0] if marks else usual
    is_rare = 2 * sample.count(mark) < sample.count("\n")
    is_punctuation = len({line.count(mark) for line in lines[-10:]}) > 2 and mark not in lines[0]
    return usual if is_rare or is_punctuation else mark


def _shortened(line: str) -> str:
    """Return a line, or as much of it as the search for the separator needs."""
    if len(line) <= _SAMPLE_CHARACTERS:
        return line
    return _NUMBER_LIST.sub("[", line)[:_SAMPLE_CHARACTERS].rstrip("\r\n") + "\n"


def _for_width(block: int, columns: int) -> int:
    """Grow a block with the columns of a wide file. Each has a fixed cost in each block, which would be quadratic."""
    return min(max(block * columns // 1024, block), 1 << 29)


def _arrow_columns(text: str, width: int, separator: str, quote: str | bool) -> list[pa.Array]:
    places = list(map(str, range(width)))
    as_text = dict.fromkeys(places, pa.string())
    table = pyarrow.csv.read_csv(
        pa.py_buffer(text.encode()),
        pyarrow.csv.ReadOptions(column_names=places, block_size=_for_width(_ARROW_BLOCK, 4 * width)),
        pyarrow.csv.ParseOptions(delimiter=separator, quote_char=quote),
        pyarrow.csv.ConvertOptions(column_types=as_text, null_values=[""], strings_can_be_null=True, check_utf8=False),
    )
    return [column.combine_chunks() for column in table.columns]


class DelimitedFile(RowFile):
    """A text file with a separator between its cells."""

    @functools.cached_property
    def decimal(self) -> cells.Decimal:
        return self._shown_decimal(
            "unsure" if self._separator == ";" else "point", points_expected=self._separator == ","
        )

    def rows(self) -> Generator[Row, None, None]:
        with self.open_text() as stream:
            yield from self._parsed(self.lines(stream))

    def blocks(self) -> Generator[pa.Table, None, None]:
        first = self.layout.first
        # The head, and so every skipped line, is read row by row.
        last = max([self.head[min(first, len(self.head) - 1)].line, *self.options.skipped_lines])
        with self.open_text() as stream:
            lines = self.lines(stream)
            yield self._block_of(itertools.islice(self._parsed(lines, stop=last), first, None))
            while text := stream.read(self._block_size) + next(lines, ""):
                if not text.isspace():
                    block = self._regular(text)
                    yield self._irregular(text, lines) if block is None else block

    @functools.cached_property
    def _block_size(self) -> int:
        return _for_width(_BLOCK, len(self.layout.names))

    @functools.cached_property
    def _separator(self) -> str:
        if self.options.sep:
            return self.options.sep
        with self.open_text() as stream:
            lines = (_shortened(line) for line in self.lines(stream) if not line.isspace())
            sample = list(itertools.islice(lines, _SAMPLE_LINES + len(self.options.skipped_lines)))
        if sample and (hint := _HINT.match(sample[0])):
            return hint[1]
        usual = "\t" if suffixes(self.entry.name)[0] in (".tsv", ".tab") else ","
        is_one_column = len(self.options.column_names or ()) == 1
        return usual if is_one_column else _likely_separator(sample[-_SAMPLE_LINES:], usual)

    @functools.cached_property
    def _quote(self) -> str:
        """Many tab-separated files have no quoting. Such a file has it only if all its quotes are well formed."""
        if self.options.quotechar is not None:
            return self.options.quotechar
        if self._separator != "\t":
            return '"'
        with self.open_text() as stream:
            if not any('"' in text for text in iter(functools.partial(stream.read, _BLOCK), "")):
                return ""
        with self.open_text() as stream, contextlib.suppress(csv.Error):
            for row in _csv_reader(self.lines(stream), delimiter="\t", strict=True):
                if any("\n" in cell and cell.count("\t") >= max(len(row) - 1, 1) for cell in row):
                    return ""  # two stray quotes have swallowed the rows between them
            return '"'
        return ""

    def _reader(self, lines: Iterable[str], strict: bool = False) -> Any:
        return _csv_reader(
            lines,
            delimiter=self._separator,
            quotechar=self._quote or None,
            quoting=csv.QUOTE_MINIMAL if self._quote else csv.QUOTE_NONE,
            escapechar=self.options.escapechar or None,
            skipinitialspace=True,
            strict=strict,
        )

    def _parsed(self, lines: Iterable[str], stop: float = np.inf, from_top: bool = True) -> Iterator[Row]:
        """Yield rows up to the one that reaches line ``stop``, and take no line beyond it."""
        skipped, comment = self.options.skipped_lines if from_top else (), self.options.comment
        record: list[str] = []

        def noted() -> Iterator[str]:
            for number, line in enumerate(lines, 1):
                hint = number == 1 and from_top and _HINT.match(line)
                left_out = not record and (number in skipped or hint or (comment and line.startswith(comment)))
                record.append("" if left_out else line)
                yield record[-1]

        reader = self._reader(noted())
        try:
            for row in reader:
                line = reader.line_num - len(record) + 1
                if len(record) > 1:
                    list(self._reader((_SPACED_QUOTE.sub('"', text) for text in record), strict=True))
                record.clear()
                limits.check_columns(len(row), self)
                if any(row := [cell.strip() for cell in row]):
                    yield Row(line, row)
                if reader.line_num >= stop:
                    return
        except csv.Error:
            raise DataError(
                f"{self} line {reader.line_num - len(record) + 1} opens a quote that is not closed properly. Fix it, "
                "or pass read_options={'quotechar': ''} if the file has no quoting, or {'escapechar': '\\\\'}."
            ) from None

    def _irregular(self, text: str, rest: Iterable[str]) -> pa.Table:
        lines = io.StringIO(text, newline="").readlines()
        try:
            rows = list(self._parsed(itertools.chain(lines, rest), len(lines), from_top=False))
            return self._block_of(self._with_footer_fitted(rows) if len(text) < self._block_size else rows)
        except DataError as error:
            failure = error
        # Lines are not counted on the fast way. Reading from the top fails again, at the true line.
        deque(self._checked(itertools.islice(self.rows(), self.layout.first, None)), maxlen=0)
        raise failure

    def _with_footer_fitted(self, rows: list[Row]) -> list[Row]:
        """Put each line of the footer into one cell, so that it is skipped or named like that of a sheet."""
        columns, count = self.layout.columns, self.options.skipfooter
        if count is None:
            short = list(itertools.takewhile(lambda row: len(row.cells) <= columns[-1], reversed(rows)))
            count = len(short) if short and footers.is_marked_as_note(short[-1].cells[0]) else 0
        for place in range(max(len(rows) - count, 0), len(rows)):
            fitted = [""] * (columns[-1] + 1)
            fitted[columns[0]] = " ".join(rows[place].cells)
            rows[place] = Row(rows[place].line, fitted)
        return rows

    def _regular(self, text: str) -> pa.Table | None:
        """Parse whole lines with Arrow, or return ``None`` if they need more care than it takes."""
        names, columns, _ = self.layout
        separator, quote, options = self._separator, self._quote, self.options
        quoted = bool(quote) and quote in text
        careful = any(mark and mark in text for mark in (options.comment, options.escapechar))
        if careful or separator == " " or not separator.isascii():
            return None
        if quoted and f" {quote}" in text and re.search(rf"(?m)(^|{re.escape(separator)}) +{re.escape(quote)}", text):
            return None
        try:
            arrays = _arrow_columns(text, max(len(self.head[-1].cells), columns[-1] + 1), separator, quoted and quote)
        except pa.ArrowInvalid:
            return None
        if quoted and any(mark in cells.characters(array).tobytes() for array in arrays for mark in (b"\n", b"\r")):
            return None
        arrays = [cells.as_text(array) for array in arrays]
        if any(arrays[place].null_count < len(arrays[place]) for place in set(range(len(arrays))) - set(columns)):
            return None
        block = pa.table([arrays[place] for place in columns], names)
        if all(array.null_count for array in arrays):
            return block.filter(np.any([np.asarray(array.is_valid()) for array in arrays], axis=0))
        return block
