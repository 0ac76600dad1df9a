"""The `unreadable` and `truncated` flags, as extra fields of a compatible API's result."""

from finetune.schemas import Json


def get_flags(entry: Json) -> Json:
    """Return only the flags that are true, so that a normal result matches the API's schema exactly."""
    return {name: True for name in ("unreadable", "truncated") if entry.get(name)}
