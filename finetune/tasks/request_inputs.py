"""Conversion of a request's items to the input format that the model was trained on."""

from finetune.data.examples import Input, clean_text, format_transcript, join_columns, parse_turns
from finetune.data.table import normalize_header, to_cell
from finetune.errors import InvalidInput
from finetune.schemas.inference import InputItem
from finetune.schemas.task_spec import TaskSpec


def _build_input_error(spec: TaskSpec, message: str) -> InvalidInput:
    """Return an error that appends the model's input format to `message`."""
    if spec.is_chat:
        expected_format = "a text, or an object with the key 'messages'"
    else:
        expected_format = f"an object with the keys {spec.input_names}"
    return InvalidInput(f"{message} This model takes {expected_format}.", "input")


def _parse_conversation(spec: TaskSpec, messages: object) -> Input:
    if not isinstance(messages, list):
        raise _build_input_error(spec, "messages must be a list.")
    turns = parse_turns([message.model_dump() for message in messages])
    if not spec.keeps_whitespace:
        turns = tuple(turn._replace(content=clean_text(turn.content)) for turn in turns)
    transcript_turns = turns if spec.is_chat else tuple(turn for turn in turns if turn.role != "system")
    return Input(format_transcript(transcript_turns), turns=turns)


def parse_request_item(spec: TaskSpec, item: InputItem | Input) -> Input:
    """Convert a string, a conversation or an object of column values to an `Input`, or raise `InvalidInput`."""
    if isinstance(item, Input):
        return item
    columns = spec.columns or ["text"]
    required_columns = [name for name in columns if name not in spec.optional_columns]
    if isinstance(item, str):
        if spec.pair_column is not None or (len(columns) > 1 and len(required_columns) != 1):
            raise _build_input_error(spec, "A bare text is not enough.")
        return Input(item if len(columns) == 1 else join_columns({required_columns[0]: item}, spec.keeps_whitespace))
    if list(item) == ["messages"] and len(columns) == 1 and spec.pair_column is None:
        return _parse_conversation(spec, item["messages"])

    input_names = spec.input_names
    aliases = {"text": required_columns[0]} if len(required_columns) == 1 else {}
    if spec.pair_column is not None:
        aliases["text pair"] = spec.pair_column
    # A column may itself be named "text", so the aliases apply only if some key of the item is not a column name.
    key_to_column = {normalize_header(name): name for name in input_names}
    if not all(normalize_header(key) in key_to_column for key in item):
        key_to_column |= aliases

    values = {}
    for key, value in item.items():
        normalized_key = normalize_header(key)
        if normalized_key not in key_to_column or isinstance(value, list):
            raise _build_input_error(spec, f"{key!r} is not one of the model's inputs, or its value is not text.")
        is_exact_match = key in input_names and normalized_key not in aliases
        column = key if is_exact_match else key_to_column[normalized_key]
        values[column] = str(to_cell(value))
    if missing_names := [name for name in input_names if name not in values and name not in spec.optional_columns]:
        raise _build_input_error(spec, f"The input is missing the key {missing_names[0]!r}.")

    if len(columns) == 1:
        text = values[columns[0]]
    else:
        text = join_columns({name: values.get(name, "") for name in columns}, spec.keeps_whitespace)
    return Input(text, None if spec.pair_column is None else values[spec.pair_column])
