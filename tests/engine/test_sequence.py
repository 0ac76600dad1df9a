"""Tests of sampling, beam search, stop conditions and streaming, against transformers' `generate`."""

import pytest
import torch
from transformers import AutoTokenizer

from finetune.engine.core import DecoderCore, create_sequence_group
from finetune.errors import InvalidInput
from finetune.schemas.inference import SamplingParams
from tests.support.generation import PROMPTS, SAMPLING_OPTIONS, build_request, generate_hf_text, generate_outputs
from tests.support.tiny_models import DECODERS, TrainedModelFixture


@pytest.fixture(scope="module", params=[*DECODERS, "byte-gpt2"])
def model_pair(request, checkpoints, tmp_path_factory):
    """A fixture, and the same weights loaded with transformers and peft."""
    fixture = TrainedModelFixture.create(checkpoints / request.param, lora_std=0.3)
    return fixture, fixture.load_hf_model(tmp_path_factory.mktemp("saved"))


@pytest.fixture(scope="module")
def byte_model(checkpoints):
    return TrainedModelFixture.create(checkpoints / "byte-gpt2", lora_std=0.3)


@pytest.mark.parametrize("options", SAMPLING_OPTIONS.values(), ids=SAMPLING_OPTIONS)
def test_generation_matches_transformers(model_pair, options):
    fixture, hf_model = model_pair
    expected = [generate_hf_text(hf_model, fixture.task, prompt, **options) for prompt in PROMPTS]
    assert any(expected)
    assert [output.text for output in generate_outputs(fixture, PROMPTS, **options)] == expected


@pytest.mark.parametrize("name", ["tiny-gpt2", "tiny-flan"])
def test_generation_with_reference_ops_matches_transformers(checkpoints, tmp_path, name):
    """CUDA uses the reference operations."""
    fixture = TrainedModelFixture.create(checkpoints / name, use_cpu_kernels=False)
    hf_model = fixture.load_hf_model(tmp_path)
    for options in ({}, {"num_beams": 3}):
        expected = [generate_hf_text(hf_model, fixture.task, prompt, **options) for prompt in PROMPTS]
        assert [output.text for output in generate_outputs(fixture, PROMPTS, **options)] == expected


@pytest.mark.parametrize("name", ["tiny-gpt2", "tiny-flan"])
def test_bf16_generation_selects_tokens_near_the_max_hf_logit(checkpoints, tmp_path, name):
    fixture = TrainedModelFixture.create(checkpoints / name, "bf16", use_cpu_kernels=False)
    hf_model = fixture.load_hf_model(tmp_path)
    model = fixture.trainable_model.build_model()
    request = build_request(fixture, model, PROMPTS, max_tokens=12, min_tokens=12)
    groups = [scheduled.item for scheduled in request.waiting]
    with torch.inference_mode():
        DecoderCore(model.backbone).run_to_completion(request)
        for group in groups:
            token_ids = torch.tensor([group.sequences[0].token_ids])
            inputs = {"input_ids": token_ids}
            if model.backbone.has_encoder:
                inputs = {"input_ids": torch.tensor([group.source]), "decoder_input_ids": token_ids}
            logits = hf_model(**inputs).logits[0, -13:-1]
            selected_logits = logits.gather(1, token_ids[0, -12:, None])[:, 0]
            # The logit of a random token is about four standard deviations below the maximum.
            assert ((logits.amax(1) - selected_logits) / logits.std(1)).max() < 0.3


def test_sampling_with_top_p_zero_is_greedy(byte_model):
    assert generate_outputs(byte_model, PROMPTS, temperature=5, top_p=0) == generate_outputs(byte_model, PROMPTS)


def test_beam_search_ranks_finished_beams_as_transformers(byte_model, tmp_path):
    hf_model = byte_model.load_hf_model(tmp_path)
    prompts = [f"prompt {index}" for index in range(6)]
    (greedy_output,) = generate_outputs(byte_model, prompts[:1])
    # Use a high-probability token as EOS, so that beams finish at different lengths.
    eos_token_id = byte_model.task.tokenizer.encode([greedy_output.text.strip("\ufffd")])[0][0]
    fixture = TrainedModelFixture.create(byte_model.base_directory, lora_std=0.3, end_token=eos_token_id)
    options = {"num_beams": 4, "max_tokens": 60}
    outputs = generate_outputs(fixture, prompts, **options)
    expected = [
        generate_hf_text(hf_model, fixture.task, prompt, eos_token_id=eos_token_id, **options) for prompt in prompts
    ]
    assert [output.text for output in outputs] == expected
    assert "stop" in {output.finish_reason for output in outputs}


def test_stop_string_ends_generation_as_transformers_and_is_excluded(checkpoints, tmp_path):
    fixture = TrainedModelFixture.create(checkpoints / "tiny-gpt2")
    stop = generate_outputs(fixture, ["Hi"])[0].text[30:36]
    tokenizer = AutoTokenizer.from_pretrained(fixture.base_directory)
    expected = generate_hf_text(
        fixture.load_hf_model(tmp_path), fixture.task, "Hi", stop_strings=[stop], tokenizer=tokenizer
    )
    (output,) = generate_outputs(fixture, ["Hi"], stop=["never", stop])
    assert (output.text, output.finish_reason) == (expected[: expected.index(stop)], "stop")
    assert output.token_count < 24


@pytest.mark.parametrize("seed", range(8))
def test_streamed_deltas_concatenate_to_the_output_text(byte_model, seed):
    options = {"temperature": 3, "seed": seed, "max_tokens": 200, "min_tokens": 200}
    full_text = generate_outputs(byte_model, ["Hi"], **options)[0].text
    assert any(ord(character) > 127 and character != "\ufffd" for character in full_text)
    for stop in (None, full_text[100:103]):
        deltas = []
        (output,) = generate_outputs(byte_model, ["Hi"], on_text=deltas.append, stop=stop, **options)
        assert "".join(deltas) == output.text == (full_text.partition(stop)[0] if stop else full_text)
        assert stop or len(deltas) > 10


def test_create_sequence_group_rejects_prompt_that_exceeds_context(checkpoints):
    fixture = TrainedModelFixture.create(checkpoints / "tiny-gpt2")
    backbone = fixture.trainable_model.backbone
    assert create_sequence_group(fixture.task, backbone, [0] * 1020, SamplingParams()).options.max_new_tokens == 4
    with pytest.raises(InvalidInput, match="1020 tokens and 20 new"):
        create_sequence_group(fixture.task, backbone, [0] * 1020, SamplingParams(max_tokens=20))
