"""XML as labeling tools write it, parsed within limits."""

import re
from xml.etree.ElementTree import Element, ParseError, fromstring

from lightning_data_kit.annotations.documents import Document
from lightning_data_kit.errors import DataError

_TOO_DEEP = "/".join("*" * 32)
_TOO_FEW_TAGS_TO_MATTER = 2_000
_DECLARED = re.compile(rb"""\s*<\?xml[^>]*\sencoding\s*=\s*["']([^"']+)""")


def parse_xml(document: Document, most_mib: int) -> Element:
    """Return a file's root."""
    text = _text(document, most_mib)
    if "\0" in text:  # expat would take it for UTF-16, and so find entities that this text does not show
        raise DataError(f"{document} contains NUL bytes. If it is UTF-16, pass encoding='utf-16-le' or 'utf-16-be'.")
    if "<!ENTITY" in text:
        raise DataError(f"{document} declares entities, which are never expanded. Remove its <!DOCTYPE>.")
    with document.parsing("well-formed XML", ParseError, LookupError):
        root = fromstring(text)
        if text.count("<") > _TOO_FEW_TAGS_TO_MATTER and root.find(_TOO_DEEP) is not None:
            raise RecursionError
    return root


def _text(document: Document, most_mib: int) -> str:
    """Decode XML as it declares, unless the user knows better. expat does not know encodings such as GB2312."""
    if document.encoding != "utf-8-sig":
        return document.text(most_mib)
    content = document.read(most_mib)
    declared = match[1].decode("latin-1") if (match := _DECLARED.match(content)) else "utf-8-sig"
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else declared
    try:
        return content.decode(encoding)
    except (UnicodeError, LookupError):
        raise DataError(
            f"{document} is not {encoding.removesuffix('-sig')} text. Name its real encoding in its <?xml ...?> line, "
            "or pass it, such as encoding='gbk' or encoding='cp1252'."
        ) from None
