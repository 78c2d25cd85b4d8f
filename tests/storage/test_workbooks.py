"""Workbooks and reports as people lay them out."""

import datetime
import re
import zipfile

import openpyxl
import pytest

from lightning_data_kit import DataError
from lightning_data_kit.storage.tables import read_table

HEADER = ["site", "size", "kind"]
BODY = [["north", 1, "p"], ["north", 2, "q"], ["south", 4, "p"], ["south", 8, "q"]]
CLEAN = {"site": ["north", "north", "south", "south"], "size": ["1", "2", "4", "8"], "kind": ["p", "q", "p", "q"]}


@pytest.fixture
def workbook(tmp_path):
    def save(rows, merged=(), change=None):
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        for cells in merged:
            book.active.merge_cells(cells)
        if change:
            change(book)
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return save


def columns(path, **read_options):
    return read_table(path, read_options=read_options).arrow.to_pydict()


def rewritten(path, old, new):
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy := path.with_name("copy.xlsx"), "w") as target:
        for name in source.namelist():
            target.writestr(name, re.sub(old, new, source.read(name)))
    return copy


@pytest.mark.parametrize(
    ("rows", "merged"),
    [
        ([HEADER, *BODY], ["A2:A3", "A4:A5"]),
        ([["Survey"], HEADER, *BODY], ["A1:C1", "A3:A4"]),
        ([["Survey"], [], ["Exported:", "today"], [], HEADER, *BODY], ["A1:C2"]),
        ([HEADER, [], *BODY], ["A1:A2", "B1:B2", "C1:C2"]),
        ([["site", "Sample"], [None, "size", "kind"], *BODY], ["A1:A2", "B1:C1"]),
        ([[site, None, *rest] for site, *rest in [HEADER, *BODY]], ["A1:B1", "A2:B3", "A4:B5"]),
    ],
)
def test_merged_cells_read_as_they_are_shown(workbook, rows, merged):
    assert columns(workbook(rows, merged)) == CLEAN


def test_names_that_repeat_below_merged_cells_take_their_group(workbook):
    rows = [["site", "Sales", None, "Costs"], [None, "Q1", "Q2", "Q1", "Q2"], ["a", 1, 2, 3, 4], ["b", 5, 6, 7]]
    found = columns(workbook(rows, ["A1:A2", "B1:C1", "D1:E1", "D4:E4"]))
    assert list(found) == ["site", "Sales Q1", "Sales Q2", "Costs Q1", "Costs Q2"]
    assert found["Costs Q2"] == ["4", "7"]


def test_a_merged_name_above_data_is_no_second_header(workbook):
    found = columns(workbook([["name", None, "kind"], ["Ada", "King", "p"], ["Al", "Bell", "q"]], ["A1:B1"]))
    assert found["name"] == ["Ada", "Al"]


def test_merged_cells_of_an_ods_file(tmp_path):
    def cell(text, extra=""):
        return f'<table:table-cell office:value-type="string" {extra}><text:p>{text}</text:p></table:table-cell>'

    rows = [cell("kind") + cell("site"), cell("p") + cell("north", 'table:number-rows-spanned="2"')]
    body = "".join(
        f"<table:table-row>{it}</table:table-row>" for it in [*rows, cell("q") + "<table:covered-table-cell/>"]
    )
    spaces = " ".join(
        f'xmlns:{it}="urn:oasis:names:tc:opendocument:xmlns:{it}:1.0"' for it in ("office", "table", "text")
    )
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        sheet = f'<table:table table:name="S">{body}</table:table>'
        book.writestr("content.xml", f"<office:document-content {spaces}>{sheet}</office:document-content>")
    assert columns(tmp_path / "a.ods") == {"kind": ["p", "q"], "site": ["north", "north"]}


