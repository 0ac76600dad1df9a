"""Tests for language detection."""

import pytest

from finetune.data.language import is_english


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Where is my parcel? It was due on Monday.", True),
        ("房间很干净，服务也很好。", False),
        ("Wo ist mein Paket? Es sollte am Montag kommen.", False),
        ("Paket saya belum sampai juga", False),
    ],
)
def test_is_english_rejects_other_languages(text, expected):
    assert is_english([text] * 3) == expected
