"""Tests of `TextTokenizer`: out-of-vocabulary characters, long texts and special tokens."""

import pytest
from tokenizers import Tokenizer

from finetune.models.tokenizer import TextTokenizer
from tests.support.tiny_models import CALIBRATION_TEXT_PATH, build_task, download_checkpoint


@pytest.fixture(scope="module")
def wordpiece_json():
    return (download_checkpoint("all-MiniLM-L6-v2", include_weights=False) / "tokenizer.json").read_text()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I want my refund😡", "i want my ref ##und [UNK]"),
        ("🎉Porto🎉🎉", "[UNK] porto [UNK]"),
        ("late🤬again", "late [UNK] again"),
        ("да😡", "д ##а [UNK]"),
        ("refundขอบคุณ", "ref ##und [UNK]"),
        ("ฉันต้องการคืนเงิน", "[UNK]"),
    ],
)
def test_wordpiece_keeps_word_adjacent_to_unknown_character(wordpiece_json, text, expected):
    tokenizer = TextTokenizer(wordpiece_json)
    assert " ".join(map(tokenizer.backend.id_to_token, tokenizer.encode([text])[0])) == expected


def test_wordpiece_split_preserves_in_vocabulary_ids_and_is_idempotent(wordpiece_json):
    tokenizer = TextTokenizer(wordpiece_json)
    original = Tokenizer.from_str(wordpiece_json)
    original.no_padding()
    original.no_truncation()
    texts = [
        CALIBRATION_TEXT_PATH.read_text(),
        "Élan, Łódź: привет, κόσμε! 5€ a²",
        *original.get_vocab(with_added_tokens=False),
    ]
    texts = [text for text in texts if not text.startswith("[")]
    assert tokenizer.encode(texts) == [
        encoding.ids for encoding in original.encode_batch(texts, add_special_tokens=False)
    ]
    assert TextTokenizer(tokenizer.backend.to_str()).backend.to_str() == tokenizer.backend.to_str()
    assert tokenizer.encode_with_offsets(["Porto🎉"])[0][1] == [(0, 5), (5, 6)]


def test_encode_long_text_avoids_method_that_holds_the_gil(wordpiece_json, monkeypatch):
    tokenizer = TextTokenizer(wordpiece_json)
    (word_ids,) = tokenizer.encode(["tea"])
    monkeypatch.delattr(Tokenizer, "encode")
    assert tokenizer.encode(["tea " * 5000]) == [word_ids * 5000]


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "xlm-roberta-base", "distilgpt2", "t5-small"])
def test_encode_does_not_match_special_tokens_in_text(name):
    task = build_task(download_checkpoint(name, include_weights=False))
    (ids,) = task.tokenizer.encode(["a [SEP] b </s> c <|endoftext|> <s> <pad>"])
    assert not {*task.tokenizer.prefix_ids, *task.tokenizer.suffix_ids, task.spec.end_token} & set(ids)
