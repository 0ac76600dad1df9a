"""Turns generated tokens into text, and finds stop strings in it."""

from collections.abc import Callable

from finetune.tasks.generative import GenerativeTask

REPLACEMENT_CHARACTER = "\ufffd"  # what the first bytes of a multi-byte character decode to


def find_stop_string(text: str, stop: str | list[str] | None) -> int | None:
    """Return the index in `text` of the earliest stop string."""
    stop_strings = [stop] if isinstance(stop, str) else stop or []
    return min((text.index(stop_string) for stop_string in stop_strings if stop_string in text), default=None)


class IncrementalDetokenizer:
    """Decodes each token once, so that streaming and stop strings do not decode the whole text at every step."""

    def __init__(self, task: GenerativeTask) -> None:
        self._task = task
        self._stream = task.tokenizer.create_decode_stream(task.is_continuation)
        self._raw_text = ""
        self._token_count = 0
        self._has_failed = False

    def decode(self, generated_ids: list[int]) -> str:
        """Return the text without an incomplete last character. Each call must extend the last call's tokens."""
        if not self._has_failed:
            self._extend_text(generated_ids[self._token_count :])
            self._token_count = len(generated_ids)
        if self._has_failed:
            return self._task.decode_output(generated_ids).rstrip(REPLACEMENT_CHARACTER)
        return self._task.trim_output(self._raw_text)

    def _extend_text(self, token_ids: list[int]) -> None:
        try:
            for token_id in token_ids:
                self._raw_text += self._stream.step(self._task.tokenizer.backend, token_id) or ""
        except Exception:  # `tokenizers` raises plain `Exception` if an invalid byte alters text that it has returned
            self._has_failed = True


class TextStreamer:
    """Passes new text to a callback, holding back any suffix that may become a stop string."""

    def __init__(self, on_text: Callable[[str], None], stop_strings: list[str]) -> None:
        self._on_text = on_text
        self._stop_strings = stop_strings
        self._sent_length = 0

    def send_text(self, text: str, is_final: bool) -> None:
        """`text` is the whole output so far."""
        end = len(text) if is_final else len(text) - self._measure_stop_prefix(text)
        if end > self._sent_length:
            self._on_text(text[self._sent_length : end])
            self._sent_length = end

    def _measure_stop_prefix(self, text: str) -> int:
        lengths = (size for stop in self._stop_strings for size in range(1, len(stop)) if text.endswith(stop[:size]))
        return max(lengths, default=0)
