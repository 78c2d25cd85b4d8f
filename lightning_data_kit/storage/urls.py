"""The text of URLs: what may be shown, what names a file for good, and how to reach another path of the same store."""

import re

_USER_AND_PASSWORD = re.compile(r"(?<=://)([^/\s]*|[^/\s:]+:(?!\d+/|[:/])[^\s@]*)@")  # a secret key may hold a slash
_QUERY = re.compile(r"(https?://[^\s?]*(?=\?)|://[^\s?]*(?=\?[^\s'\"]*=))\?[^\s'\"]+")
_PASSWORD = re.compile(r"(://[^/:]*):[^/]*@")
_SIGNED = re.compile(  # as S3, CloudFront, Google Cloud Storage, Azure and their likes sign
    r"x-(amz|goog|oss)-.*|signature|expires|(aws|oss)accesskeyid|googleaccessid|key-pair-id|policy|temp_url_.*"
    r"|sig|s[eprtv]|spr|sip|sk(oid|tid|[tesv])",
    re.IGNORECASE,
)
_TOKEN = re.compile(r".*(token|signature|api_?key)|auth|jwt|hmac|exp", re.IGNORECASE)
_FSSPEC_CACHE = re.compile(r"^((simplecache|filecache|blockcache|cached)(://)?::)+")
_NAMES_A_FILE = re.compile(r"://[^/]*/.*(/|\.(?!php$|aspx?$|jsp$|cgi$)\w+)$", re.IGNORECASE)


def is_web(url: str) -> bool:
    """Tell whether a URL is an HTTP server's."""
    return url.startswith(("http://", "https://"))


def redact(text: str) -> str:
    """Hide the user, password and signed query of every URL in a text."""
    return _QUERY.sub(r"\1?***", _USER_AND_PASSWORD.sub("***@", text))


def unsigned(url: str) -> str:
    """Return a URL without its password and signature. The rest of its query stays, as it may choose the file."""
    if "://" not in url:
        return url
    place, _, query = _PASSWORD.sub(r"\1@", url).partition("?")
    # In download?token=..., the token may be all that tells two files apart.
    secrets = (_SIGNED, _TOKEN) if _NAMES_A_FILE.search(place) else (_SIGNED,)
    kept = [pair for pair in query.split("&") if not any(it.fullmatch(pair.partition("=")[0]) for it in secrets)]
    return f"{place}?{'&'.join(kept)}" if any(kept) else place


def without_cache(url: str) -> str:
    """Return the URL behind one of fsspec's caches, which keep cut downloads and take failures for missing files."""
    return _FSSPEC_CACHE.sub("", url)


def with_path(url: str, old: str, new: str) -> str:
    """Return a URL with another path in place of its own, both spelled as its file system spells them.

    The host, account, user and query stay, and so do the other links of a chain such as ``zip://a::s3://b/c.zip``.
    """
    links = [url] if is_web(url) else url.split("::")
    place = next(number for number, link in enumerate(links) if "://" in link)
    protocol, _, rest = links[place].partition("://")
    rest, mark, query = rest.partition("?") if is_web(url) else (rest, "", "")
    authority, _, below = rest.partition("/")
    if old.strip("/") == rest.strip("/"):  # a bucket is part of the path
        links[place] = f"{protocol}://{new}"
    elif (container := old.strip("/").partition("/")[0]) and old.strip("/") == f"{container}/{below}".strip("/"):
        other, _, below = new.lstrip("/").partition("/")  # abfs://container@account/below
        links[place] = f"{protocol}://{authority.replace(container, other, 1)}/{below}"
    else:
        links[place] = f"{protocol}://{authority}/{new.lstrip('/')}{mark}{query}"
    return "::".join(links)
