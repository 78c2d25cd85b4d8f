import bz2
import csv
import datetime
import functools
import gzip
import http.server
import io
import json
import lzma
import shutil
import threading
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_data_kit import DataError
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.tables import TableData, dates, delimited, first_row, read_table
from lightning_data_kit.storage.tables.options import ReadOptions

CLEAN = 'code,price,city\n007,1234.5,Oslo\nNA,,"Rome, IT"\n12,-0.25,Köln\n'
FRAME = pd.DataFrame(
    {"code": ["007", "NA", "12"], "price": [1234.5, None, -0.25], "city": ["Oslo", "Rome, IT", "Köln"]}
)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="table.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def assert_clean(table, copies=1):
    assert [name.lower() for name in table.names] == ["code", "price", "city"]
    assert table.text("code").to_pylist() == ["007", "NA", "12"] * copies
    assert table.text("city").to_pylist() == ["Oslo", "Rome, IT", "Köln"] * copies
    np.testing.assert_array_equal(table.numbers("price"), [1234.5, np.nan, -0.25] * copies)


SAVED_AS = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n") + "  \n,,\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators on some rows": CLEAN.replace("Oslo", "Oslo,,"),
    "spaces": ' CODE , Price, City \n007 , 1234.5, Oslo\nNA, , "Rome, IT" \n12, -0.25 ,Köln\n',
    "tabs": "code\tprice\tcity\n007\t1234.5\tOslo\nNA\t\tRome, IT\n12\t-0.25\tKöln\n",
    "pipes": "code|price|city\n007|1234.5|Oslo\nNA||Rome, IT\n12|-0.25|Köln\n",
    "decimal commas": "code;price;city\n007;1234,5;Oslo\nNA;;Rome, IT\n12;-0,25;Köln\n",
    "thousands points": "code;price;city\n007;1.234,5;Oslo\nNA;;Rome, IT\n12;-0,25;Köln\n",
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "title": "Prices of 2024\n\n" + CLEAN,
    "padded title": "Prices,,\n,,\n" + CLEAN,
    "comments": "# exported, by hand\n# source: shop\n" + CLEAN,
    "separator hint": "sep=,\n" + CLEAN,
    "empty first column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_result(saved, how):
    assert_clean(read_table(saved(SAVED_AS[how])))


@pytest.mark.parametrize(
    ("content", "cause", "arguments"),
    [
        (CLEAN.encode("cp1252"), "not UTF-8.*encoding=", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), "not UTF-8.*encoding=", {"encoding": "utf-16"}),
        (CLEAN.partition("\n")[2], "no header.*column_names", {"column_names": ["code", "price", "city"]}),
        (CLEAN + "Total,1234.25,\n", "line 5 looks like a totals row", {"read_options": {"skipfooter": 1}}),
        (CLEAN + "code,price,city\n", "line 5 repeats the header", {"read_options": {"skiprows": [4]}}),
        (CLEAN.replace("city\n", "city\n,EUR,\n"), "(?s)line 2: 'EUR'.*units", {"read_options": {"skiprows": [1]}}),
        (CLEAN.replace("12,", "% checked\n12,"), "line 4 does not fit", {"read_options": {"comment": "%"}}),
    ],
)
def test_what_cannot_be_settled_names_its_cause_and_an_argument_settles_it(saved, content, cause, arguments):
    with pytest.raises(DataError, match=cause):
        read_table(saved(content)).numbers("price")
    assert_clean(read_table(saved(content), **arguments))


@pytest.mark.parametrize(
    ("content", "decimal", "value"),
    [('a,b\n"1,234",x\n56,y\n', ".", 1234), ("a;b\n1.234;x\n56;y\n", ",", 1234), ("a;b\n1,234;x\n5;y\n", ",", 1.234)],
)
def test_a_number_that_reads_two_ways_is_not_guessed(saved, content, decimal, value):
    with pytest.raises(DataError, match=r"(?s)line 2.*thousands separator"):
        read_table(saved(content)).numbers("a")
    assert read_table(saved(content), read_options={"decimal": decimal}).numbers("a")[0] == value


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,a,b\nx,y,1\n", "more than one column named 'a'"),
        ("a,b\nx,1\ny,2\nz,3,4\nw,5\n", "line 4 does not fit"),
        ("a,b,c\nx,1,2\ny,2\nw,5,6\n", "line 3 does not fit"),
        ('a,b\n1,"open\n2,x\n3,"y" z\n4,w\n', "line 2 opens a quote"),
        ('a,b\n1,x\n2,"open\n3,y\n', "line 3 opens a quote"),
    ],
)
def test_a_broken_file_is_refused(saved, content, message):
    with pytest.raises(DataError, match=message):
        read_table(saved(content))


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("ip,a\n192.168.100.200,1.234\n", [1.234]),
        ('tags,a\n"1,2",1.234\n"3,4",0.5\n', [1.234, 0.5]),
        ("lat;a\n52.5200;1,5\n48.1372;1.234\n", [1.5, 1234]),
        ('b,a\nx,"1,23,456.5"\n', [123456.5]),
    ],
)
def test_other_columns_do_not_mislead_about_the_decimal_mark(saved, content, values):
    assert read_table(saved(content)).numbers("a").tolist() == values


