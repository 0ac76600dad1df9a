"""The tokens that a sequence may generate next, by the rules of transformers' logits processors."""

from finetune.engine.sampling_options import SamplingOptions


def _list_repeating_tokens(token_ids: list[int], ngram_size: int) -> list[int]:
    """Return the tokens that would complete an n-gram that `token_ids` already contains."""
    if ngram_size == 1:
        return token_ids
    prefix = token_ids[1 - ngram_size :]
    last_token = token_ids[-1]
    return [
        token_ids[index + 1]
        for index in range(ngram_size - 2, len(token_ids) - 1)
        if token_ids[index] == last_token and token_ids[index + 2 - ngram_size : index + 1] == prefix
    ]


class TokenConstraints:
    """Evaluated on the host before each step. `token_ids` is the prompt followed by the generated tokens."""

    def __init__(self, options: SamplingOptions, prompt_length: int, stop_tokens: list[int]) -> None:
        self._options = options
        self._stop_tokens = stop_tokens
        self._min_length = prompt_length + (options.min_new_tokens or 0)
        self._max_length = prompt_length + options.max_new_tokens
        # As in transformers, a stop token alone is never a bad word.
        self._bad_words = [ids for ids in options.bad_words_ids or () if ids[1:] or set(ids) - set(stop_tokens)]
        self.is_active = bool(
            options.no_repeat_ngram_size
            or options.min_new_tokens
            or options.suppress_tokens
            or self._bad_words
            or options.forced_bos_token_id is not None
            or options.forced_eos_token_id is not None
        )

    def list_forced_tokens(self, token_ids: list[int]) -> list[int]:
        """Return the only tokens that may follow, or an empty list if the choice is not forced."""
        forced_eos = self._options.forced_eos_token_id
        if forced_eos is not None and len(token_ids) == self._max_length - 1:
            return [forced_eos] if isinstance(forced_eos, int) else forced_eos
        forced_bos = self._options.forced_bos_token_id
        return [forced_bos] if forced_bos is not None and len(token_ids) == 1 else []

    def list_banned_tokens(self, token_ids: list[int], is_forced: bool) -> list[int]:
        """Return the tokens that may not follow. Forcing overrides every rule except `suppress_tokens`."""
        banned = list(self._options.suppress_tokens or ())
        if is_forced:
            return banned
        if len(token_ids) < self._min_length:
            banned += self._stop_tokens
        if self._options.no_repeat_ngram_size:
            banned += _list_repeating_tokens(token_ids, self._options.no_repeat_ngram_size)
        for *prefix, token in self._bad_words:
            if len(prefix) < len(token_ids) and token_ids[len(token_ids) - len(prefix) :] == prefix:
                banned.append(token)
        return banned
