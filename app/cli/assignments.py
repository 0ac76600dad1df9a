"""Construction of a request body from flags and --set assignments.

The field sets duplicate the schemas to avoid importing pydantic. A test checks that the two match.
"""

import json
from typing import Any

from finetune.errors import InvalidInput

# Fields whose value stays a string even where it is valid JSON, as in suffix=2024.
_STRING_FIELDS = {
    *("training_file", "validation_file", "unlabelled_file", "teacher", "model", "revision", "suffix"),
    *("file", "against", "name", "source", "base", "prefix", "input", "stop", "labels", "search.models"),
    *("format.encoding", "format.delimiter", "format.key", "format.member", "format.label_separator"),
    *("if_not_worse_on", "allow_lost_labels"),
}
_LIST_FIELDS = {"training_file", "input", "stop", "labels", "search.models", "allow_lost_labels"}
_COLUMN_FIELDS = {"columns.text", "columns.text_pair", "columns.target", "format.sheet"}  # A name or an index.
_METADATA_PREFIX = "metadata."


def _parse_value(name: str, text: str) -> Any:
    try:
        value = json.loads(text, parse_constant=str)
    except ValueError:
        return text
    if value is None or isinstance(value, str):
        return value
    if name in _LIST_FIELDS and isinstance(value, list):
        return json.loads(text, parse_int=str, parse_float=str, parse_constant=str)
    if name in _COLUMN_FIELDS:
        return value if isinstance(value, list) or text.isdecimal() else text
    return text if name in _STRING_FIELDS or name.startswith(_METADATA_PREFIX) else value


def _assign_field(fields: dict[str, Any], path: list[str], value: Any) -> None:
    """Set a nested field. An object is merged into an existing one."""
    key, *remaining_path = path
    if remaining_path:
        nested_fields = fields.setdefault(key, {})
        if not isinstance(nested_fields, dict):
            raise InvalidInput(f"--set gives {key!r} both a value and the field {remaining_path[0]!r}.")
        _assign_field(nested_fields, remaining_path, value)
    elif isinstance(value, dict) and isinstance(fields.get(key), dict):
        for inner_key, inner_value in value.items():
            _assign_field(fields[key], [inner_key], inner_value)
    else:
        fields[key] = value


def build_request_body(assignments: list[str] | None, flag_values: dict[str, Any]) -> dict[str, Any]:
    """Merge FIELD=VALUE `assignments` over `flag_values`.

    Dotted names become nested objects, except within a metadata key. None values are omitted.
    """
    values = dict(flag_values)
    for assignment in assignments or ():
        name, separator, text = assignment.partition("=")
        if not separator:
            raise InvalidInput(f"--set {name} requires a value, as in {name}=1.")
        values[name] = _parse_value(name, text)
    body: dict[str, Any] = {}
    for name, value in values.items():
        if value is not None:
            max_splits = 1 if name.startswith(_METADATA_PREFIX) else -1
            _assign_field(body, name.split(".", max_splits), value)
    return body
