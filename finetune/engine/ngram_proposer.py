"""Proposes draft tokens for speculative decoding. The model verifies them, so the output does not change."""

from finetune.tasks.ngram_table import MAX_CONTEXT_LENGTH, NgramTable


class NgramProposer:
    """Looks up the last tokens in the input, the output and the training targets, which tuned models often repeat."""

    def __init__(self, source: list[int], training_table: NgramTable) -> None:
        self._training_table = training_table
        self._context_table: NgramTable = {}
        self._index_tokens(source, 0)
        self._indexed_length = 0

    def _index_tokens(self, token_ids: list[int], start: int) -> None:
        for index in range(start, len(token_ids)):
            for size in range(1, min(MAX_CONTEXT_LENGTH, index) + 1):
                self._context_table[tuple(token_ids[index - size : index])] = token_ids[index]

    def propose_tokens(self, token_ids: list[int], prompt_length: int, max_count: int) -> list[int]:
        self._index_tokens(token_ids, max(self._indexed_length, prompt_length))
        self._indexed_length = len(token_ids)
        context = tuple(token_ids[-MAX_CONTEXT_LENGTH:])
        draft_tokens: list[int] = []
        while len(draft_tokens) < max_count:
            token_id = self._find_next_token(context)
            if token_id is None:
                break
            draft_tokens.append(token_id)
            context = (*context, token_id)[-MAX_CONTEXT_LENGTH:]
        return draft_tokens

    def _find_next_token(self, context: tuple[int, ...]) -> int | None:
        """Return the token that followed the longest suffix of `context`."""
        for start in range(len(context)):
            for table in (self._context_table, self._training_table):
                if context[start:] in table:
                    return table[context[start:]]
        return None
