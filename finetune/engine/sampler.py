"""Chooses the next token of every sequence in a batch, on the device and with one transfer to the host.

The order is that of transformers' `generate`: repetition penalty, forced and banned tokens, temperature, top-k, top-p.
Random numbers come from each sequence's own generator on the host, so a seed gives the same text in any batch.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from finetune.engine.sequence import SequenceGroup
from finetune.errors import NonFiniteOutput
from finetune.ops.backend import Backend

_MIN_TEMPERATURE = 1e-4  # dividing logits by less would overflow
_NOT_FINITE = -1


@dataclass(frozen=True)
class RandomSamplingInputs:
    rows: Tensor
    temperatures: Tensor
    uniforms: Tensor
    top_k: Tensor | None  # both are None if no row truncates its distribution, which saves a sort
    top_p: Tensor | None


@dataclass(frozen=True)
class SamplingBatch:
    """`*_rows` index the logits' rows, and `*_indices` the flattened logits. None stands for an empty tensor.

    Padding repeats the last element, so it writes the same value to the same address again.
    """

    beam_rows: Tensor | None = None
    beam_candidate_count: int = 0
    penalty_indices: Tensor | None = None
    penalties: Tensor | None = None
    forced_rows: Tensor | None = None
    forced_indices: Tensor | None = None
    banned_indices: Tensor | None = None
    random_sampling: RandomSamplingInputs | None = None


class _TokenLists:
    """Collects a list of tokens for some rows."""

    def __init__(self) -> None:
        self.rows: list[int] = []
        self._token_lists: list[Collection[int]] = []

    def add_row(self, row: int, token_ids: Collection[int]) -> None:
        if token_ids:
            self.rows.append(row)
            self._token_lists.append(token_ids)

    def build_indices(self, vocabulary_size: int) -> np.ndarray:
        token_ids = np.fromiter(chain.from_iterable(self._token_lists), np.int64)
        rows = np.repeat(np.array(self.rows, np.int64), list(map(len, self._token_lists)))
        is_valid = (token_ids >= 0) & (token_ids < vocabulary_size)  # any other id would index another request's row
        return (rows * vocabulary_size + token_ids)[is_valid]


class Sampler:
    """Each sequence has one row of logits for its last token, and one for each of its draft tokens."""

    def __init__(self, backend: Backend, vocabulary_size: int) -> None:
        self._backend = backend
        self._vocabulary_size = vocabulary_size

    def _pad(self, values: np.ndarray | list, dtype: type = np.int64) -> Tensor:
        array: np.ndarray = np.asarray(values, dtype)
        return self._backend.pad(array, array[-1])

    def _pad_optional(self, values: np.ndarray | list) -> Tensor | None:
        return self._pad(values) if len(values) else None

    def build_batch(self, groups: list[SequenceGroup]) -> SamplingBatch:
        """Collect the rows' parameters on the host."""
        if all(group.is_plain_greedy for group in groups):
            return SamplingBatch()
        beam_rows = []
        random_rows: list[float] = []
        row_penalties: list[float] = []
        penalized = _TokenLists()
        forced = _TokenLists()
        banned = _TokenLists()
        for group in groups:
            options = group.options
            for sequence in group.sequences:
                for draft_count in range(len(sequence.draft_tokens) + 1):
                    row = len(row_penalties)
                    row_penalties.append(options.repetition_penalty)
                    token_ids = sequence.token_ids + sequence.draft_tokens[:draft_count]
                    if options.num_beams > 1:
                        beam_rows.append(row)
                    if options.repetition_penalty != 1:
                        penalized.add_row(row, token_ids)
                    if group.constraints.is_active:
                        forced_tokens = group.constraints.list_forced_tokens(token_ids)
                        forced.add_row(row, forced_tokens)
                        banned.add_row(row, group.constraints.list_banned_tokens(token_ids, bool(forced_tokens)))
                    if options.do_sample:
                        uniform = group.get_uniform(len(token_ids))
                        random_rows += (row, options.temperature, uniform, options.top_k, options.top_p)

        penalty_indices = penalized.build_indices(self._vocabulary_size)
        penalties = np.array(row_penalties)[penalty_indices // self._vocabulary_size]
        return SamplingBatch(
            beam_rows=self._pad_optional(beam_rows),
            beam_candidate_count=min(max(group.beam_candidate_count for group in groups), self._vocabulary_size),
            penalty_indices=self._pad_optional(penalty_indices),
            penalties=self._pad(penalties, np.float32) if len(penalties) else None,
            forced_rows=self._pad_optional(forced.rows),
            forced_indices=self._pad_optional(forced.build_indices(self._vocabulary_size)),
            banned_indices=self._pad_optional(banned.build_indices(self._vocabulary_size)),
            random_sampling=self._build_random_inputs(random_rows) if random_rows else None,
        )

    def _build_random_inputs(self, values: list[float]) -> RandomSamplingInputs:
        rows, temperatures, uniforms, top_k, top_p = np.array(values, np.float64).reshape(-1, 5).T.copy()
        top_k = np.where(top_k > 0, np.minimum(top_k, self._vocabulary_size), self._vocabulary_size)
        is_truncated = (top_k < self._vocabulary_size).any() or (top_p < 1).any()
        return RandomSamplingInputs(
            rows=self._pad(rows),
            temperatures=self._pad(np.maximum(temperatures, _MIN_TEMPERATURE), np.float32),
            uniforms=self._pad(uniforms, np.float64),
            top_k=self._pad(top_k) if is_truncated else None,
            top_p=self._pad(top_p, np.float32) if is_truncated else None,
        )

    def sample_tokens(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """Run on the device, and overwrite `logits`. `parse_output` reads the result.

        Returns:
            [rows, 1 + 2 * beam_candidate_count]: the token, then the best log-probabilities and their tokens.
        """
        is_not_finite = ~logits[:, 0].isfinite()
        self._process_logits(logits, batch)
        token_ids = self._backend.find_argmax(logits)
        if batch.random_sampling:
            token_ids.index_put_((batch.random_sampling.rows,), self._draw_tokens(logits, batch.random_sampling))
        output = token_ids.masked_fill_(is_not_finite, _NOT_FINITE)[:, None]
        if batch.beam_rows is None:
            return output
        logprobs, candidate_ids = logits.topk(batch.beam_candidate_count)
        return torch.cat([output.float(), logprobs, candidate_ids.float()], 1)  # fp32 holds any id exactly

    @staticmethod
    def _process_logits(logits: Tensor, batch: SamplingBatch) -> None:
        flat_logits = logits.view(-1)
        if batch.beam_rows is not None:  # beam search processes log-probabilities
            logits.index_put_((batch.beam_rows,), logits.index_select(0, batch.beam_rows).log_softmax(1))
        if batch.penalty_indices is not None and batch.penalties is not None:
            scores = flat_logits.index_select(0, batch.penalty_indices)
            penalized = torch.where(scores < 0, scores * batch.penalties, scores / batch.penalties)
            flat_logits.index_put_((batch.penalty_indices,), penalized)
        if batch.forced_rows is not None and batch.forced_indices is not None:
            logits.index_fill_(0, batch.forced_rows, -torch.inf)
            flat_logits.index_fill_(0, batch.forced_indices, 0)
        if batch.banned_indices is not None:
            flat_logits.index_fill_(0, batch.banned_indices, -torch.inf)

    def _draw_tokens(self, logits: Tensor, inputs: RandomSamplingInputs) -> Tensor:
        """Sample by inverting each row's cumulative distribution."""
        scores = logits.index_select(0, inputs.rows).div_(inputs.temperatures[:, None])
        if inputs.top_k is not None and inputs.top_p is not None:
            scores.masked_fill_(scores < self._find_cutoffs(scores, inputs.top_k, inputs.top_p), -torch.inf)
        # In fp64, since the rounding of a parallel fp32 sum could give a masked token a nonzero share.
        cumulative = scores.softmax(1).cumsum(1, dtype=torch.float64)
        token_ids = torch.searchsorted(cumulative, cumulative[:, -1:] * inputs.uniforms[:, None])
        return token_ids[:, 0].clamp_(max=self._vocabulary_size - 1)

    def _find_cutoffs(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
        """Return the lowest score of each row that top-k and then top-p keep."""
        ascending = self._backend.sort_rows(scores)
        top_k_cutoffs = ascending.gather(1, self._vocabulary_size - top_k[:, None])
        cumulative = ascending.masked_fill(ascending < top_k_cutoffs, -torch.inf).softmax(1).cumsum(1)
        removed_counts = (cumulative <= 1 - top_p[:, None]).sum(1, keepdim=True)
        return ascending.gather(1, removed_counts.clamp_(max=self._vocabulary_size - 1))

    @staticmethod
    def parse_output(output: np.ndarray, groups: list[SequenceGroup]) -> list[list]:
        """Return each group's argument for `SequenceGroup.append_step_output`."""
        token_ids = output[:, 0].astype(np.int64).tolist()
        step_outputs: list[list] = []
        start = 0
        for group in groups:
            if group.beam_candidate_count:
                stop = start + len(group.sequences)
                logprobs, candidate_ids = np.split(output[start:stop, 1:], 2, axis=1)
                pairs = map(zip, logprobs.tolist(), candidate_ids.astype(np.int64).tolist())
                step_outputs.append(list(map(list, pairs)))
            else:
                stop = start + 1 + len(group.sequences[0].draft_tokens)
                step_outputs.append(token_ids[start:stop])
            start = stop
        if _NOT_FINITE in token_ids[:start]:
            raise NonFiniteOutput
        return step_outputs
