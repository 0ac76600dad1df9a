"""Adapter for other trainers' conversations and preference data, which split a conversation over several columns."""

import re
from typing import Any

from finetune.data.export_schemas.conversion import Row, convert_rows, get_first_values, has_columns
from finetune.data.serialized_cells import parse_structured_cell
from finetune.data.table import REJECTED, ExportSchema, Table

_SYSTEM_NAMES = ("system", "system_prompt", "systemInstruction")
_CONVERSATION_NAMES = ("messages", "conversations", "contents")
_PROMPT_NAMES = (*_CONVERSATION_NAMES, "instruction", "prompt", "query", "question")
_REPLY_NAMES = ("chosen", "completion", "output", "response")
_SPEAKER_PATTERN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ")


def _find_name(table: Table, names: tuple[str, ...]) -> str:
    return next((name for name in names if name in table.columns), "")


def _is_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and not first.keys().isdisjoint(("role", "from", "parts"))


def _has_messages(table: Table, name: str) -> bool:
    return any(_is_messages(parse_structured_cell(value)) for value in get_first_values(table, name)[:10])


def _to_messages(cell: Any, role: str) -> list[Row]:
    """Return a cell's messages. A cell of text is one message from `role`."""
    value: Any = parse_structured_cell(cell)
    if _is_messages(value):
        return value if isinstance(value, list) else [value | {"role": role}]
    return [{"role": role, "content": cell}] if cell else []


def _parse_transcript(text: str) -> list[Row]:
    """Return the messages of a text whose turns start with "Human: " or "Assistant: ", as in HH-RLHF."""
    parts = _SPEAKER_PATTERN.split(text)[1:]
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": content}
        for speaker, content in zip(parts[::2], parts[1::2], strict=True)
    ]


def _is_history(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and (isinstance(cell[0], list) or _is_messages(cell))


def _has_context(table: Table, system_name: str) -> bool:
    """Return whether any row has a system prompt, or Alpaca's `history`, which is a list of pairs."""
    history_indexes = table.find_indexes("history")
    system_indexes = table.find_indexes(system_name) if system_name else []
    if not history_indexes and not system_indexes:
        return False
    rows = (record.cells for record in table.iter_records() if not record.error)
    return any(
        any(isinstance(row[index], dict) or " " in row[index] for index in system_indexes)  # One word is a name.
        or any(_is_history(row[index]) for index in history_indexes)
        for row in rows
    )


def _find_verdict(table: Table) -> str | None:
    """Return the column in which KTO's data marks each reply as desirable or not."""
    name = _find_name(table, ("kto_tag", "label"))
    if name != "kto_tag" and not _find_name(table, ("completion", *_CONVERSATION_NAMES)):
        return None
    allowed_values = {"true", "false"}
    if name == "kto_tag" or "completion" in table.columns:  # Beside `messages` alone, 0 and 1 can be class labels.
        allowed_values |= {"1", "0"}
    values = {str(value).lower() for value in get_first_values(table, name)}
    return name if values and values <= allowed_values else None


def adapt_conversations(table: Table) -> Table | None:
    """Join the system prompt, the history, the prompt and the reply as `messages`, and exclude undesirable replies."""
    system_name = _find_name(table, _SYSTEM_NAMES)
    prompt_name = _find_name(table, _PROMPT_NAMES)
    is_preference = has_columns(table, "chosen", "rejected")
    is_complete = prompt_name in _CONVERSATION_NAMES and _has_messages(table, prompt_name)
    reply_name = _find_name(table, _REPLY_NAMES) if is_preference or not is_complete else ""
    if not (is_preference or is_complete or (prompt_name and (reply_name or _has_messages(table, prompt_name)))):
        return None
    verdict = _find_verdict(table)
    has_context = _has_context(table, system_name)
    has_parts = (
        bool(reply_name) if is_complete else any(_has_messages(table, name) for name in (prompt_name, reply_name))
    )
    is_transcript = (
        is_preference
        and not prompt_name
        and any(_SPEAKER_PATTERN.match(str(value)) for value in get_first_values(table, "chosen"))
    )
    is_joined = is_transcript or has_context or has_parts or (is_complete and prompt_name == "contents")
    if not (is_joined or verdict or is_preference):
        return None

    def join_messages(row: Row) -> list[Row]:
        if is_transcript:
            return _parse_transcript(row["chosen"])
        prompt = row.get(prompt_name, "")
        if prompt_name == "instruction" and (extra_input := row.get("input") or row.get("context")):
            prompt = f"{prompt}\n{extra_input}"
        messages = _to_messages(prompt, "user")
        reply = _to_messages(row.get(reply_name, ""), "assistant")
        # `chosen` can repeat the prompt.
        messages = reply if any(message.get("role") == "user" for message in reply[:2]) else messages + reply
        history = row["history"] if _is_history(row.get("history")) else []
        messages = [message for turn in history for message in _read_history_turn(turn)] + messages
        has_system = any("system" in (message.get("role"), message.get("from")) for message in messages[:1])
        return messages if has_system else _to_messages(row.get(system_name, ""), "system") + messages

    def convert(row: Row) -> tuple[Row, str | None]:
        exclusion = REJECTED if verdict and row[verdict].lower() in ("false", "0") else None
        return {"messages": join_messages(row)} if is_joined else {}, exclusion

    if verdict or is_preference:
        name = "KTO" if verdict else "preference pairs"
    else:
        name = "Alpaca" if prompt_name == "instruction" else "conversations"
    inputs = ("messages",) if is_joined else ()
    targets = () if is_joined or is_complete else (reply_name,)
    schema = ExportSchema(name, inputs, targets, metadata=("rejected",), verdict=verdict, is_generative=True)
    return convert_rows(table, schema, convert)


def _read_history_turn(turn: Any) -> list[Row]:
    if _is_messages(turn):
        return [turn]
    prompt, reply = turn
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
