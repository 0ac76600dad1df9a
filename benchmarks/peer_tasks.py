"""Preprocessing and prediction for each task with transformers, following its example scripts."""

from typing import Any

import torch
import transformers as hf

from benchmarks.public_datasets import Pair
from finetune.data.entities import decode_tags
from finetune.schemas import TaskName
from finetune.tasks import TASKS

_MAX_LENGTH = 512
_MAX_NEW_TOKENS = 256
_MAX_ANSWER_OFFSET = 30  # The maximum distance from an answer's first token to its last.
_PREDICTION_BATCH_SIZE = 16
_IGNORE_INDEX = -100
_PROMPT_TEMPLATES = {"generation": "{}\n=>", "summarization": "summarize: {}"}
_SEQUENCE_CLASSIFICATION = (hf.AutoModelForSequenceClassification, "SEQ_CLS", hf.DataCollatorWithPadding)
_SEQ2SEQ = (hf.AutoModelForSeq2SeqLM, "SEQ_2_SEQ_LM", hf.DataCollatorForSeq2Seq)
# (model class, peft task type, collator class)
TASK_COMPONENTS = {
    "classification": _SEQUENCE_CLASSIFICATION,
    "multilabel": _SEQUENCE_CLASSIFICATION,
    "regression": _SEQUENCE_CLASSIFICATION,
    "summarization": _SEQ2SEQ,
    "translation": _SEQ2SEQ,
    "token_classification": (hf.AutoModelForTokenClassification, "TOKEN_CLS", hf.DataCollatorForTokenClassification),
    "question_answering": (hf.AutoModelForQuestionAnswering, None, hf.DataCollatorWithPadding),
    "generation": (hf.AutoModelForCausalLM, "CAUSAL_LM", hf.DataCollatorForSeq2Seq),
}


def _collect_labels(task: TaskName, targets: list[Any]) -> list[str]:
    """Return the output names of the classifier head, or an empty list if the task has no such head."""
    match task:
        case "classification":
            return sorted(set(targets))
        case "multilabel":
            return sorted({label for labels in targets for label in labels})
        case "token_classification":
            entity_types = {label for spans in targets for _, _, label in spans}
            return ["O", *sorted(f"{prefix}-{label}" for label in entity_types for prefix in "BI")]
        case "regression":
            return ["value"]
    return []


def _get_word_spans(encoding: Any) -> list[tuple[int, Any]]:
    """Return the index of the first token and the character span of each word."""
    word_ids = encoding.word_ids()
    return [
        (token_index, encoding.word_to_chars(word_id))
        for token_index, word_id in enumerate(word_ids)
        if word_id is not None and word_id != word_ids[token_index - 1]
    ]


def _get_bio_tag(word_start: int, spans: list) -> str:
    for start, end, label in spans:
        if start <= word_start < end:
            return f"B-{label}" if word_start == start else f"I-{label}"
    return "O"


def _decode_answer(passage: str, encoding: Any, start_logits: torch.Tensor, end_logits: torch.Tensor) -> str:
    """Return the span of `passage` with the highest sum of start and end logits."""
    token_indices = torch.tensor([index for index, segment in enumerate(encoding.sequence_ids()) if segment == 1])
    scores = start_logits[token_indices, None] + end_logits[None, token_indices]
    is_valid = torch.ones_like(scores, dtype=torch.bool).triu().tril(_MAX_ANSWER_OFFSET)
    start, end = divmod(int(scores.where(is_valid, -torch.inf).argmax()), len(token_indices))
    first_token, last_token = token_indices[[start, end]].tolist()
    return passage[encoding.token_to_chars(first_token).start : encoding.token_to_chars(last_token).end]


