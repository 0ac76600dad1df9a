"""Parsing of the lists, objects and booleans that a cell contains as text."""

import ast
import json
import re
from typing import Any

from finetune.data.table import Cell, InvalidRowError, to_cell

decode_json = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False).decode
BOOLEAN_VALUES = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(("0", "0.0", "false", "no"), False)
_MAX_LITERAL_CHARACTERS = 1_000_000
# A value and the whitespace that separates it from the next one; or the parts of `array([...], dtype=...)`.
_NUMPY_TOKEN_PATTERN = re.compile(
    r"""(?P<value>'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\d.]++|True|False|[]}])(?P<gap>\s++(?=[-'"\d[{TF]))?"""
    r"|array(?=\()|,\s*+dtype=\w+"
)


def _parse_literal(text: str) -> Any:
    """Parse a Python literal, or a NumPy array, which has no commas. Python would concatenate its strings."""
    value = ast.literal_eval(
        _NUMPY_TOKEN_PATTERN.sub(lambda match: (match["value"] or "") + ("," if match["gap"] else ""), text)
    )
    if not isinstance(value, list | tuple | set | dict):
        raise ValueError("The literal is not a collection.")
    return sorted(value) if isinstance(value, set) else value


def parse_structured_cell(cell: Cell) -> Cell:
    """Parse a list or object serialized as JSON, or as pandas and `datasets` write it. Return other cells as is."""
    if not isinstance(cell, str):
        return cell
    text = cell.strip()
    if text.startswith(("[", "{", "('")) and len(text) < _MAX_LITERAL_CHARACTERS:
        for parse in (decode_json, _parse_literal):
            try:
                return to_cell(parse(text))
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, InvalidRowError):
                continue
    return cell
