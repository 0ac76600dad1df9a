"""Beam search, by the same rules as transformers' `generate`."""

import math
from functools import cached_property

from finetune.engine.sequence import BeamCandidates, CompletionOutput, Sequence, SequenceGroup


class BeamSearchGroup(SequenceGroup):
    """A finished hypothesis scores its log-probability / length ** length_penalty."""

    _hypotheses: tuple[tuple[float, CompletionOutput], ...] = ()  # best first

    @cached_property
    def beam_candidate_count(self) -> int:  # type: ignore[override]
        """Enough that `num_beams` remain even if every beam ends with every stop token."""
        return (1 + len(self.task.stop_tokens)) * self.options.num_beams

    def _decode_partial_text(self, token_ids: list[int]) -> str:
        return self.task.decode_output(token_ids[self.prompt_length :])

    def append_step_output(self, step_output: list[BeamCandidates]) -> None:
        beam_width = self.options.num_beams
        length = len(self.sequences[0].token_ids) - self.prompt_length + 1
        candidates = [
            (beam.cumulative_logprob + logprob, beam, token_id)
            for beam, beam_candidates in zip(self.sequences, step_output, strict=True)
            for logprob, token_id in beam_candidates[: self.beam_candidate_count]
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        hypotheses = list(self._hypotheses)
        children: list[Sequence] = []
        for rank, (logprob, parent, token_id) in enumerate(candidates[: self.beam_candidate_count]):
            is_banned = logprob == -math.inf and rank > 0  # and so are all later candidates
            if is_banned or len(children) == beam_width:
                break
            token_ids = [*parent.token_ids, token_id]
            output = self._check_finished(token_ids)
            if output is None:
                computed_token_count = len(parent.token_ids)
                children.append(Sequence(token_ids, list(parent.block_table), computed_token_count, [], logprob))
            elif rank < beam_width:
                hypotheses.append((logprob / length**self.options.length_penalty, output))
        self._hypotheses = tuple(sorted(hypotheses, key=lambda hypothesis: -hypothesis[0])[:beam_width])
        if children and (len(self._hypotheses) < beam_width or self._can_improve(children[0], length)):
            self.sequences = children
            return
        _, self.output = self._hypotheses[0]
        if self._streamer:
            self._streamer.send_text(self.output.text, is_final=True)

    def _can_improve(self, best_beam: Sequence, length: int) -> bool:
        """Return whether a running beam may still displace a finished hypothesis, under `early_stopping`."""
        options = self.options
        if options.early_stopping is True:
            return False
        if options.early_stopping == "never" and options.length_penalty > 0:
            length = options.max_new_tokens
        worst_score, _ = self._hypotheses[-1]
        return best_beam.cumulative_logprob / length**options.length_penalty > worst_score
