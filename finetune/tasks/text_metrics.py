"""ROUGE and BLEU of generated texts."""

import unicodedata
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from finetune.schemas import Metrics
from finetune.tasks.metrics import RowScores

_ROUGE_TYPES = ["rouge1", "rouge2", "rougeL"]


def _is_wide(character: str) -> bool:
    return unicodedata.east_asian_width(character) == "W"


class _WordTokenizer:
    """Replaces ROUGE's tokenizer, which keeps only ASCII. Scripts without spaces are split into characters."""

    def tokenize(self, text: str) -> list[str]:
        spaced = "".join(f" {character} " if _is_wide(character) else character for character in text.casefold())
        runs = groupby(spaced, key=lambda character: unicodedata.category(character)[0] in "LMN")
        return ["".join(run) for is_word, run in runs if is_word]


def _count_bleu_ngrams(outputs: Sequence[str], references: Sequence[list[str]]) -> np.ndarray:
    """Return each output's length, its reference length, and its matching and total n-gram counts."""
    from sacrebleu.metrics import BLEU

    unspaced_count = sum(any(_is_wide(char) and char.isalpha() for char in texts[0]) for texts in references)
    tokenizer_name = "zh" if 2 * unspaced_count > len(references) else "13a"
    bleu = BLEU(lowercase=True, tokenize=tokenizer_name, effective_order=True)
    scores = map(bleu.sentence_score, outputs, references)
    return np.array([[score.sys_len, score.ref_len, *score.counts, *score.totals] for score in scores])


class TextScores(RowScores):
    """ROUGE F1 from 0 to 1, against each input's closest reference; and corpus BLEU from 0 to 100."""

    def __init__(self, outputs: Sequence[str], references: Sequence[list[str]], has_bleu: bool) -> None:
        from rouge_score.rouge_scorer import RougeScorer

        scorer = RougeScorer(_ROUGE_TYPES, tokenizer=_WordTokenizer())
        scores = list(map(scorer.score_multi, references, outputs))
        self._rouge = {name: np.array([score[name].fmeasure for score in scores]) for name in _ROUGE_TYPES}
        self._bleu_counts = _count_bleu_ngrams(outputs, references) if has_bleu else None

    @property
    def row_errors(self) -> np.ndarray:
        return 1 - self._rouge["rougeL"]

    def compute_weighted_metrics(self, weights: np.ndarray) -> Metrics:
        from sacrebleu.metrics import BLEU

        metrics = {name: float(np.average(values, weights=weights)) for name, values in self._rouge.items()}
        if self._bleu_counts is None:
            return metrics
        output_length, reference_length, *counts = (weights @ self._bleu_counts).tolist()
        bleu = BLEU.compute_bleu(counts[:4], counts[4:], output_length, reference_length, smooth_method="exp")
        return {"bleu": bleu.score} | metrics
