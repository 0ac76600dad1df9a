"""Summarization. A long input is summarized window by window, and then the joined summaries are summarized."""

from finetune.schemas.inference import SamplingParams
from finetune.tasks.seq2seq import Seq2SeqTask


class SummarizationTask(Seq2SeqTask):
    """Generates a summary with an encoder-decoder model."""

    prefix = "summarize: "
    has_bleu = False
    reduces_long_inputs = True

    def get_window_sampling_params(self, sampling_params: SamplingParams) -> SamplingParams:
        """Return the parameters for summarizing one window, with `max_tokens` capped so that each round shrinks."""
        requested_tokens = max(sampling_params.max_tokens or 0, self.spec.max_tokens)
        max_tokens = min(requested_tokens, max(self.spec.max_length // 4 - 2, 1))
        return sampling_params.model_copy(update={"max_tokens": max_tokens, "min_tokens": 0, "stop": None})
