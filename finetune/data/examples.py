"""Model inputs and targets, and the text normalization that training files and inference requests share."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from finetune.data.table import InvalidRowError

_CANONICAL_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "ai": "assistant",
}


class Turn(NamedTuple):
    """A chat message. Its tokens contribute to the loss if `is_supervised`."""

    role: str
    content: str
    is_supervised: bool = False


class Span(NamedTuple):
    """The half-open range [start, end) of characters or tokens."""

    start: int
    end: int
    label: str = ""


class Input(NamedTuple):
    text: str
    pair: str | None = None
    turns: tuple[Turn, ...] = ()

    @property
    def character_count(self) -> int:
        return len(self.text) + len(self.pair or "")


class Example(NamedTuple):
    input: Input
    target: Any  # A string, a number, labels or spans, depending on the task.
    is_validation: bool = False
    file: str = ""
    line: int = 0


def normalize_newlines(text: str) -> str:
    """Convert CRLF and CR to LF. Generation uses this instead of `clean_text`, to preserve whitespace."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def remove_separator_space(text: str) -> str:
    """Remove a single leading space, as in `a, b` or an OpenAI completion, unless other lines have that indentation."""
    return text[1:] if re.match(r" \S", text) and not re.search(r"[\r\n] \S", text) else text


def clean_text(text: str) -> str:
    """Normalize newlines, and strip leading and trailing whitespace."""
    return normalize_newlines(text).strip()


def normalize_label(label: str) -> str:
    """Return `label` in Unicode's NFC, in which labels are compared. A stored version's labels may be in any form."""
    return unicodedata.normalize("NFC", label)


def join_columns(cells: Mapping[str, str], keep_whitespace: bool = False) -> str:
    """Return one string with a `name: value` line for each cell that is not blank."""
    normalize = normalize_newlines if keep_whitespace else clean_text
    return "\n".join(f"{name}: {normalize(cell)}" for name, cell in cells.items() if cell.strip())


def format_transcript(turns: tuple[Turn, ...]) -> str:
    """Return a `role: content` line for each turn, or only the content if there is a single turn."""
    if len(turns) == 1:
        return turns[0].content
    return "\n".join(f"{turn.role}: {clean_text(turn.content)}" for turn in turns)


def _parse_content(content: Any) -> str:
    """Return the text of a message's content, which is a string, a list of text parts, or None."""
    if isinstance(content, list):
        parts: list[Any] = [part.get("text") if isinstance(part, dict) else None for part in content]
        if all(isinstance(part, str) for part in parts):
            return "\n".join(parts)
    elif isinstance(content, str) or not content:
        return content or ""
    raise InvalidRowError("a message is not text")


def parse_turns(messages: Any) -> tuple[Turn, ...]:
    """Parse OpenAI's `messages`, ShareGPT's `conversations` or Gemini's `contents`."""
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise InvalidRowError("the messages are not a list of objects")
    turns = []
    for message in messages:
        role = _CANONICAL_ROLES.get(str(message.get("role") or message.get("from")).lower())
        if role is None or message.get("tool_calls") or message.get("function_call"):
            raise InvalidRowError("a message is not from the system, the user or the assistant, or calls a tool")
        text = normalize_newlines(
            _parse_content(message.get("content") or message.get("value") or message.get("parts"))
        )
        is_supervised = role == "assistant" and bool(text.strip()) and message.get("weight") not in ("0", "0.0")
        turns.append(Turn(role, text, is_supervised))
    return tuple(turns)