@pytest.mark.parametrize("kind", ["xlsx", "csv"])
@pytest.mark.parametrize(
    ("footer", "count"),
    [
        ([[], ["Source:", "own survey"]], 1),
        ([["* provisional"], ["Printed on Monday"]], 2),
        ([["Total", 15, ""], [], ["Note: sizes, in metres"]], 2),
        ([["Total", 15, ""], ["Average", 3.75, ""]], 2),
        ([["All sizes were measured by hand", "", ""]], 1),
    ],
)
def test_a_footer_is_refused_with_the_number_of_rows_to_skip(workbook, tmp_path, kind, footer, count):
    rows = [HEADER, *BODY, *footer]
    (tmp_path / "a.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    path = workbook(rows) if kind == "xlsx" else tmp_path / "a.csv"
    with pytest.raises(DataError, match=f"'skipfooter': {count}"):
        columns(path)
    assert columns(path, skipfooter=count) == CLEAN


def test_a_note_may_be_unmarked_or_beside_the_table(workbook):
    path = workbook([HEADER, *BODY, [], [None, None, None, None, "Draft"]])
    with pytest.raises(DataError, match=r"line 7 looks like a note.*'skipfooter': 1"):
        columns(path)
    assert columns(path, skipfooter=1) == CLEAN


@pytest.mark.parametrize(
    "rows",
    [
        [HEADER, *BODY, ["east"]],
        [HEADER, *BODY, [], ["east", 3]],
        [["text", "label"], ["Fine"], ["Note: a text that nobody has labeled yet"]],
        [["sex", "count"], *[["Male", 1], ["Female", 2], ["Total", 3]] * 3],
        [HEADER, *[["Total Wine", 5, "p"]] * 9],
    ],
)
def test_rows_that_only_resemble_a_footer_are_data(workbook, rows):
    assert len(read_table(workbook(rows))) == len(list(filter(None, rows))) - 1


def test_subtotals_are_refused_with_the_rows_to_skip(workbook):
    path = workbook([HEADER, *BODY[:2], ["north Total", 3], *BODY[2:], ["south Total", 12], ["Grand Total", 15]])
    with pytest.raises(DataError, match=r"line 4 looks like a subtotal.*'skiprows': \[3, 6, 7\]"):
        columns(path)
    assert columns(path, skiprows=[3, 6, 7]) == CLEAN
    assert len(columns(path, skiprows=[], skipfooter=0)["site"]) == 7
    rows = [["site", "kind", "size"], *[["north", "p", 1], [None, "q", 2], [None, "Subtotal", 3]] * 2]
    with pytest.raises(DataError, match=r"'skiprows': \[3, 6\]"):
        columns(workbook(rows, ["A2:A4", "A5:A7"]))


def test_a_hidden_sheet_is_read_only_by_name(workbook):
    def hide_one_in_front(book):
        lookup = book.create_sheet("Lookup", 0)
        lookup.append(["code", "name"]), lookup.append(["n", "north"])
        lookup.sheet_state, book.active = "hidden", 1

    path = workbook([HEADER, *BODY], change=hide_one_in_front)
    assert columns(path) == CLEAN
    assert list(columns(path, sheet_name="Lookup")) == ["code", "name"]


@pytest.mark.parametrize("stored", [b"<v/>", b"<v>0</v>"])
def test_a_formula_gives_its_result_and_is_refused_without_one(workbook, stored):
    path = workbook([["a", "b"], [1, 2], [3, "=A3*2"]])
    assert columns(rewritten(path, rb"<v ?/>|<v></v>", b"<v>6</v>"))["b"] == ["2", "6"]
    path = rewritten(path, rb"<v ?/>|<v></v>", stored)
    with pytest.raises(DataError, match=r"(?s)never calculated.*B3.*'empty_formulas': True"):
        columns(path)
    assert columns(path, empty_formulas=True)["b"] == ["2", None]
    assert columns(path, skipfooter=1)["b"] == ["2"]


def test_formats_do_not_change_values_and_error_cells_are_empty(workbook):
    def formatted(book):
        for name, form in {"A2": "0%", "B2": '"$"#,##0.00', "C2": "dd/mm/yy"}.items():
            book.active[name].number_format = form

    rows = [["share", "price", "born"], [0.05, 1137.25, datetime.date(1955, 3, 4)], ["#DIV/0!", 1, "#N/A"]]
    expected = {"share": ["0.05", None], "price": ["1137.25", "1"], "born": ["1955-03-04", None]}
    assert columns(workbook(rows, change=formatted)) == expected
