"""The state of one input's generation, by the same rules as transformers' `generate`."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from finetune.engine.detokenizer import REPLACEMENT_CHARACTER, IncrementalDetokenizer, TextStreamer, find_stop_string
from finetune.engine.ngram_proposer import NgramProposer
from finetune.engine.sampling_options import SamplingOptions
from finetune.engine.token_constraints import TokenConstraints
from finetune.schemas.inference import FinishReason
from finetune.tasks.generative import GenerativeTask

type BeamCandidates = list[tuple[float, int]]  # the log-probability and the id of a beam's best next tokens


class CompletionOutput(NamedTuple):
    text: str
    finish_reason: FinishReason
    token_count: int


@dataclass(eq=False, slots=True)
class Sequence:
    token_ids: list[int]  # the prompt, then the generated tokens
    block_table: list[int] = field(default_factory=list)
    computed_token_count: int = 0  # the tokens whose keys and values are in the cache
    draft_tokens: list[int] = field(default_factory=list)
    cumulative_logprob: float = 0


class SequenceGroup:
    """The sequences of one input. For greedy decoding and sampling there is one, which may verify draft tokens."""

    beam_candidate_count = 0  # how many next tokens the sampler returns for each beam

    def __init__(
        self,
        task: GenerativeTask,
        source: list[int],
        prompt: list[int],
        options: SamplingOptions,
        has_encoder: bool,
        on_text: Callable[[str], None] | None = None,
    ) -> None:
        self.task = task
        self.source = source
        self.encoder_input = source if has_encoder else []
        self.options = options
        self.prompt_length = len(prompt)
        self.max_length = len(prompt) + options.max_new_tokens
        self.sequences = [Sequence(list(prompt))]
        self.source_block_table: list[int] = []
        self.constraints = TokenConstraints(options, len(prompt), task.stop_tokens)
        self.is_plain_greedy = not (
            self.constraints.is_active or options.do_sample or options.num_beams > 1 or options.repetition_penalty != 1
        )
        self.output: CompletionOutput | None = None
        self._stop_tokens = task.stop_tokens
        self._stop_strings = [options.stop] if isinstance(options.stop, str) else options.stop or []
        self._streamer = TextStreamer(on_text, self._stop_strings) if on_text else None
        self._detokenizer = IncrementalDetokenizer(task) if on_text or self._stop_strings else None
        self._proposer: NgramProposer | None = None
        self._random = random.Random(options.seed) if options.do_sample else None
        self._uniforms: list[float] = []

    def get_uniform(self, position: int) -> float:
        """Return the number in (0, 1] that samples the token at `position`. It depends only on the seed."""
        assert self._random
        index = position - self.prompt_length
        while len(self._uniforms) <= index:
            self._uniforms.append(1 - self._random.random())
        return self._uniforms[index]

    def propose_draft_tokens(self, max_count: int) -> None:
        (sequence,) = self.sequences
        max_count = min(max_count, self.max_length - len(sequence.token_ids) - 1)
        # None in the prefill step, whose float sums would then depend on the number of draft tokens.
        if max_count and sequence.computed_token_count:
            self._proposer = self._proposer or NgramProposer(self.source, self.task.ngram_table)
            sequence.draft_tokens = self._proposer.propose_tokens(sequence.token_ids, self.prompt_length, max_count)

    def append_step_output(self, step_output: list) -> None:
        """Append the token sampled after the last token, and those after each draft token that proves right."""
        (sequence,) = self.sequences
        token_ids = sequence.token_ids
        draft_tokens = sequence.draft_tokens
        for index, token_id in enumerate(step_output):
            sequence.computed_token_count = len(token_ids)
            token_ids.append(token_id)
            self.output = self._check_finished(token_ids)
            if self.output or index == len(draft_tokens) or token_id != draft_tokens[index]:
                break
        draft_tokens.clear()
        if self._streamer:
            text = self.output.text if self.output else self._decode_partial_text(token_ids)
            self._streamer.send_text(text, is_final=self.output is not None)

    def _decode_partial_text(self, token_ids: list[int]) -> str:
        assert self._detokenizer
        return self._detokenizer.decode(token_ids[self.prompt_length :])

    def _check_finished(self, token_ids: list[int]) -> CompletionOutput | None:
        """Return the output if the last token ends the sequence."""
        is_stop_token = token_ids[-1] in self._stop_tokens
        is_at_limit = len(token_ids) >= self.max_length
        if is_stop_token or is_at_limit:
            text = self.task.decode_output(token_ids[self.prompt_length :])
        elif self._stop_strings:
            text = self._decode_partial_text(token_ids).rstrip(REPLACEMENT_CHARACTER)
        else:
            return None
        token_count = len(token_ids) - self.prompt_length
        stop_index = find_stop_string(text, self._stop_strings)
        if stop_index is not None:
            return CompletionOutput(text[:stop_index], "stop", token_count)
        if is_stop_token and not (is_at_limit and self.options.forced_eos_token_id is not None):
            return CompletionOutput(text, "stop", token_count)
        return CompletionOutput(text, "length", token_count) if is_at_limit else None
