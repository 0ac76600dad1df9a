"""Parity checks between an imported model and transformers, both starting from the same raw text."""

from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor

from finetune.data.examples import Input
from finetune.errors import InvalidInput
from finetune.models.base import AdaptedModel, Decoder
from finetune.models.wordpiece import isolate_unknown_characters
from finetune.ops.device import select_compute
from finetune.registry.artifact import Artifact
from finetune.schemas.inference import PredictRequest
from finetune.tasks.encoder import EncoderTask
from finetune.tasks.generative import GenerativeTask

_PROBE = Input("Ada Lovelace wrote from London that the engine was a fine thing.", "Who wrote it, and from where?")
_PROBE_MAX_LENGTH = 512
_PROBE_NEW_TOKENS = 8


def _require_equal(is_equal: bool, output_name: str) -> None:
    if not is_equal:
        message = f"The converted model's {output_name} differ from those in transformers, so it is not imported."
        raise InvalidInput(message, "source")


def _require_close(actual: Tensor, expected: Tensor, output_name: str) -> None:
    _require_equal(torch.allclose(actual.flatten().cpu(), expected.flatten(), rtol=1e-3, atol=5e-3), output_name)


def _verify_encoder(task: EncoderTask, model: AdaptedModel, reference_model: Any, hf_tokenizer: Any) -> None:
    spec = task.spec
    item = _PROBE if spec.pair_column is not None else Input(_PROBE.text)
    (encoded,) = task.encode_inputs([item], use_windows=False)
    inputs = hf_tokenizer(item.text, item.pair, return_tensors="pt")
    _require_equal(encoded.source == inputs.input_ids[0].tolist(), "token ids")
    logits = task.compute_head_outputs(model, [encoded])
    if task.is_token_level:
        assert task.head_spec
        names = task.head_spec.output_names
        label_indexes = [names.index(name) for name in reference_model.config.id2label.values()]
        _require_close(logits[:, label_indexes], torch.stack(reference_model(**inputs).to_tuple(), -1), "logits")
        return
    prediction = task.build_prediction(item, encoded, logits[0].numpy(), PredictRequest(model="probe", input=item.text))
    scores = prediction.get("scores") or {"value": spec.apply_value_function(prediction["value"])}
    pipeline = transformers.pipeline(
        "text-classification", model=reference_model, tokenizer=hf_tokenizer, device="cpu", top_k=None
    )
    (expected,) = pipeline([{"text": item.text, "text_pair": item.pair}])
    actual = torch.tensor([scores[label_score["label"]] for label_score in expected])
    _require_close(actual, torch.tensor([label_score["score"] for label_score in expected]), "scores")


def _verify_decoder(task: GenerativeTask, model: AdaptedModel, reference_model: Any, hf_tokenizer: Any) -> None:
    backbone = model.backbone
    assert isinstance(backbone, Decoder)
    if task.spec.is_chat:
        messages = [{"role": "user", "content": _PROBE.text}]
        inputs = hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = hf_tokenizer(f"{task.spec.prefix.strip()} {_PROBE.text}".lstrip(), return_tensors="pt")
    (encoded,) = task.encode_inputs([Input(_PROBE.text)])
    _require_equal(encoded.source == inputs.input_ids[0].tolist(), "token ids")
    output = reference_model.generate(
        inputs.input_ids,
        attention_mask=torch.ones_like(inputs.input_ids),
        max_new_tokens=_PROBE_NEW_TOKENS,
        do_sample=False,
        num_beams=1,
        output_logits=True,
        return_dict_in_generate=True,
    )
    sequence = output.sequences[0].tolist()
    prompt = task.build_prompt(backbone, encoded.source)
    _require_equal(sequence[: len(prompt)] == prompt, "decoder start tokens")
    # Compare teacher-forced logits, because a tie in the argmax could make the generated texts differ.
    generated = sequence[len(prompt) :]
    hidden_states = backbone.compute_target_states([encoded.source], [generated], model.adapter, [prompt])
    _require_close(backbone.compute_logits(hidden_states), torch.cat(output.logits[-len(generated) :]), "logits")


def verify_parity(artifact: Artifact, reference_model: Any, hf_tokenizer: Any) -> None:
    """Raise `InvalidInput` unless `artifact` matches `reference_model`, the source loaded with transformers."""
    assert artifact.spec
    # transformers does not implement an export's custom prompt format, so the probe disables it.
    has_template = artifact.spec.is_chat and artifact.spec.chat is not None
    overrides = {
        "suffix": "",
        "system_prompt": None,
        "passage_is_first": False,
        "is_chat": has_template,
        "max_length": _PROBE_MAX_LENGTH,
    }
    artifact = replace(artifact, spec=artifact.spec.replace(**overrides))
    isolate_unknown_characters(hf_tokenizer.backend_tokenizer)
    task = artifact.load_task()
    model = artifact.load_model(artifact.load_backbone(select_compute("fp32"), task.tokenizer))
    if isinstance(task, EncoderTask):
        _verify_encoder(task, model, reference_model, hf_tokenizer)
    else:
        assert isinstance(task, GenerativeTask)
        _verify_decoder(task, model, reference_model, hf_tokenizer)
