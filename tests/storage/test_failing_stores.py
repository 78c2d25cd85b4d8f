"""Whatever a store does, a listing or a file comes whole, or an error names the cause."""

import functools
import itertools
import os
import shutil
import traceback
import zipfile

import fsspec
import pytest

from lightning_data_kit import DataError
from lightning_data_kit.storage import remote
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.tables import read_table
from tests.servers import ftp_server, http_server, s3_server

NAMES = ["cats/0.txt", "cats/1.txt", "dogs/0.txt", "dogs/deep/1.txt"]
ROWS = list(range(100, 200))


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0.001)


@pytest.fixture
def folder(tmp_path):
    for name in NAMES:
        Location.of(tmp_path / "data/pets").write(name, name.encode())
    (tmp_path / "data/t.csv").write_text("".join(f"{cell}\n" for cell in ["num", *ROWS]))
    return tmp_path / "data"


def names(url, options=None):
    return [file.name for file in Location.of(url, options).walk()]


def rows(url, options=None):
    return read_table(url, storage_options=options).numbers("num").tolist()


def test_s3_listings_are_whole_or_refused(folder):
    answers = {"prefix=pets/dogs/": iter([(500, "InternalError")] * 2)}

    def refusal(method, url):
        return next((next(answer, None) for part, answer in answers.items() if part in url), None)

    with s3_server(folder, refusal=refusal) as options:
        options = {**options, "config_kwargs": {"retries": {"total_max_attempts": 1}}}
        assert names("s3://bucket/pets", options) == NAMES
        answers["prefix=pets/dogs/"] = itertools.repeat((403, "AccessDenied"))
        for listing in (Location.of("s3://bucket/pets", options).walk, Location.of("s3://bucket/*/*/*", options).glob):
            with pytest.raises(DataError, match=r"pets/dogs may not be read.*AccessDenied"):
                listing()
        answers["/pets/cats?"] = itertools.repeat((403, "AccessDenied"))  # a policy that allows only the prefix
        Location.of("s3://bucket/pets/cats", options).write("2.txt", b"")
        assert names("s3://bucket/pets/cats", options) == ["0.txt", "1.txt", "2.txt"]


def test_s3_credentials_are_named_and_not_tried_again(folder):
    asked = []
    with s3_server(folder, refusal=lambda method, url: asked.append(method) or answer) as options:
        for answer in [(400, "ExpiredToken"), (400, "InvalidToken"), (403, "SignatureDoesNotMatch")]:
            asked.clear()
            with pytest.raises(DataError, match=rf"t\.csv may not be read.*{answer[1]}.*credentials"):
                rows("s3://bucket/t.csv", options)
            assert asked.count("GET") == 1  # a refused HEAD gives no reason


class HttpError(Exception):
    """As gcsfs raises it."""

    def __init__(self, code):
        self.code = code


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (HttpError(401), remote.DeniedError),
        (OSError("Forbidden: b/bucket/o\nThe caller does not have access"), remote.DeniedError),
        (type("RefreshError", (Exception,), {})("invalid_grant"), remote.DeniedError),
        (ValueError("Provided token is either not valid, or expired."), remote.DeniedError),
        (ValueError("Bad Request: b/bucket/o\ninvalid"), remote.RefusedError),
        (HttpError(503), type(None)),
        (HttpError(429), type(None)),
    ],
)
def test_the_errors_of_gcsfs(error, kind):
    assert type(remote.refusal(Location("gs://bucket/a.csv"), error)) is kind


def test_gcsfs_does_not_retry_expired_credentials(monkeypatch):
    asked = []

    def request(_):
        asked.append(True)
        raise HttpError(401)

    class Bucket(fsspec.AbstractFileSystem):
        @functools.wraps(request)
        def _request(self):
            raise AssertionError("gcsfs would go on for half a minute")

        def cat_file(self, path):
            return self._request()

    monkeypatch.setattr(fsspec, "url_to_fs", lambda url, **_: (Bucket(), "bucket/a.csv"))
    with pytest.raises(OSError, match="credentials are missing, refused or expired"):
        Location.of("gs://bucket/a.csv").read()
    assert asked == [True]