class PeerTask:
    """Encodes examples for transformers' Trainer, and decodes the predictions of the trained model."""

    def __init__(self, task: TaskName, model_id: str, pairs: list[Pair]) -> None:
        self.task = task
        self.tokenizer = hf.AutoTokenizer.from_pretrained(model_id)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.labels = _collect_labels(task, [target for _, target in pairs])

    def _encode_chat(self, messages: list[dict]) -> dict[str, list[int]]:
        """Encode a conversation, with labels only on the content of assistant messages."""
        input_ids = []
        labels = []
        for index, message in enumerate(messages):
            is_assistant = message["role"] == "assistant"
            separator = "\n" if index else ""
            terminator = self.tokenizer.eos_token if is_assistant else ""
            header_ids = self.tokenizer(f"{separator}{message['role'].title()}:").input_ids
            content_ids = self.tokenizer(f" {message['content']}{terminator}").input_ids if message["content"] else []
            input_ids += header_ids + content_ids
            labels += [_IGNORE_INDEX] * len(header_ids)
            labels += content_ids if is_assistant else [_IGNORE_INDEX] * len(content_ids)
        return {"input_ids": input_ids, "labels": labels}

    def _encode_input(self, source: Any) -> Any:
        if isinstance(source, list):
            return {"input_ids": self._encode_chat([*source, {"role": "assistant", "content": ""}])["input_ids"]}
        texts = source if isinstance(source, tuple) else [_PROMPT_TEMPLATES.get(self.task, "{}").format(source)]
        return self.tokenizer(*texts, truncation=True, max_length=_MAX_LENGTH)

    def encode_example(self, source: Any, target: Any) -> dict[str, Any]:
        """Return the model inputs and the labels of one training pair."""
        if isinstance(source, list):
            return self._encode_chat([*source, {"role": "assistant", "content": target}])
        encoding = self._encode_input(source)
        if self.task == "generation":
            completion_ids = [*self.tokenizer(f" {target}").input_ids, self.tokenizer.eos_token_id]
            return {
                "input_ids": encoding.input_ids + completion_ids,
                "labels": [_IGNORE_INDEX] * len(encoding.input_ids) + completion_ids,
            }
        if self.task == "question_answering":
            answer_start = source[1].index(target)
            return {
                **encoding,
                "start_positions": encoding.char_to_token(answer_start, sequence_index=1),
                "end_positions": encoding.char_to_token(answer_start + len(target) - 1, sequence_index=1),
            }
        return {**encoding, "labels": self._encode_target(encoding, target)}

    def _encode_target(self, encoding: Any, target: Any) -> Any:
        if TASKS[self.task].is_generative:
            return self.tokenizer(target, truncation=True, max_length=_MAX_NEW_TOKENS).input_ids
        if self.task == "classification":
            return self.labels.index(target)
        if self.task == "multilabel":
            return [float(label in target) for label in self.labels]
        if self.task == "token_classification":
            tag_ids = [_IGNORE_INDEX] * len(encoding.input_ids)
            for token_index, word_span in _get_word_spans(encoding):
                tag_ids[token_index] = self.labels.index(_get_bio_tag(word_span.start, target))
            return tag_ids
        return target

    def compute_initial_bias(self, examples: list[dict[str, Any]]) -> torch.Tensor | None:
        """Return a classifier bias that predicts the target prior, or None to keep the default.

        With a zero bias, MiniLM collapses to predicting the prior for every input.
        """
        if self.task == "regression":
            return torch.tensor([example["labels"] for example in examples]).mean(0, keepdim=True)
        if self.task == "multilabel":
            return torch.tensor([example["labels"] for example in examples]).mean(0).logit()
        if self.task == "token_classification":
            tag_ids = torch.tensor([tag for example in examples for tag in example["labels"] if tag != _IGNORE_INDEX])
            return ((tag_ids.bincount(minlength=len(self.labels)) + 1) / len(tag_ids)).log()
        return None

    def _decode_prediction(self, source: Any, encoding: Any, output: Any, batch_index: int) -> Any:
        if self.task == "question_answering":
            return _decode_answer(source[1], encoding, output.start_logits[batch_index], output.end_logits[batch_index])
        logits = output.logits[batch_index]
        if self.task == "token_classification":
            word_spans = _get_word_spans(encoding)
            entities = decode_tags([self.labels[logits[token_index].argmax()] for token_index, _ in word_spans])
            return [[word_spans[start][1].start, word_spans[stop - 1][1].end, label] for start, stop, label in entities]
        if self.task == "multilabel":
            return [label for label, logit in zip(self.labels, logits, strict=True) if logit > 0]
        return logits.item() if self.task == "regression" else self.labels[logits.argmax()]

    def _generate_texts(self, model: Any, batch: Any) -> list[str]:
        output_ids = model.generate(**batch, max_new_tokens=_MAX_NEW_TOKENS, do_sample=False, use_cache=True)
        if self.task == "generation":
            output_ids = output_ids[:, batch.input_ids.shape[1] :]
        return [text.strip() for text in self.tokenizer.batch_decode(output_ids, skip_special_tokens=True)]

    @torch.inference_mode()
    def predict_all(self, model: Any, sources: list[Any]) -> list[Any]:
        """Return the prediction for each of `sources`, computed in batches sorted by length."""
        self.tokenizer.padding_side = "left" if self.task == "generation" else "right"
        encodings = [self._encode_input(source) for source in sources]
        sorted_indices = sorted(range(len(sources)), key=lambda index: len(encodings[index]["input_ids"]))
        predictions: dict[int, Any] = {}
        for start in range(0, len(sorted_indices), _PREDICTION_BATCH_SIZE):
            indices = sorted_indices[start : start + _PREDICTION_BATCH_SIZE]
            features = [dict(encodings[index]) for index in indices]
            batch = self.tokenizer.pad(features, return_tensors="pt").to(model.device)
            if TASKS[self.task].is_generative:
                predictions.update(zip(indices, self._generate_texts(model, batch), strict=True))
            else:
                output = model(**batch)
                for batch_index, index in enumerate(indices):
                    predictions[index] = self._decode_prediction(sources[index], encodings[index], output, batch_index)
        return [predictions[index] for index in range(len(sources))]
