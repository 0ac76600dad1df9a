"""Terminal output. User text is never parsed as markup, and cannot inject escape sequences."""

import json
import re
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console


def sanitize_text(text: str, keep_lines: bool = False) -> str:
    """Replace control characters with U+FFFD, and line breaks with spaces unless `keep_lines`."""
    text = text if keep_lines else " ".join(text.splitlines())
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def create_console(stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_deletion(response: Any, as_json: bool) -> None:
    """Print the response to a deletion if `as_json`, and nothing otherwise."""
    if as_json:
        print_json(response)


def format_time(timestamp: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4g}"
    return sanitize_text(str(value))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], console: "Console | None" = None) -> None:
    from rich.table import Table

    console = console or create_console()
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(sanitize_text(heading), overflow="fold", no_wrap=heading == "Id")
    for row in rows:
        table.add_row(*map(_format_cell, row))
    if not console.is_terminal:
        console.width = 200
    console.print(table)
