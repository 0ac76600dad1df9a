"""Generate text with the engine, and with transformers' `generate` as the reference."""

import random
from unittest.mock import patch

import torch

from finetune.data.examples import Input
from finetune.engine.core import DecoderCore, create_sequence_group
from finetune.engine.request import EngineRequest
from finetune.schemas.inference import SamplingParams

PROMPTS = ["Hi", "one two three one two three one two", "The tea is cold and nobody came to the counter. " * 3]
SAMPLING_OPTIONS = {
    "greedy": {},
    "penalties": {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2, "min_tokens": 12},
    "sampled": {"temperature": 0.8, "seed": 7},
    "nucleus": {"temperature": 1.3, "top_p": 0.7, "top_k": 40, "seed": 3, "repetition_penalty": 1.2},
    "beams": {"num_beams": 4},
    "beams with penalties": {"num_beams": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3, "min_tokens": 4},
}


def build_request(fixture, model, prompts, on_text=None, **options):
    """Build an engine request with one sequence group for each prompt. `options` are fields of `SamplingParams`."""
    sampling_params = SamplingParams(**{"max_tokens": 24} | options)
    rows = fixture.task.encode_inputs([Input(prompt) for prompt in prompts])
    groups = [create_sequence_group(fixture.task, model.backbone, row.source, sampling_params, on_text) for row in rows]
    return EngineRequest(model, groups)


@torch.inference_mode()
def generate_outputs(fixture, prompts, **options):
    """Return the engine's `CompletionOutput` for each prompt."""
    model = fixture.trainable_model.build_model()
    return DecoderCore(model.backbone).run_to_completion(build_request(fixture, model, prompts, **options))


def seed_hf_sampling(seed):
    """Return a context in which `generate` samples from its own distributions with the engine's random numbers."""
    generator = random.Random(seed)

    def sample_inverse_cdf(probabilities, num_samples):
        cumulative = probabilities.double().cumsum(1)
        return torch.searchsorted(cumulative, cumulative[:, -1:] * (1 - generator.random()))

    return patch("torch.multinomial", sample_inverse_cdf)


def generate_hf_text(hf_model, task, prompt, max_tokens=24, min_tokens=0, temperature=0, seed=0, top_k=None, **options):
    """Return the text that `hf_model.generate` gives for `prompt`, with options named as in `SamplingParams`."""
    input_ids = torch.tensor([task.encode_inputs([Input(prompt)])[0].source])
    if temperature:
        options |= {"do_sample": True, "temperature": temperature, "top_k": top_k or 0}
    prompt_length = input_ids.shape[1]
    if hf_model.config.is_encoder_decoder:
        start_ids = [2, 0] if hf_model.config.model_type == "bart" else [0]
        options["decoder_input_ids"] = torch.tensor([start_ids])
        prompt_length = len(start_ids)
    with seed_hf_sampling(seed):
        output_ids = hf_model.generate(
            input_ids=input_ids, max_new_tokens=max_tokens, min_new_tokens=min_tokens, **options
        )
    return task.decode_output(output_ids[0, prompt_length:].tolist())