def test_fsspecs_caches_do_not_bypass_the_checks(folder):
    shutil.make_archive(folder / "pets", "zip", folder / "pets")
    options = {"http": {"headers": {"X-Key": "k"}}, "simplecache": {"cache_storage": str(folder / "kept")}}
    with http_server(folder) as server:
        for fault in ("cut", 503):
            server.faults.extend([fault, fault])
            assert rows(f"simplecache::{server.url}/t.csv", options) == ROWS
        pets = Location.of(f"zip://::simplecache::{server.url}/pets.zip", options)
        assert [file.name for file in pets.walk()] == NAMES
        assert {headers.get("X-Key") for *_, headers in server.requests} == {"k"}
        (folder / "pets.zip").unlink()
        assert pets.read(NAMES[0]) == NAMES[0].encode()


def test_damage_and_unknown_options_are_not_retried(folder):
    with zipfile.ZipFile(folder / "a.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a.txt", "text")
    (folder / "a.zip").write_bytes((folder / "a.zip").read_bytes().replace(b"BZh", b"???"))
    with pytest.raises(OSError, match=r"a\.zip \(OSError: Invalid data stream"):
        Location.of_folder(folder / "a.zip").read("a.txt")
    with http_server(folder) as server, pytest.raises(DataError, match=r"cannot be read.*'region'"):
        rows(f"{server.url}/t.csv", {"region": "north"})


def test_http_listings_are_whole_or_refused(folder):
    with http_server(folder) as server:
        server.answers["/pets/dogs/"] = iter([500, 503])
        assert names(f"{server.url}/pets") == NAMES
        for answer in (403, 404, 500, "/t.csv"):
            server.answers["/pets/dogs/"] = itertools.repeat(answer)
            with pytest.raises(DataError, match="pets/dogs"):
                names(f"{server.url}/pets/")


def test_ftp(folder):
    shutil.make_archive(folder / "pets", "zip", folder / "pets")
    with ftp_server(folder) as url:
        assert rows(f"{url}/t.csv") == rows(f"{url}/*.csv") == ROWS
        for pets in (Location.of(f"{url}/t.csv").parent.below("pets"), Location.of_folder(f"{url}/pets.zip")):
            assert [file.name for file in pets.walk()] == NAMES
            heads = remote.concurrently(lambda name, pets=pets: pets.read(name, 4), NAMES * 5)
            assert list(heads) == [name[:4].encode() for name in NAMES * 5]
        Location.of(url).write("new/a.txt", b"new")
        assert Location.of(url).read("new/a.txt") == b"new"
        with pytest.raises(DataError, match=r"may not be read.*530.*credentials") as caught:
            rows(f"{url.replace('secret', 'hunter')}/t.csv")
        assert "hunter" not in str(caught.value)
    with ftp_server(folder, ["pets/dogs"]) as url, pytest.raises(DataError, match="pets/dogs may not be read"):
        names(f"{url}/pets")


def test_links_to_nothing_are_named(folder):
    (folder / "pets/cats/2.txt").symlink_to("gone.txt")
    (folder / "pets/cats/run.log").symlink_to("gone.log")
    (folder / "u.csv").symlink_to("gone.csv")
    assert "cats/2.txt" in names(folder / "pets")
    with pytest.raises(OSError, match=r"2\.txt is a link to gone\.txt"):
        Location.of(folder).read("pets/cats/2.txt")
    for table in ("u.csv", "*.csv"):
        with pytest.raises(DataError, match=r"u\.csv is a link to gone\.csv"):
            rows(folder / table)
    (folder / "pets/birds").symlink_to("unmounted")
    for listing in (Location.of(folder / "pets").walk, Location.of(folder / "pets/*/*.txt").glob):
        with pytest.raises(DataError, match="birds is a link to unmounted"):
            listing()


