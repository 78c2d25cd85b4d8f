"""What calamine does not report about a sheet: formulas without a result, and the merged cells of an ODS file."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from xml.etree import ElementTree

Cell = tuple[int, int]
"""A row and a column, from 0."""

_FORMULA = re.compile(rb'<c r="([A-Z]+)(\d+)"([^<>]*)><f(?:[^<>]*/>|[^<>]*>[^<]*</f>)(?:<v[^<>/]*>([^<]*))?')
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def column_number(letters: bytes) -> int:
    """Return 1 for column A, and 27 for AA."""
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def uncalculated_formulas(book: zipfile.ZipFile, sheet: str) -> dict[Cell, str]:
    """Return the cells of an xlsx sheet, with their names, that hold a formula and no result.

    Libraries do not calculate: openpyxl stores no result, and XlsxWriter stores 0 for all.
    """
    if "xl/workbook.xml" not in book.namelist():
        return {}
    index = ElementTree.fromstring(book.read("xl/workbook.xml"))
    listed = next(it for it in index.iterfind(".//{*}sheet") if it.get("name") == sheet)
    link = next(value for name, value in listed.items() if name.endswith("}id"))
    links = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
    target = next(it.get("Target", "") for it in links if it.get("Id") == link)
    content = book.read(posixpath.join("xl", target).lstrip("/"))
    formulas = _FORMULA.findall(content) if b"</f>" in content else []
    asks_to_calculate = index.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    all_zero = asks_to_calculate and all(result == b"0" for *_, result in formulas)
    return {
        (int(row) - 1, column_number(letters) - 1): (letters + row).decode()
        for letters, row, attributes, result in formulas
        if all_zero or not (result or b't="str"' in attributes)
    }


def ods_merged_ranges(book: zipfile.ZipFile, sheet: str) -> Iterator[tuple[Cell, Cell]]:
    """Yield the first and the last cell of each merged range."""

    def count(element: ElementTree.Element, what: str) -> int:
        return max(int(element.get(f"{_ODS}number-{what}", 1)), 1)

    if b"-spanned=" not in (content := book.read("content.xml")):
        return
    table = next(it for it in ElementTree.fromstring(content).iter(f"{_ODS}table") if it.get(f"{_ODS}name") == sheet)
    top = 0
    for row in table.iter(f"{_ODS}table-row"):
        left = 0
        for cell in row:
            height, width = count(cell, "rows-spanned"), count(cell, "columns-spanned")
            if height * width > 1:
                yield (top, left), (top + height - 1, left + width - 1)
            left += count(cell, "columns-repeated")
        top += count(row, "rows-repeated")
