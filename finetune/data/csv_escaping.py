"""Protection against formula injection in CSV output."""

import re

_FORMULA_PATTERN = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER_PATTERN = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if _FORMULA_PATTERN.match(text) and not _NUMBER_PATTERN.fullmatch(text) else text
