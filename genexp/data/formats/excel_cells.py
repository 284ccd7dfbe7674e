"""An Excel cell's value as the sheet shows it, by applying its number format.

Under a format that is not known here, a number reads as it was typed.
"""

import calendar
import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from typing import Any

# The parts of a format that are not placeholders: quoted text, an escaped character, padding, or a [bracketed] code.
_LITERAL = r'"[^"]*"|\\.|[_*].|\[[^]]*\]'
# Its groups are the text before the number, the integer's placeholders, the decimals' placeholders and the text after.
_NUMBER_FORMAT = re.compile(
    rf"((?:{_LITERAL}|[^#0?])*)([#0?][#0?,]*)(?<!,)(?:\.([#0?]*))?((?:{_LITERAL}|[^#0?,/])*)", re.DOTALL
)
_DATE_PART = re.compile(rf"{_LITERAL}|AM/PM|y+|m+|d+|h+|s+|.", re.IGNORECASE)
# Excel shows these two in the reader's own locale, which the file doesn't record.
_LOCAL_DATES = ("mm-dd-yy", "m/d/yy h:mm")
_EXCEL_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)


def as_shown(value: Any, number_format: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, number_format)
    if isinstance(value, datetime.datetime | datetime.time):
        return _date(value, number_format)
    from openpyxl.utils.escape import unescape

    return re.sub(r"\r\n?", "\n", unescape(str(value)))


def _number(value: float, number_format: str) -> str:
    exact = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel keeps 15 digits
    sections = number_format.split(";")
    # A format's second section is for negative numbers, and writes their sign itself.
    uses_negative_section = value < 0 and len(sections) > 1
    section = sections[1] if uses_negative_section else sections[0]
    sign = "-" if value < 0 and not uses_negative_section else ""
    if fraction := re.fullmatch(r"#\\? \?+/(\?+)", section):
        whole, part = divmod(Fraction(abs(exact)).limit_denominator(10 ** len(fraction[1]) - 1), 1)
        return sign + (" ".join(str(term) for term in (whole, part) if term) or "0")
    match = _NUMBER_FORMAT.fullmatch(section)
    if not match:
        return f"{exact:f}"
    before, digits, decimals, after = match.groups(default="")
    percent_signs = re.sub(_LITERAL, "", before + after).count("%")
    scaled = abs(exact) * 100**percent_signs
    integer, _, decimal_digits = f"{_EXCEL_ROUNDING.quantize(scaled, Decimal(10) ** -len(decimals)):f}".partition(".")
    integer = f"{int(integer):,}" if "," in digits else integer.zfill(digits.count("0"))
    decimal_digits = decimal_digits.rstrip("0").ljust(decimals.count("0"), "0")
    before, after = (re.sub(_LITERAL, lambda literal: _literal(literal[0]), text) for text in (before, after))
    if uses_negative_section and not set("-(") & set(before + after):
        sign = "-"  # only a colour marks it, which text can't show
    return f"{sign}{before}{integer}{'.' if decimal_digits else ''}{decimal_digits}{after}".strip()


def _literal(code: str) -> str:
    """Return the text that one literal part of a format shows."""
    if code.startswith("["):  # a colour or a condition, or a currency as in [$€-407]
        return code[2:-1].partition("-")[0] if code.startswith("[$") else ""
    if code[0] in "_*":  # padding
        return ""
    if code[0] == "\\":
        return code[1:]
    return code.strip('"')


def _date(value: datetime.datetime | datetime.time, number_format: str) -> str:
    moment = value if isinstance(value, datetime.datetime) else datetime.datetime.combine(datetime.date.min, value)
    if isinstance(value, datetime.datetime) and (
        number_format in _LOCAL_DATES or number_format.lower().replace("\\", "").startswith("yyyy-mm-dd")
    ):
        return str(moment).removesuffix(" 00:00:00")
    parts = _DATE_PART.findall(number_format.split(";")[0])
    codes = [part.lower() for part in parts]
    units = [(position, code[0]) for position, code in enumerate(codes) if code[0] in "ymdhs"]
    numbers = {
        "y": moment.year % 100,
        "m": moment.month,
        "d": moment.day,
        "h": (moment.hour % 12 or 12) if "am/pm" in codes else moment.hour,
        "s": moment.second,
    }
    words = {
        "yyyy": str(moment.year),
        "mmm": calendar.month_abbr[moment.month],
        "mmmm": calendar.month_name[moment.month],
        "ddd": calendar.day_abbr[moment.weekday()],
        "dddd": calendar.day_name[moment.weekday()],
        "am/pm": "AM" if moment.hour < 12 else "PM",
    }
    shown = [_literal(part) if re.fullmatch(_LITERAL, part) else words.get(part.lower(), part) for part in parts]
    letters = "".join(unit for _, unit in units)
    for order, (position, unit) in enumerate(units):
        if codes[position] not in words:
            # An "m" means minutes after hours or before seconds, and otherwise the month.
            minutes = unit == "m" and (letters[:order].endswith("h") or letters[order + 1 :].startswith("s"))
            shown[position] = str(moment.minute if minutes else numbers[unit]).zfill(min(2, len(codes[position])))
    return "".join(shown)
