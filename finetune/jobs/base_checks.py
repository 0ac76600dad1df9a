"""Submission-time checks that a base model's vocabulary covers a job's data."""

from finetune.data.dataset import ExampleDataset
from finetune.data.statistics import MAX_SKIPPED_FRACTION
from finetune.errors import InvalidInput
from finetune.models.tokenizer import TextTokenizer
from finetune.schemas.jobs import BaseModelRef
from finetune.tasks.coverage import measure_coverage, sum_coverage
from finetune.training.tokenization import batch_examples

_MAX_UNKNOWN_FRACTION = 0.2


def require_readable_inputs(base: BaseModelRef, tokenizer: TextTokenizer, dataset: ExampleDataset) -> None:
    """Raise `InvalidInput` if too many input characters tokenize to the unknown token."""
    coverage = sum_coverage(measure_coverage(tokenizer, dataset.statistics.input_sample))
    if coverage.unknown_fraction > _MAX_UNKNOWN_FRACTION:
        raise InvalidInput(
            f"{base.id} cannot read {coverage.unknown_fraction:.0%} of the input's characters, so it cannot learn from "
            "this file. Set model to a base whose vocabulary covers the file's language.",
            "model",
        )


def require_writable_targets(base: BaseModelRef, tokenizer: TextTokenizer, dataset: ExampleDataset) -> None:
    """Raise `InvalidInput` if too many targets contain the unknown token, which the model cannot generate."""
    if tokenizer.unk_token_id is None:
        return
    unwritable_count = 0
    characters: set[str] = set()
    for examples in batch_examples(dataset.iter_examples()):
        targets = [example.target or "" for example in examples]
        for target, token_ids in zip(targets, tokenizer.encode(targets), strict=True):
            if tokenizer.unk_token_id in token_ids:
                unwritable_count += 1
                characters.update(target)
    if unwritable_count > MAX_SKIPPED_FRACTION * dataset.report.rows.read:
        unknown_characters = tokenizer.find_unknown_characters("".join(characters))[:10] or "</s>"
        raise InvalidInput(
            f"{base.id} cannot write {unwritable_count:,} of the {dataset.report.rows.used:,} targets: it has no token "
            f"for {unknown_characters!r}. bart-base can write any text, as can gpt2 with the task generation.",
            "model",
        )
