"""Money, percentages and accounting forms: ``$1,137.25``, ``5%``, ``(250)``, ``250-``, ``$-`` and ``5,- €``."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

PERCENT = "%"

_SYMBOL = r"[A-Z]{0,3}\p{Sc}|USD|EUR|GBP|CHF|JPY|R[sp]\.?|%"
_CODE = (  # before a number these need a space, because CAD1 and PHP7 are names
    "AED|ARS|AUD|BDT|BGN|BRL|CAD|CLP|CNY|COP|CZK|DKK|EGP|HKD|HUF|IDR|ILS|INR|ISK|KES|KRW|MXN|MYR|NGN|NOK|NZD|PHP|PKR|"
    r"PLN|RMB|RON|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|VND|ZAR|[Kk]r\.?|S?Fr\.|zł|Kč|TL|lei|руб\.?|грн\.?|[円元원]|[Ee]uros?"  # noqa: RUF001
)
_SAME_UNIT = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹"}
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_DASHES = "\N{MINUS SIGN}\N{EN DASH}\N{EM DASH}-"
_SPACE, _DASH, _SIGN = f"[{_SPACES}]*", f"[{_DASHES}]", f"[+{_DASHES}]"
_DIGITS = rf"(\d+([.,'\x{{2019}}{_SPACES}]\d+)*|[.,]\d+)"
_NO_CENTS = rf"[.,]{_DASH}{{1,2}}"  # 5,- is five, not minus five


def _with_unit(number: str) -> str:
    before = f"(({_SYMBOL})|({_CODE})[{_SPACES}]){_SPACE}({number})( [A-Z]{{2}}D)?"
    return f"({before}|({number}){_SPACE}({_SYMBOL}|{_CODE}))"


_ACCOUNTING = rf"\({_SPACE}{_DIGITS}{_SPACE}\)|{_DIGITS} ?{_DASH}|{_DIGITS}{_NO_CENTS}"
_FORMS = (
    _ACCOUNTING,
    _with_unit(rf"({_SIGN}{_SPACE})?{_DIGITS}|{_ACCOUNTING}|{_DASH}"),
    rf"{_SIGN}{_SPACE}{_with_unit(_DIGITS)}",
    rf"\({_SPACE}{_with_unit(_DIGITS)}{_SPACE}\)",
    rf"{_with_unit(_DIGITS)} ?{_DASH}",
)
_AMOUNT = f"^({'|'.join(_FORMS)})$"
_PADDED_CODE = rf"^\(?0\d+[){_DASHES}]$"  # such as the area code (020)
_UNIT = f"(?P<unit>{_SYMBOL}|{_CODE})"


class Amounts(NamedTuple):
    """Cells taken apart. One that is no amount keeps its text, and has the unit ``""``."""

    numbers: pa.Array  # as text, with a leading minus and the cell's own decimal mark and grouping
    units: pa.Array  # a currency, or PERCENT


def is_amount(text: pa.Array) -> NDArray[np.bool_]:
    """Tell which cells have the shape of an amount. A plain number does not."""
    found = pc.match_substring_regex(text, _AMOUNT)
    if pc.any(found).as_py():
        found = pc.and_not(found, pc.match_substring_regex(text, _PADDED_CODE))
    return np.asarray(found.fill_null(False))


def split(text: pa.Array) -> Amounts | None:
    """Separate numbers from their units, or return ``None`` if no cell is an amount."""
    if not (found := is_amount(text)).any():
        return None
    written = text.filter(found)
    units = pc.utf8_rtrim(pc.struct_field(pc.extract_regex(written, _UNIT), "unit"), ".")
    spelled = pa.array(_SAME_UNIT.values()).take(pc.index_in(units, pa.array(list(_SAME_UNIT))))
    signed = pc.replace_substring_regex(written, f"{_SYMBOL}|{_CODE}|{_NO_CENTS}| [A-Z]{{2}}D$", "")
    digits = pc.utf8_trim(signed, f"()+{_SPACES}{_DASHES}")
    minus = pc.if_else(pc.match_substring_regex(signed, f"[({_DASHES}]"), "-", "")
    numbers = pc.if_else(pc.equal(digits, ""), "0", pc.binary_join_element_wise(minus, digits, ""))
    if pc.any(pc.match_substring(written, "(")).as_py():  # accounts that bracket their losses write zero as a dash
        text = pc.replace_substring_regex(text, f"^{_DASH}$", "0")
    return Amounts(
        pc.replace_with_mask(text, pa.array(found), numbers),
        pc.replace_with_mask(pa.repeat("", len(text)), pa.array(found), pc.coalesce(spelled, units, "")),
    )