@pytest.mark.parametrize("label", ["", "Total (all rows)", "合計"])
@pytest.mark.parametrize("rows", [5, 300])
def test_a_row_of_sums_is_noticed_under_any_name(saved, label, rows):
    text = "shop,sold,price\n" + "a,2,1.5\n" * rows
    with pytest.raises(DataError, match=f"line {rows + 2} looks like a totals row"):
        read_table(saved(f"{text}{label},{2 * rows},{1.5 * rows}\n"))
    assert len(read_table(saved(f"{text}{label},{2 * rows},7\n"))) == rows + 1


def test_a_long_cell_is_read(saved):
    assert len(read_table(saved(f'a,b\n"x; {"y" * 200_000}",1\nz,2\n')).text("a")[0].as_py()) == 200_003


def test_lines_are_true_despite_titles_blank_rows_and_quoted_newlines(saved):
    table = read_table(saved('Report\n\nnote,n\n"two\nlines",1\n\nplain,oops\nlast,3\n', "boxes.csv"))
    assert [table.where(row) for row in range(3)] == ["boxes.csv line 4", "boxes.csv line 7", "boxes.csv line 8"]
    with pytest.raises(DataError, match="line 7: 'oops'"):
        table.numbers("n")
    np.testing.assert_array_equal(table.numbers("n", missing=["oops", 3]), [1, np.nan, np.nan])


@pytest.mark.parametrize("late", [0, 200])
@pytest.mark.parametrize("texts", [['"So" he said', "fine", '"open'], ['"open', "fine", 'closed"']])
def test_stray_quotes_in_a_tsv_are_text(saved, texts, late):
    texts = ["plain"] * late + texts
    table = read_table(saved("text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts), "a.tsv"))
    assert table.text("text").to_pylist() == texts


def test_one_column_is_not_split_at_its_punctuation(saved):
    texts = ["one; two", "three", "a; b; c", "d; e"]
    assert read_table(saved("\n".join(["text", *texts]))).text("text").to_pylist() == texts
    texts = ["so , so", "fine , yes"]
    assert read_table(saved("\n".join(["text", *texts]), "a.tsv")).text("text").to_pylist() == texts
    assert read_table(saved("\n".join(texts), "a.tsv"), column_names=["text"]).text("text").to_pylist() == texts


def test_a_nul_does_not_upset_the_search_for_the_separator(saved):
    assert read_table(saved('text,n\n"a, b; c\0",1\nd,2\n')).numbers("n").tolist() == [1, 2]


def test_the_first_row_of_a_headerless_file_is_kept_even_if_nearly_empty(saved):
    path = saved("a.jpg,,,,,\nb.jpg,1,2,3,4,cat\nc.jpg,1,2,3,4,dog\n")
    assert first_row(path) == ["a.jpg", "", "", "", "", ""]
    assert len(read_table(path, column_names=list("abcdef"))) == 3


@pytest.mark.parametrize("header", ["0,1,2", "2019,2020,2021", ",a,b"])
def test_numbered_and_unnamed_headers_are_headers(saved, header):
    assert len(read_table(saved(f"{header}\n5,3.5,1\n6,2.5,0\n"))) == 2


@settings(max_examples=150)
@given(
    rows=st.lists(st.tuples(*[st.text('ab ,;\t"\né', max_size=5)] * 2), min_size=1, max_size=12),
    separator=st.sampled_from(",;"),
    line_end=st.sampled_from(["\n", "\r\n"]),
    block=st.sampled_from([1, 20, 1 << 20]),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator, line_end, block):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=line_end).writerows([("x", "y"), *rows])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(text.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "_BLOCK", block)
        table = read_table(path, read_options={"sep": separator, "skiprows": 0})
    kept = [tuple(cell.strip() or None for cell in row) for row in rows if "".join(row).strip()]
    assert list(zip(table.text("x").to_pylist(), table.text("y").to_pylist(), strict=True)) == kept


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.parquet", lambda path: FRAME.set_index(pd.Index([5, 3, 9])).to_parquet(path)),
        ("a.feather", FRAME.to_feather),
        ("a.jsonl", functools.partial(FRAME.to_json, orient="records", lines=True)),
        ("a.json", functools.partial(FRAME.to_json, orient="records", indent=2)),
        ("a.xlsx", functools.partial(FRAME.to_excel, index=False, startrow=2, startcol=1)),
        ("a.csv.zip", functools.partial(FRAME.to_csv, index=False)),
        ("a.csv.gz", lambda path: path.write_bytes(gzip.compress(CLEAN.encode()))),
        ("a.csv.bz2", lambda path: path.write_bytes(bz2.compress(CLEAN.encode()))),
        ("a.csv.xz", lambda path: path.write_bytes(lzma.compress(CLEAN.encode()))),
        ("a.csv.zst", lambda path: path.write_bytes(pa.compress(CLEAN.encode(), "zstd", asbytes=True))),
    ],
)
def test_every_format_gives_the_same_table_and_a_cut_file_is_named(tmp_path, name, write):
    write(path := tmp_path / name)
    assert_clean(read_table(path))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(DataError, match=name):
        read_table(path)


