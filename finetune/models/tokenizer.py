"""Conversion between text and token ids, on top of the `tokenizers` library."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import repeat
from pathlib import Path
from weakref import WeakValueDictionary

from tokenizers import Encoding, Tokenizer
from tokenizers.decoders import DecodeStream

from finetune.models.wordpiece import isolate_unknown_characters

MAX_CHUNK_CHARACTERS = 250_000  # the text to tokenize at once, which bounds the tokenizer's memory

# `Tokenizer.encode` holds the GIL. The batch methods release it, but their thread pool is slower for a short text.
_MAX_INLINE_CHARACTERS = 2000
_ANCHOR = "\ue000"  # a private-use character, which no vocabulary merges with its neighbours
_SEGMENT_CHARACTERS = 50_000
_LAST_WORD_END = re.compile(r"(?s).*\S(?= \S)")


def _encode_segments(
    encode_batch: Callable[..., list[Encoding]], texts: Sequence[str]
) -> Iterator[tuple[int, int, Encoding]]:
    """Yield the text index, the character offset and the encoding of each segment.

    The tokenizer needs about 300 bytes for each token, so a long text is encoded one segment at a time. Where
    possible, a segment ends before a single space, which no pre-tokenizer merges with the preceding word.
    """
    short_indexes = [index for index, text in enumerate(texts) if len(text) <= _SEGMENT_CHARACTERS]
    encodings = encode_batch([texts[index] for index in short_indexes], add_special_tokens=False)
    yield from zip(short_indexes, repeat(0), encodings)
    for index, text in enumerate(texts):
        start = 0
        while len(text) > _SEGMENT_CHARACTERS and start < len(text):
            stop = start + _SEGMENT_CHARACTERS
            if stop < len(text) and (match := _LAST_WORD_END.match(text, start, stop)):
                stop = match.end()
            yield index, start, encode_batch([text[start:stop]], add_special_tokens=False)[0]
            start = stop


class TextTokenizer:
    """A tokenizer that treats special tokens in its input as plain text. It is immutable, so threads can share it.

    Attributes:
        unk_token_id: The id of the unknown token, if the vocabulary has one.
        special_token_ids: The ids of all other special tokens.
        prefix_ids: The special tokens before a sequence, such as [CLS].
        suffix_ids: The special tokens after a sequence, such as [SEP].
        separator_ids: The special tokens between the two texts of a pair.
        has_token_types: Whether the second text of a pair has token type 1.
    """

    _instances: "WeakValueDictionary[bytes, TextTokenizer]" = WeakValueDictionary()

    def __init__(self, tokenizer_json: str) -> None:
        self.backend = Tokenizer.from_str(tokenizer_json)
        self.backend.no_padding()
        self.backend.no_truncation()
        isolate_unknown_characters(self.backend)
        self.backend.encode_special_tokens = True  # Encode "[SEP]" in user input as plain text.

        added_tokens = self.backend.get_added_tokens_decoder()
        special_tokens = {token_id: token.content for token_id, token in added_tokens.items() if token.special}
        unk_token_ids = (token_id for token_id, content in special_tokens.items() if "unk" in content.lower())
        self.unk_token_id: int | None = next(unk_token_ids, None)
        self.special_token_ids = set(special_tokens) - {self.unk_token_id}

        # Infer the post-processor's template from the encodings of one text and of a pair.
        single = self.backend.encode("a")
        text_positions = [index for index, sequence_id in enumerate(single.sequence_ids) if sequence_id is not None]
        text_end = text_positions[-1] + 1
        self.prefix_ids: list[int] = single.ids[: text_positions[0]]
        self.suffix_ids: list[int] = single.ids[text_end:]
        pair = self.backend.encode("a", "a")
        pair_start = pair.sequence_ids.index(1)
        self.separator_ids: list[int] = pair.ids[text_end:pair_start]
        self.has_token_types = pair.type_ids[pair_start] == 1

        self._context_ids = self.encode(["a"])[0]
        self._context_length = len(self.decode(self._context_ids))
        self._adds_prefix_space = self.decode_continuation(self._context_ids).startswith(" ")

    @cached_property
    def template_backend(self) -> Tokenizer:
        """A copy of `backend` that matches special tokens in the text, for rendered chat templates."""
        return Tokenizer.from_str(self.backend.to_str())

    @classmethod
    def from_directory(cls, directory: Path) -> "TextTokenizer":
        """Load tokenizer.json without transformers, so that upgrading it cannot change the token ids.

        Files with identical content share one instance.
        """
        tokenizer_json = (directory / "tokenizer.json").read_bytes()
        key = hashlib.sha256(tokenizer_json).digest()
        return cls._instances.get(key) or cls._instances.setdefault(key, cls(tokenizer_json.decode()))

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each text, without `prefix_ids` and `suffix_ids`."""
        if len(texts) == 1 and len(texts[0]) <= _MAX_INLINE_CHARACTERS:
            return [self._replace_special_tokens(self.backend.encode(texts[0], add_special_tokens=False).ids)]
        token_ids: list[list[int]] = [[] for _ in texts]
        for index, _, encoding in _encode_segments(self.backend.encode_batch_fast, texts):
            token_ids[index] += self._replace_special_tokens(encoding.ids)
        return token_ids

    def encode_continuation(self, text: str) -> list[int]:
        """Encode text that follows other text, without the space that SentencePiece prepends to a sequence."""
        if self._adds_prefix_space:
            anchor_ids = self.encode([_ANCHOR])[0]
            ids = self.encode([_ANCHOR + text])[0]
            if ids[: len(anchor_ids)] == anchor_ids:
                return ids[len(anchor_ids) :]
        return self.encode([text])[0]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[list[int], list[tuple[int, int]]]]:
        """Return the token ids of each text, and the (start, end) character offsets of each token."""
        results: list[tuple[list[int], list[tuple[int, int]]]] = [([], []) for _ in texts]
        for index, segment_start, encoding in _encode_segments(self.backend.encode_batch, texts):
            results[index][0].extend(self._replace_special_tokens(encoding.ids))
            results[index][1].extend((start + segment_start, end + segment_start) for start, end in encoding.offsets)
        return results

    def _replace_special_tokens(self, ids: list[int]) -> list[int]:
        """Replace special tokens with the unknown token: SentencePiece matches "</s>" as an ordinary piece."""
        if self.unk_token_id is None or self.special_token_ids.isdisjoint(ids):
            return ids
        return [self.unk_token_id if token_id in self.special_token_ids else token_id for token_id in ids]

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=True)

    def decode_continuation(self, ids: Sequence[int]) -> str:
        """Decode tokens that follow other text, keeping the first space, which SentencePiece strips from a sequence."""
        return self.decode([*self._context_ids, *ids])[self._context_length :]

    def create_decode_stream(self, is_continuation: bool) -> DecodeStream:
        """Return the incremental form of `decode_continuation`, or else of `decode`."""
        stream = DecodeStream(skip_special_tokens=True)
        if is_continuation:
            stream.step(self.backend, self._context_ids)
        return stream

    def find_unknown_characters(self, text: str) -> str:
        """Return the distinct characters of `text` that encode to the unknown token, in sorted order."""
        characters = sorted(set(text))
        return "".join(
            character
            for character, ids in zip(characters, self.encode(characters), strict=True)
            if self.unk_token_id in ids
        )
