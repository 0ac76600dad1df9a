"""Tests for the validation split."""

from finetune.data.examples import Input
from finetune.data.split import hash_input
from tests.support.data_files import build_csv


def get_split_assignments(dataset):
    """Map each input text to whether it is in the validation split."""
    return {example.input.text: example.is_validation for example in dataset.iter_examples()}


def test_split_is_stable_under_normalization_and_added_rows(read_dataset):
    rows = [(f"ticket number {number}", "ab"[number % 2]) for number in range(1000)]
    before = get_split_assignments(read_dataset(build_csv([("text", "label"), *rows[:500]])))
    uppercase_rows = [(f"  {text.upper().replace(' ', '  ')}", label) for text, label in rows]
    dataset = read_dataset(build_csv([("text", "label"), *uppercase_rows, *reversed(rows)]))
    after = get_split_assignments(dataset)
    assert before.items() <= after.items()
    assert all(
        after[text] == after[uppercase.strip()] for (text, _), (uppercase, _) in zip(rows, uppercase_rows, strict=True)
    )
    assert 140 < dataset.report.rows.validation == sum(after.values()) < 260


def test_split_keeps_rare_labels_and_their_duplicates_in_training(read_dataset):
    rows = [(f"ticket {number}", label) for number in range(100) for label in (f"rare {number // 2}", "common")]
    dataset = read_dataset(build_csv([("text", "label"), *rows]))
    assert not any(get_split_assignments(dataset).values())
    assert (dataset.report.rows.training, dataset.report.rows.validation) == (200, 0)


def test_hash_input_matches_stored_values():
    assert hash_input(Input("Where is my parcel?")) == 255588310590852 / 2**48
    assert hash_input(Input("A cat sits.", "A cat rests.")) == 180882793515884 / 2**48