def test_tables_in_memory():
    class Exporter:
        def __arrow_c_stream__(self, requested_schema=None):
            return pa.table(FRAME).__arrow_c_stream__(requested_schema)

    for data in (FRAME.set_index(pd.Index(list("xxy"))), FRAME.convert_dtypes(), FRAME.astype("category"), Exporter()):
        assert_clean(read_table(data))
    table = read_table(pd.DataFrame({0: [3.0, np.nan, 1e15], "mixed": [1, "a", None], "box": [[1, 2], [], None]}))
    assert table.text("0").to_pylist() == ["3", None, "1000000000000000"]
    assert table.text("mixed").to_pylist() == ["1", "a", None]
    assert table.column("box").to_pylist() == [[1, 2], [], None]
    assert table.where(2) == "row 2"
    with pytest.raises(DataError, match="Did you mean 'mixed'"):
        table.find("mxed")


def test_many_files_are_one_table(saved, tmp_path):
    paths = [saved(CLEAN, "parts/a[1].csv"), saved(SAVED_AS["decimal commas"].replace("code", "CODE"), "parts/b.csv")]
    for other in ("_SUCCESS", "README.md", "._a.csv"):
        saved("not data", f"parts/{other}")
    for data in (paths, tmp_path / "parts", f"{tmp_path}/*/*.csv"):
        assert_clean(read_table(data), copies=2)
        assert read_table(data).where(4) == "b.csv line 3"
    saved("code,price\n1,2\n", "parts/c.csv")
    with pytest.raises(DataError, match=r"c\.csv and a.* not parts of one table.*'city'"):
        read_table(tmp_path / "parts")
    with pytest.raises(DataError, match="no data file"):
        read_table(tmp_path / "absent.csv")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_is_the_folder_that_it_holds(saved, tmp_path, kind):
    def packed(folder):
        return shutil.make_archive(tmp_path / folder, kind, tmp_path / folder)

    saved(CLEAN, "one/adult.data")
    assert_clean(read_table(packed("one")))
    saved(CLEAN, "two/in/a.csv"), saved("Read me", "two/README.md"), FRAME.to_parquet(tmp_path / "two/in/b.parquet")
    assert_clean(read_table(path := packed("two")), copies=2)
    assert all(file.entry.version for file in TableData(path, None, ReadOptions()).files)


