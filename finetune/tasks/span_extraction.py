"""The base class of the tasks that predict character spans of the input."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from finetune.data.examples import Input, Span, clean_text
from finetune.tasks.encoder import EncoderTask
from finetune.tasks.windowing import EncodedExample, build_windows
from finetune.tasks.word_alignment import Word, find_words


class SpanTask(EncoderTask):
    """Predicts spans of whole words. The passage is not normalized, so offsets refer to the caller's text."""

    is_token_level = True
    window_overlap = 96

    def get_passage(self, item: Input) -> str:
        """Return the text that spans refer to."""
        return item.text if item.pair is None or self.spec.passage_is_first else item.pair

    def _get_question(self, item: Input) -> str:
        return (item.pair or "") if self.spec.passage_is_first else item.text

    def encode_inputs(self, items: Sequence[Input], use_windows: bool = True) -> list[EncodedExample]:
        passages = [self.get_passage(item) for item in items]
        question_ids = None
        if self.spec.pair_column is not None:
            question_ids = self.tokenizer.encode([clean_text(self._get_question(item)) for item in items])
        overlap = self.window_overlap if use_windows else None
        rows = []
        for index, (passage_ids, offsets) in enumerate(self.tokenizer.encode_with_offsets(passages)):
            segments = [passage_ids] if question_ids is None else [question_ids[index], passage_ids]
            row = build_windows(
                self.tokenizer, segments, self.spec.max_length, overlap, passage_index=len(segments) - 1
            )
            # Words that start after the truncation point have no position.
            token_count = len(row.token_positions)
            words = [word for word in find_words(passages[index], offsets) if word.first_token < token_count]
            word_spans = [(word.start, word.end) for word in words]
            rows.append(row._replace(token_positions=self._get_word_positions(row, words), word_spans=word_spans))
        return rows

    def _get_word_positions(self, row: EncodedExample, words: list[Word]) -> list[int]:
        """Return the positions in `row.source` whose outputs represent `words`: each word's first token."""
        return [row.token_positions[word.first_token] for word in words]

    @staticmethod
    def get_word_range(row: EncodedExample, span: Span) -> range:
        """Return the indexes of the words that overlap a character span."""
        start = bisect_right(row.word_spans, span.start, key=lambda word_span: word_span[1])
        stop = bisect_left(row.word_spans, span.end, key=lambda word_span: word_span[0])
        return range(start, stop)
