"""Causal language modeling on prompt-completion pairs, conversations or plain text."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from finetune.data.dataset import ExampleDataset
from finetune.data.examples import Example, Input, Turn, clean_text, normalize_newlines
from finetune.errors import InvalidInput
from finetune.models.base import Backbone
from finetune.models.chat_template import ChatEncoder, build_default_format, read_chat_format
from finetune.models.tokenizer import TextTokenizer
from finetune.schemas.jobs import JobPlan
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks.generative import GenerativeTask
from finetune.tasks.loss_mask import mask_tokens
from finetune.tasks.ngram_table import NgramTable
from finetune.tasks.windowing import EncodedExample


class GenerationTask(GenerativeTask):
    """Continues a prompt with a decoder-only model."""

    suffix = "\n=>"

    def __init__(self, spec: TaskSpec, tokenizer: TextTokenizer, ngram_table: NgramTable | None = None) -> None:
        super().__init__(spec, tokenizer, ngram_table)
        self._chat_format = spec.chat if spec.is_chat else None
        self._chat_encoder = ChatEncoder(self._chat_format, tokenizer) if self._chat_format else None

    @classmethod
    def apply_base_settings(cls, spec: TaskSpec, config: Any, hf_tokenizer: Any) -> TaskSpec:
        spec = super().apply_base_settings(spec, config, hf_tokenizer)
        chat_format = read_chat_format(hf_tokenizer)
        return spec.replace(
            is_chat=chat_format is not None,
            chat=chat_format or build_default_format(hf_tokenizer),
            keeps_whitespace=True,
        )

    @classmethod
    def build_spec(
        cls, base_spec: TaskSpec, family: type[Backbone], plan: JobPlan, dataset: ExampleDataset
    ) -> TaskSpec:
        spec = super().build_spec(base_spec, family, plan, dataset)
        has_targets = dataset.columns.target is not None
        is_chat = dataset.is_chat or (spec.is_chat and has_targets)
        system_prompts = dataset.statistics.system_prompts
        return spec.replace(
            is_chat=is_chat,
            suffix=cls.suffix if has_targets and not is_chat else "",
            system_prompt=next(iter(system_prompts)) if len(system_prompts) == 1 else None,
        )

    @property
    def has_prompts(self) -> bool:
        return bool(self.spec.suffix) or self.spec.is_chat

    @property
    def end_token_ids(self) -> list[int]:
        if self._chat_format and self._chat_format.end_token is not None:
            return [self._chat_format.end_token]
        return super().end_token_ids

    def encode_inputs(self, items: Sequence[Input], use_windows: bool = True) -> list[EncodedExample]:
        """Tokenize prompts.

        Unless `use_windows`, a prompt is truncated on the left, to reserve a quarter of `max_length` for generation.
        """
        if self.spec.is_chat:
            prompts = [self._encode_chat_prompt(self._add_system_prompt(self._get_turns(item))) for item in items]
        else:
            texts = [item.text for item in items]
            if self.has_prompts:
                texts = [self._normalize_text(text) + self.spec.suffix for text in texts]
            prompts = [self.tokenizer.prefix_ids + token_ids for token_ids in self.tokenizer.encode(texts)]
        if use_windows:
            return [EncodedExample(prompt or self.end_token_ids, []) for prompt in prompts]
        limit = self.spec.max_length * 3 // 4
        return [
            EncodedExample(prompt[-limit:] or self.end_token_ids, [], truncated=len(prompt) > limit)
            for prompt in prompts
        ]

    def encode_examples(self, examples: Sequence[Example]) -> list[list[EncodedExample] | str]:
        if self.spec.is_chat:
            return [self._encode_conversation(example) for example in examples]
        prompts = [row.source for row in self.encode_inputs([example.input for example in examples])]
        if not self.has_prompts:
            return [self._split_plain_text(prompt + self.end_token_ids) for prompt in prompts]
        return [
            [self._truncate_pair(prompt, self._encode_completion(example.target))]
            for prompt, example in zip(prompts, examples, strict=True)
        ]

    @property
    def is_continuation(self) -> bool:
        return self.spec.keeps_whitespace or not self.has_prompts

    def trim_output(self, text: str) -> str:
        if not self.is_continuation:
            return text if self.spec.chat_joints else text.removeprefix(" ")
        if self._chat_format:
            return text.removeprefix(self._chat_format.reply_prefix).removesuffix(self._chat_format.reply_suffix)
        return text.removeprefix(" ") if self.has_prompts else text

    def _normalize_text(self, text: str) -> str:
        return normalize_newlines(text) if self.spec.keeps_whitespace else clean_text(text)

    def _get_turns(self, item: Input) -> list[Turn]:
        turns = item.turns or (Turn("user", item.text),)
        return [turn._replace(content=self._normalize_text(turn.content)) for turn in turns]

    def _add_system_prompt(self, turns: list[Turn]) -> list[Turn]:
        if self.spec.system_prompt is None or turns[0].role == "system":
            return turns
        return [Turn("system", self.spec.system_prompt), *turns]

    def _encode_chat_prompt(self, turns: Sequence[Turn]) -> list[int]:
        return self._chat_encoder.encode_prompt(turns) if self._chat_encoder else self._encode_legacy_prompt(turns)

    def _encode_legacy_prompt(self, turns: Sequence[Turn]) -> list[int]:
        """Encode role headers and contents separately, which is how versions stored by release 0.3.0 were trained."""
        roles = [*(turn.role for turn in turns), "assistant"]
        delimiters = self.spec.chat_joints
        headers = []
        if delimiters:
            for previous_role, role in pairwise(["start", *roles]):
                # A role order that the chat template forbids has no delimiter of its own.
                fallback = delimiters["user>assistant" if role == "assistant" else "assistant>user"]
                headers.append(delimiters.get(f"{previous_role}>{role}", fallback))
            contents = self.tokenizer.encode([turn.content for turn in turns])
        else:
            headers = self.tokenizer.encode([f"{roles[0].title()}:", *(f"\n{role.title()}:" for role in roles[1:])])
            headers[0] = self.tokenizer.prefix_ids + headers[0]
            contents = self.tokenizer.encode([f" {turn.content}" for turn in turns])
        token_ids = []
        for turn, header, content in zip(turns, headers[:-1], contents, strict=True):
            token_ids += header + content
            if turn.role == "assistant":
                token_ids += self.end_token_ids
        return token_ids + headers[-1]

    def _encode_completion(self, text: str) -> list[int]:
        if self._chat_encoder:
            return self._chat_encoder.encode_reply(text) + self.end_token_ids
        # GPT-2's tokens include their leading space, so the space belongs to the completion.
        return self.tokenizer.encode_continuation(f" {text}") + self.end_token_ids

    def _encode_conversation(self, example: Example) -> list[EncodedExample] | str:
        """Pair each supervised reply with the prompt that serving would build for it.

        Consecutive replies share a row while that row is a prefix of the next prompt and the result fits in
        `max_length`. The prompt tokens between them are masked from the loss.
        """
        turns = self._get_turns(example.input)
        if not example.input.turns:
            turns.append(Turn("assistant", example.target, is_supervised=True))
        rows: list[EncodedExample] = []
        previous_ids: list[int] = []
        for index, turn in enumerate(turns):
            if not turn.is_supervised:
                continue
            try:
                prompt = self._encode_chat_prompt(turns[:index]) or self.end_token_ids
            except InvalidInput as error:
                return str(error)
            reply = self._encode_completion(turn.content)
            extends_previous = prompt[: len(previous_ids)] == previous_ids
            if rows and extends_previous and len(prompt) + len(reply) <= self.spec.max_length:
                rows[-1].target.extend(mask_tokens(prompt[len(previous_ids) :]) + reply)
            else:
                rows.append(self._truncate_pair(prompt, reply))
            previous_ids = prompt + reply
        return [rows[0]._replace(truncated=any(row.truncated for row in rows)), *rows[1:]]

    def _split_plain_text(self, token_ids: list[int]) -> list[EncodedExample]:
        """Split a document into rows of up to `max_length` tokens. A row's source is the token before its target."""
        stride = self.spec.max_length - 1
        return [
            EncodedExample([token_ids[start]], token_ids[start + 1 : start + 1 + stride])
            for start in range(0, len(token_ids) - 1, stride)
        ]

    def _truncate_pair(self, prompt: list[int], completion: list[int]) -> EncodedExample:
        """Truncate the prompt on the left and the completion on the right, so that they fit in `max_length`.

        Each is allotted half of `max_length`, plus whatever the other does not use.
        """
        max_length = self.spec.max_length
        target = completion[: max(max_length // 2, max_length - len(prompt))]
        source = prompt[len(target) - max_length :]
        return EncodedExample(source, target, truncated=len(prompt) + len(completion) > max_length)
