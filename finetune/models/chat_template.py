"""Encode conversations to the same token ids as transformers' `apply_chat_template`.

The template runs in transformers' Jinja sandbox. Each message's content is replaced by a placeholder, so the template
receives only its leading and trailing whitespace.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from finetune.data.examples import Turn
from finetune.errors import InvalidInput
from finetune.models.tokenizer import TextTokenizer
from finetune.schemas.task_spec import ChatFormat

_PLACEHOLDER = re.compile("\ue000([0-9]+)\ue001")
_QUESTION = Turn("user", "question")
_ANSWER = Turn("assistant", "answer")
_DEFAULT_TEMPLATE = (
    r'{% for message in messages %}{{ message.role | title }}{{ ": " ~ message.content }}'
    r'{{ eos_token if message.role == "assistant" }}{{ "\n" if not loop.last }}{% endfor %}'
    r'{{ "\nAssistant:" if add_generation_prompt }}'
)


def _mask_content(index: int, content: str) -> str:
    """Replace `content` with the placeholder of message `index`, keeping its leading and trailing whitespace."""
    stripped = content.strip()
    return content.replace(stripped, f"\ue000{index}\ue001", 1) if stripped else content


def _render_turns(chat_format: ChatFormat, turns: Sequence[Turn], is_prompt: bool) -> tuple[str, list[tuple[int, int]]]:
    """Return the rendered text, and the start and end of each message's content in it."""
    messages = [{"role": turn.role, "content": _mask_content(index, turn.content)} for index, turn in enumerate(turns)]
    try:
        (masked_text,), _ = render_jinja_template(
            [messages],
            chat_template=chat_format.template,
            add_generation_prompt=is_prompt,
            **chat_format.special_tokens,
        )
    except (TemplateError, ValueError, LookupError, TypeError) as error:
        raise InvalidInput(f"The base's chat template rejects these messages: {error}", "input") from error
    parts = _PLACEHOLDER.split(masked_text)
    spans = []
    length = len(parts[0])
    for index in range(1, len(parts), 2):
        parts[index] = turns[int(parts[index])].content.strip()
        spans.append((length, length + len(parts[index])))
        length += len(parts[index]) + len(parts[index + 1])
    return "".join(parts), spans


def _overlaps_span(spans: Sequence[tuple[int, int]], start: int, end: int) -> bool:
    index = bisect_right(spans, start, key=lambda span: span[1])
    return index < len(spans) and spans[index][0] < end


def _analyze_template(template: str, tokenizer: Any) -> ChatFormat | None:
    """Find what `template` puts around a reply. Return None if it cannot render a question and its answer."""
    chat_format = ChatFormat(
        template=template, special_tokens=tokenizer.special_tokens_map, end_token=tokenizer.eos_token_id
    )
    try:
        prompt, _ = _render_turns(chat_format, [_QUESTION], is_prompt=True)
        text, spans = _render_turns(chat_format, [_QUESTION, _ANSWER], is_prompt=False)
    except InvalidInput:
        return None
    if len(spans) < 2:
        return None
    start, end = spans[-1]
    chat_format = chat_format.replace(reply_prefix=text[len(prompt) : start] if text.startswith(prompt) else "")
    end_token_candidates = [
        (text.index(token.content, end), token_id)
        for token_id, token in tokenizer.added_tokens_decoder.items()
        if token.special and token.content in text[end:]
    ]
    if not end_token_candidates:
        return chat_format
    offset, end_token = min(end_token_candidates)
    return chat_format.replace(end_token=end_token, reply_suffix=text[end:offset])


def read_chat_format(tokenizer: Any) -> ChatFormat | None:
    """Return the format of the checkpoint's chat template, or None if it has no usable template."""
    template = tokenizer.chat_template
    if isinstance(template, dict):
        template = template.get("default")
    return _analyze_template(template, tokenizer) if template else None


def build_default_format(tokenizer: Any) -> ChatFormat | None:
    """Return the "User: ...\\nAssistant: ..." format, for a checkpoint with no template."""
    encoding = tokenizer("a")
    prefix = "".join(encoding.tokens()[: encoding.sequence_ids().index(0)])
    return _analyze_template(f"{{{{ {json.dumps(prefix)} }}}}{_DEFAULT_TEMPLATE}", tokenizer)


class ChatEncoder:
    """Encodes the prompts and replies of a conversation in one chat format."""

    def __init__(self, chat_format: ChatFormat, tokenizer: TextTokenizer) -> None:
        self._chat_format = chat_format
        self._tokenizer = tokenizer
        self._template_backend = tokenizer.template_backend

    def encode_prompt(self, turns: Sequence[Turn]) -> list[int]:
        """Encode `turns` and the generation prompt. A special token inside a message is encoded as plain text."""
        text, spans = _render_turns(self._chat_format, turns, is_prompt=True)
        (encoding,) = self._template_backend.encode_batch([text], add_special_tokens=False)
        ids: list[int] = []
        segment: list[int] = []  # the tokens since the template's last special token
        segment_start = 0
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in self._tokenizer.special_token_ids and not _overlaps_span(spans, start, end):
                ids += [*self._sanitize_segment(segment, text[segment_start:start]), token_id]
                segment = []
                segment_start = end
            else:
                segment.append(token_id)
        return ids + self._sanitize_segment(segment, text[segment_start:])

    def _sanitize_segment(self, ids: list[int], text: str) -> list[int]:
        """Return `ids`, or encode `text` again as plain text if `ids` contain a special token from a message."""
        return ids if self._tokenizer.special_token_ids.isdisjoint(ids) else self._tokenizer.encode_continuation(text)

    def encode_reply(self, content: str) -> list[int]:
        """Encode what follows the generation prompt, without the end token. `content` is never trimmed."""
        return self._tokenizer.encode_continuation(
            self._chat_format.reply_prefix + content + self._chat_format.reply_suffix
        )