def test_no_file_is_dropped_and_no_test_set_taken_in_silently(saved, tmp_path):
    saved(CLEAN, "set/train.csv"), saved(CLEAN, "set/test.csv")
    with pytest.raises(DataError, match="holds 2 files"):
        read_table(shutil.make_archive(tmp_path / "set.csv", "zip", tmp_path / "set"))
    for data in (tmp_path / "set", shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set")):
        with pytest.raises(DataError, match="several splits") as raised:
            read_table(data)
        assert_clean(read_table(str(raised.value).split("'")[1]))
    assert_clean(read_table(sorted(tmp_path.glob("set/*.csv"))), copies=2)


def test_parts_are_cut_at_the_same_rows_however_the_files_are(saved):
    paths = [saved("n\n" + "".join(f"{n}\n" for n in range(k, k + 700)), f"{k}.csv") for k in range(0, 3500, 700)]
    parts = list(TableData(paths, None, ReadOptions()).parts(1024, lambda first: len(first.names)))
    assert [len(part) for part in parts] == [1024, 1024, 1024, 428]
    assert np.concatenate([part.numbers("n") for part in parts]).tolist() == list(range(3500))
    assert parts[1].where(400) == "1400.csv line 26"


def test_partition_folders_become_columns(tmp_path):
    pq.write_to_dataset(pa.table({"x": [1, 2], "city": ["New York", "Oslo"]}), tmp_path / "run=1", ["city"])
    assert read_table(tmp_path / "run=1").arrow.to_pydict() == {"x": [1, 2], "city": ["New York", "Oslo"]}


@pytest.mark.parametrize("pattern", ["", "month=*/*"])
@pytest.mark.parametrize(("name", "text"), [("a.csv", "x,y\n1,a\n"), ("a.jsonl", '{"x": "1", "y": "a"}')])
def test_partition_folders_become_columns_in_any_format(tmp_path, pattern, name, text):
    for month in ("01", "02"):
        (tmp_path / f"month={month}").mkdir()
        (tmp_path / f"month={month}" / name).write_text(text)
    assert read_table(tmp_path / pattern).arrow.to_pydict() == {"x": ["1", "1"], "y": ["a", "a"], "month": ["01", "02"]}
    assert read_table(tmp_path / "month=01" / name).names == ["x", "y"]


def test_json_lines_may_differ_in_keys_and_types(saved):
    records = [{"a": 1, "when": "2024-01-02"}, {"a": "x", "b": [1]}]
    table = read_table(saved("\n\n".join(map(json.dumps, records)), "a.jsonl"))
    assert table.arrow.to_pydict() == {"a": ["1", "x"], "when": ["2024-01-02", None], "b": [None, [1]]}
    assert table.where(1) == "a.jsonl line 3"


def test_the_sheet_with_the_table_is_found_or_named(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        pd.DataFrame({"Notes": ["read me"]}).to_excel(book, sheet_name="About", index=False)
        FRAME.to_excel(book, sheet_name="Data", index=False)
    assert_clean(read_table(path))
    assert read_table(path, read_options={"sheet_name": 0}).names == ["Notes"]
    with pytest.raises(DataError, match="Did you mean 'Data'"):
        read_table(path, read_options={"sheet_name": "Dta"})


def test_urls(saved, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("inner/a.csv", CLEAN)
    assert_clean(read_table(Location(f"zip://inner/a.csv::{tmp_path}/all.zip")))
    saved(gzip.compress(CLEAN.encode()), "a.csv.gz")
    FRAME.to_parquet(tmp_path / "a.parquet")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            assert_clean(read_table(f"{url}/a.parquet"))
            assert_clean(table := read_table(f"{url}/a.csv.gz?token=secret"))
            assert table.where(0) == "a.csv.gz line 2"
            with pytest.raises(DataError, match=r"b\.csv") as raised:
                read_table(f"{url}/b.csv?token=secret")
            assert "secret" not in str(raised.value)
        finally:
            server.shutdown()


def test_an_unknown_option_gets_a_suggestion(saved):
    with pytest.raises(DataError, match="Did you mean 'skiprows'"):
        read_table(saved(CLEAN), read_options={"skip_rows": 1})
    with pytest.raises(DataError, match="from 0 up"):
        read_table(saved(CLEAN), read_options={"skipfooter": -1})


@pytest.mark.parametrize("count", [45355.5, 1709553600, 1709553600000])
def test_days_of_a_spreadsheet_and_unix_time_are_dates_only_on_request(count):
    assert not dates.looks_like_date(pa.array([str(count)])).any()
    seconds, unread = dates.as_seconds(pa.array([count, 99999]), None)
    assert (seconds[0], unread.tolist()) == (datetime.datetime(2024, 3, 4, 12, tzinfo=datetime.UTC).timestamp(), [1])


@pytest.mark.parametrize(
    ("text", "dayfirst", "hour"),
    [
        *[(text, None, 0) for text in ("2024-03-04", "2024/3/4", "4 March 2024", "Mar 4, 2024", "04-Mar-24")],
        *[(text, True, 0) for text in ("04/03/2024", "4.3.2024", "04/03/24")],
        ("3/4/2024 1:00 PM", False, 13),
        ("2024-03-04T15:00:00+02:00", None, 13),
        ("2024-03-04 13:00:00.000000000", None, 13),
        ("2024-03-04 13:00:00 UTC", None, 13),
    ],
)
def test_dates(text, dayfirst, hour):
    assert dates.looks_like_date(pa.array([text])).all()
    seconds, unread = dates.as_seconds(pa.array([text, None, "NaT", "soon", "2024-13-01"]), dayfirst)
    assert seconds[0] == datetime.datetime(2024, 3, 4, hour, tzinfo=datetime.UTC).timestamp()
    assert np.isnan(seconds[1:]).all()
    assert unread.tolist() == [3, 4]
