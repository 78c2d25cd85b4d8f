"""Files that are past the table reader's limits, or damaged."""

import contextlib
import gzip
import io
import json
import pickle
import random
import zipfile

import pandas as pd
import pyarrow as pa
import pytest

from lightning_data_kit import DataError
from lightning_data_kit.storage.tables import limits, read_table

FRAME = pd.DataFrame({"code": ["007", "NA"] * 60, "price": [1234.5, None] * 60, "city": ['"Oslo"', "Rome, IT"] * 60})
SHEET = "xl/worksheets/sheet1.xml"


def written(write):
    write(content := io.BytesIO())
    return content.getvalue()


def zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def workbook(change=bytes):
    with zipfile.ZipFile(io.BytesIO(written(lambda file: FRAME[:4].to_excel(file, index=False)))) as book:
        members = {name: book.read(name) for name in book.namelist()}
    return zipped({**members, SHEET: change(members[SHEET])})


def bomb():
    return b"a,b\n" + b"x,1\n" * (1 << 23)


REFUSED = {
    "long.csv": (lambda: b"a,b\n" + b"x" * (limits.MOST_CHARACTERS + 1), "line of over"),
    "long.jsonl": (lambda: b"{" + b" " * limits.MOST_CHARACTERS, "line of over"),
    "blank.csv": (lambda: b"\n" * (limits.MOST_BLANK_LINES + 1), "blank lines"),
    "wide.csv": (lambda: b"a," * limits.MOST_COLUMNS, "columns, and the limit"),
    "deep.jsonl": (lambda: b'{"a":' + b"[" * 40 + b"]" * 40 + b"}", "nested over"),
    "deeper.json": (lambda: b"[" * 10**6, "nested too deep"),
    "keys.json": (lambda: json.dumps([{key: 1} for key in range(10_000)]).encode(), "10,000 different keys"),
    "bomb.csv.gz": (lambda: gzip.compress(bomb()), "unpacks to over"),
    "bomb.parquet.zst": (lambda: pa.compress(bomb() * 4, "zstd", asbytes=True), "unpacks to over"),
    "bomb.zip": (lambda: zipped({"a.csv": bomb()}), "unpacks to over"),
    "bomb.xlsx": (lambda: workbook(lambda sheet: sheet + b" " * (1 << 23)), "unpacks to over"),
    "far.xlsx": (lambda: workbook(lambda sheet: sheet.replace(b'r="B2"', b'r="XFD1048576"')), "16,384 columns"),
    "entities.xlsx": (lambda: workbook(lambda sheet: b'<!DOCTYPE a [<!ENTITY b "c">]>' + sheet), "XML entities"),
    "utf16.xlsx": (lambda: workbook(lambda _: '<!DOCTYPE a [<!ENTITY b "c">]><a/>'.encode("utf-16")), "XML entities"),
    "frame.pkl": (lambda: pickle.dumps(FRAME), "not UTF-8"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_past_a_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "EXPANSION_FROM", 1 << 20)
    content, message = REFUSED[name]
    (tmp_path / name).write_bytes(content())
    with pytest.raises(DataError, match=message):
        read_table(tmp_path / name)


def damaged(content, rng):
    content = bytearray(content)
    pieces = [b"", b"\0", b"\xff", b"\r", b"\n", b"\\ud800", b"9" * 30, *(bytes([mark]) for mark in b'",;\t[]{}<>\\ -')]
    for _ in range(rng.randint(1, 4)):
        at, piece = rng.randrange(min(len(content), rng.choice([40, 10**6]))), rng.choice([*pieces, rng.randbytes(1)])
        content[at : at + rng.choice([len(piece), len(piece), 0, 9])] = piece
    return bytes(content)


SOUND = {
    "a.csv": lambda file: FRAME.to_csv(file, index=False),
    "a.tsv": lambda file: FRAME[:3].to_csv(file, sep="\t", decimal=","),
    "a.csv.gz": lambda file: FRAME.to_csv(file, compression={"method": "gzip", "mtime": 0}),
    "a.jsonl": lambda file: FRAME[:3].to_json(file, orient="records", lines=True),
    "a.json": lambda file: FRAME[:3].to_json(file, orient="records"),
    "a.parquet": FRAME.to_parquet,
    "a.feather": lambda file: FRAME.to_feather(file, compression="uncompressed"),
    "a.zip": lambda file: file.write(zipped({"a.csv": FRAME.to_csv()})),
    "a.xlsx": lambda file: file.write(workbook()),
}
ROUNDS = 60


@pytest.mark.parametrize("name", SOUND)
def test_a_damaged_file_gives_a_table_or_a_data_error(tmp_path, name):
    rng, sound, tables = random.Random(name), written(SOUND[name]), []
    for turn in range(ROUNDS):
        inside = name == "a.xlsx" and turn % 3
        content = workbook(lambda sheet: damaged(sheet, rng)) if inside else damaged(sound, rng)
        (tmp_path / name).write_bytes(content if turn else sound)
        with contextlib.suppress(DataError):
            tables.append(table := read_table(tmp_path / name))
            for column in table.names:
                assert len(table.text(column)) == len(table.try_numbers(column)[0]) == len(table)
    assert 0 < len(tables) < ROUNDS