def test_an_unreadable_folder_is_named(folder, monkeypatch):
    def scandir(path, scandir=os.scandir):  # root may read any folder, whatever its mode
        if os.path.basename(path) in ("dogs", "lost+found"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    (folder / "pets/cats/lost+found").mkdir()
    monkeypatch.setattr(os, "scandir", scandir)
    assert names(folder / "pets/cats") == ["0.txt", "1.txt"]
    for listing in (Location.of(folder / "pets").walk, Location.of(folder / "pets/**/*.txt").glob):
        with pytest.raises(DataError, match="dogs may not be read"):
            listing()


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("lengths", [True, False])
def test_a_body_that_breaks_off_is_made_whole(folder, ranges, lengths):
    with http_server(folder, ranges, lengths) as server:
        for faults in ([], ["cut"], ["drop", 503, None, "cut"], ["cut", None] * 9):
            server.faults.extend(faults)
            assert Location.of(server.url).read("t.csv") == (folder / "t.csv").read_bytes()
            server.faults.clear()
            server.faults.extend(faults)
            assert rows(f"{server.url}/t.csv") == ROWS
            server.faults.clear()


@pytest.mark.parametrize("fault", ["cut", "short"])
def test_a_body_that_is_always_short_is_an_error(folder, fault):
    with http_server(folder, ranges=False) as server:
        server.faults.extend([fault] * 99)
        with pytest.raises(DataError, match=r"t\.csv.*got 202 of 404 bytes"):
            rows(f"{server.url}/t.csv")


def test_two_versions_of_a_file_are_not_joined(folder):
    with http_server(folder, ranges=False) as server:
        server.faults.append("drop")
        server.answers["/t.csv"] = iter([None, "/other.csv"])
        (folder / "other.csv").write_text("9" * 404)
        with pytest.raises(OSError, match="changed while it was read"):
            Location.of(server.url).read("t.csv")


@pytest.mark.parametrize(("status", "said"), [(503, "in 8 attempts"), (403, "credentials")])
def test_no_error_shows_a_signature(folder, status, said):
    signature = "hunter" * 2
    with http_server(folder) as server:
        server.faults.append(503)
        assert rows(f"{server.url}/t.csv?Signature={signature}") == ROWS
        server.faults.extend([status] * 99)
        with pytest.raises(DataError, match=rf"t\.csv.*{said}") as caught:
            rows(f"{server.url}/t.csv?Signature={signature}")
    assert signature not in "".join(traceback.format_exception(caught.value))


def test_the_time_out_is_on_a_stall_and_not_on_the_total(folder, monkeypatch):
    monkeypatch.setattr(remote, "TIMEOUT", 0.5)
    with http_server(folder) as server:
        server.faults.extend(["hang", "slow"])
        assert Location.of(server.url).read("pets/dogs/deep/1.txt") == b"dogs/deep/1.txt"
        assert len(server.served) == 2


def test_a_redirect_to_another_server_takes_no_headers_along(folder):
    with http_server(folder) as first, http_server(folder) as second:
        first.answers = {"/a.csv": itertools.repeat("/b.csv"), "/b.csv": itertools.repeat(f"{second.url}/t.csv")}
        for options in ({"headers": {"X-Key": "k"}}, {"client_kwargs": {"headers": {"X-Key": "k"}}}):
            assert rows(f"{first.url}/a.csv", options) == ROWS
        assert {headers.get("X-Key") for *_, headers in first.requests} == {"k"}
        assert {headers.get("X-Key") for *_, headers in second.requests} == {None}


def test_a_login_page_is_not_the_data(folder):
    (folder / "login.html").write_text("<!DOCTYPE html>\n<html>num\n1\n</html>")
    with http_server(folder) as server:
        server.answers["/t.csv"] = itertools.repeat("/login.html")
        with pytest.raises(DataError, match=r"t\.csv is a web page"):
            rows(f"{server.url}/t.csv")
