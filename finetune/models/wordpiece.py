"""WordPiece maps a whole word to the unknown token if one of its characters is out of vocabulary.

Splitting such characters off first keeps the word: "refund😡" becomes "refund" and the unknown token.
"""

from tokenizers import Regex, Tokenizer
from tokenizers.models import WordPiece
from tokenizers.pre_tokenizers import Sequence, Split

_NON_LATIN_LETTER = r"[[\p{L}\p{M}]&&\P{Latin}&&\P{Common}&&\P{Inherited}]"


def _build_pattern(tokenizer: Tokenizer) -> str:
    """Match a run of out-of-vocabulary characters, or a whole non-Latin word that has an out-of-vocabulary letter.

    The second case lets the unknown-token rate detect a script that the vocabulary covers only in part, such as Thai
    for BERT.
    """
    characters = sorted(set("".join(tokenizer.get_vocab(with_added_tokens=False))))
    known_characters = r"\s" + "".join(rf"\x{{{ord(character):x}}}" for character in characters)
    letter = _NON_LATIN_LETTER
    # The lookbehind and the possessive quantifier keep matching linear in the length of the text.
    return rf"(?<!{letter})[{letter}&&[{known_characters}]]*+{letter}+|[^{known_characters}{letter}]+"


def isolate_unknown_characters(tokenizer: Tokenizer) -> None:
    """Add the split to a WordPiece `tokenizer`, once. A word whose characters are all in vocabulary keeps its ids."""
    if not isinstance(tokenizer.model, WordPiece):
        return
    split = Split(Regex(_build_pattern(tokenizer)), "isolated")
    pre_tokenizer = tokenizer.pre_tokenizer
    if pre_tokenizer is None:
        tokenizer.pre_tokenizer = split
    elif split.__getstate__() not in pre_tokenizer.__getstate__():
        tokenizer.pre_tokenizer = Sequence([split, pre_tokenizer])
