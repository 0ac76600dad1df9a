"""Pluralization of counted nouns in messages."""


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Return "1 row" or "2 rows". `plural` replaces `noun` + "s", as in `format_count(2, "row has", "rows have")`."""
    return f"{count} {noun if count == 1 else plural or f'{noun}s'}"
