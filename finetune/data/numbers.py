"""Parsing of numbers as spreadsheets display them, with either decimal mark."""

import math
import re
import unicodedata
from collections.abc import Iterable

from finetune.data.table import InvalidRowError
from finetune.errors import InvalidInput
from finetune.schemas.jobs import DecimalMark

NUMBER_PATTERN = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
# Patterns for an integer with digit grouping, by thousands separator.
_GROUPED_INTEGER_PATTERNS = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_THOUSANDS_SEPARATORS: dict[DecimalMark, DecimalMark] = {",": ".", ".": ","}  # By decimal mark.
_UNIT = r"[A-Z]{0,2}\$|[£¥₠-₿%元円]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|BRL|kr\.?|zł"
_AMOUNT_PATTERN = re.compile(
    rf"(?P<sign>[-+(]?)\s*+(?:{_UNIT})?\s*+(?P<inner_sign>[-(]?)"
    rf"(?P<digits>\d{{1,3}}(?:[\s'’]\d{{3}})++[.,]?\d*+|[.,]?\d[\d.,]*+)\s*+(?:{_UNIT})?(?P<end>[-)]?)"
)


def strip_number_format(text: str) -> str:
    """Remove a number's currency or percent sign and its grouping spaces. `(5)` and `5-` become `-5`."""
    if NUMBER_PATTERN.fullmatch(text):
        return text
    match = _AMOUNT_PATTERN.fullmatch(unicodedata.normalize("NFKC", text).replace("\u2212", "-"))
    signs = match["sign"] + match["inner_sign"] + match["end"] if match else None
    if not match or signs not in ("", "+", "-", "()"):
        return text
    return ("-" if signs in ("-", "()") else "") + re.sub(r"[\s'’]", "", match["digits"])


def is_number(text: str) -> bool:
    return bool(NUMBER_PATTERN.fullmatch(strip_number_format(text)))


def _infer_decimal_mark(number: str) -> DecimalMark | None:
    """Return the decimal mark that `number` implies, or None if it is valid with either."""
    for mark, thousands_separator in _THOUSANDS_SEPARATORS.items():
        if (
            number.count(mark) == 1
            and number.rfind(mark) > number.rfind(thousands_separator)
            and not _GROUPED_INTEGER_PATTERNS[mark].fullmatch(number)
        ):
            return mark
    for mark, thousands_separator in _THOUSANDS_SEPARATORS.items():
        if number.count(thousands_separator) > 1:
            return mark
    return None


def find_decimal_marks(texts: Iterable[str]) -> dict[DecimalMark | None, str]:
    """Map each decimal mark that `texts` imply to an example, and None to a number whose comma is ambiguous."""
    examples: dict[DecimalMark | None, str] = {}
    for number in filter(NUMBER_PATTERN.fullmatch, map(strip_number_format, texts)):
        mark = _infer_decimal_mark(number)
        if mark or "," in number:
            examples[mark] = min(examples.get(mark, number), number)
    return examples


def choose_decimal_mark(
    column_name: str, texts: Iterable[str], default: DecimalMark | None, is_typed: bool
) -> DecimalMark:
    """Choose a column's decimal mark. `is_typed` means that the file stores numbers, whose cells contain a point."""
    examples = find_decimal_marks(texts)
    for mark in (",", "."):
        if mark in examples:
            return mark
    if None in examples and default is None:
        problem = f"the comma in {examples[None]!r} could be a decimal mark or a thousands separator"
        raise InvalidInput(f"In {column_name!r}, {problem}. Set format.decimal.", "format.decimal")
    return default if default and (None in examples or not is_typed) else "."


def parse_number(text: str, decimal_mark: str) -> float:
    text = strip_number_format(text)
    thousands_separator = "," if decimal_mark == "." else "."
    integer_part, _, fractional_part = text.partition(decimal_mark)
    if _GROUPED_INTEGER_PATTERNS[thousands_separator].fullmatch(integer_part):
        text = f"{integer_part.replace(thousands_separator, '')}.{fractional_part}"
    value = math.nan
    if NUMBER_PATTERN.fullmatch(text):
        try:
            value = float(text.replace(",", ".") if decimal_mark == "," else text)
        except ValueError:
            value = math.nan
    if not abs(value) < 1e15:  # NaN also fails this comparison.
        raise InvalidRowError("the target is not a number under 1e15")
    return value
