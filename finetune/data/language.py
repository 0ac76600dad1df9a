"""Detection of English text, and of language names in column names."""

import re

# Frequent English words that are not also words in other Latin-script languages.
_ENGLISH_WORDS = set(
    "the and you that with this have for not are what how my it can from your be at but they why".split()
)
# Function words of other Latin-script languages that are not also English words.
_NON_ENGLISH_WORDS = set(
    """
    der das und ist nicht ich ein eine mein meine mit für auf wird wurde sie wir wie wo zu dem im auch noch kann
    le les des une est je pas pour dans qui que avec sur vous nous ne du et au mon été sont
    el los las una por para es está como pero muy mi se su sus qué
    il che di della sono è gli mio mia nel
    não uma meu minha os em foi você
    het een niet ik mijn voor zijn dat
    och att jag det är inte og ikke jeg på
    nie się jest że czy na și este să
    bir ve bu için ei että az és
    yang tidak saya dengan untuk belum sudah ini itu ang ng mga ako kwa ya của và là không
    """.split()
)
_MAX_NON_ENGLISH_FRACTION = 0.1
_LANGUAGE_NAMES = {
    "en": "English",
    "de": "German",
    "fr": "French",
    "ro": "Romanian",
    "es": "Spanish",
    "it": "Italian",
    "pt": "Portuguese",
    "nl": "Dutch",
    "ru": "Russian",
    "zh": "Chinese",
    "ja": "Japanese",
}


def _is_non_english(words: list[str]) -> bool:
    """Return whether one text is evidently not English, by its script or by its function words."""
    letters = "".join(words)
    if len(letters.encode("ascii", "ignore")) < 0.8 * len(letters):
        return True
    return sum(word in _NON_ENGLISH_WORDS for word in words) > sum(word in _ENGLISH_WORDS for word in words)


def is_english(texts: list[str]) -> bool:
    """Return whether `texts` are English overall, with at most 10% of them in another language."""
    word_lists = [re.findall(r"[^\W\d_]+", text.lower()) for text in texts]
    if sum(map(_is_non_english, word_lists)) > _MAX_NON_ENGLISH_FRACTION * len(texts):
        return False
    words = [word for word_list in word_lists for word in word_list]
    letters = "".join(words)
    non_ascii_count = sum(not letter.isascii() for letter in letters)
    english_count = sum(word in _ENGLISH_WORDS for word in words)
    return non_ascii_count <= 0.01 * len(letters) and english_count >= 0.03 * len(words)


def get_language_name(column_name: str) -> str | None:
    """Return the English name of the language that `column_name` gives by code or by name, or None."""
    key = column_name.strip().lower()
    if key.title() in _LANGUAGE_NAMES.values():
        return key.title()
    return _LANGUAGE_NAMES.get(key)
