"""The base class of the sequence-to-sequence tasks."""

from collections.abc import Sequence
from functools import cached_property

from finetune.data.examples import Example, Input, clean_text
from finetune.tasks.generative import GenerativeTask
from finetune.tasks.windowing import EncodedExample, build_windows

_WINDOW_OVERLAP = 32


class Seq2SeqTask(GenerativeTask):
    """Generates a target text from a source text with an encoder-decoder model."""

    @cached_property
    def _task_prefix_ids(self) -> list[int]:
        return self.tokenizer.encode([self.spec.prefix.strip()])[0]

    def encode_inputs(self, items: Sequence[Input], use_windows: bool = True) -> list[EncodedExample]:
        sources = self.tokenizer.encode([clean_text(item.text) for item in items])
        overlap = _WINDOW_OVERLAP if use_windows else None
        return [
            build_windows(self.tokenizer, [source], self.spec.max_length, overlap, self._task_prefix_ids)
            for source in sources
        ]

    def encode_examples(self, examples: Sequence[Example]) -> list[list[EncodedExample] | str]:
        """Encode examples with truncated sources: pairing each window with the full target trains hallucination."""
        rows = self.encode_inputs([example.input for example in examples], use_windows=False)
        targets = self.tokenizer.encode([example.target for example in examples])
        return [
            self._attach_target(row, target_ids, example)
            for row, target_ids, example in zip(rows, targets, examples, strict=True)
        ]

    def find_lost_characters(self, example: Example, row: EncodedExample) -> set[str]:
        target: str = example.target
        characters = {"\n"} if "\n" in target else set()
        if not (target.isascii() or row.truncated):
            characters.update(character for character in target if not character.isspace())
        return characters - set(self.decode_output(row.target)) if characters else characters

    def _attach_target(
        self, row: EncodedExample, target_ids: list[int], example: Example
    ) -> list[EncodedExample] | str:
        if self.tokenizer.unk_token_id in target_ids:
            characters = self.tokenizer.find_unknown_characters(example.target)[:10] or "</s>"
            return (
                f"this base cannot write the target's {characters!r}; bart-base can, or gpt2 with the task generation"
            )
        target = [*target_ids, *self.end_token_ids]
        max_length = self.spec.max_length
        return [EncodedExample(row.source, target[:max_length], truncated=row.truncated or len(target) > max_length)]
