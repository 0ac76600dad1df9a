"""Tests of continuous batching, speculative decoding and error isolation in the engine core."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from finetune.data.examples import Input
from finetune.engine.core import DecoderCore, EncoderCore
from finetune.engine.request import EngineRequest
from finetune.models.base import AdaptedModel
from finetune.models.batches import Window
from tests.support.generation import PROMPTS, SAMPLING_OPTIONS, build_request, generate_outputs
from tests.support.tiny_models import TrainedModelFixture


@pytest.fixture(scope="module")
def byte_model(checkpoints):
    return TrainedModelFixture.create(checkpoints / "byte-gpt2", lora_std=0.3)


@torch.inference_mode()
def run_steps(core, until=lambda: False):
    """Step `core` until it is idle or `until()` is true, and return the step count."""
    step_count = 0
    while core.has_work and not until():
        core.step()
        step_count += 1
    return step_count


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("name", ["tiny-gpt2", "tiny-flan"])
@pytest.mark.parametrize("options", [{}, SAMPLING_OPTIONS["sampled"]])
def test_speculative_decoding_gives_same_output_in_fewer_steps(checkpoints, name, precision, options):
    fixture = TrainedModelFixture.create(checkpoints / name, precision)
    model = fixture.trainable_model.build_model()
    results = []
    for max_speculative_tokens in (0, 8):
        core = DecoderCore(model.backbone)
        core.scheduler.limits = replace(core.scheduler.limits, max_speculative_tokens=max_speculative_tokens)
        request = build_request(fixture, model, ["Hi"], **options)
        group = request.waiting[0].item
        core.add_request(request)
        results.append((run_steps(core), request.future.result()))
        # The second run drafts from the n-grams of the first run's output.
        token_ids = group.sequences[0].token_ids
        fixture.task.ngram_table = {
            tuple(token_ids[index - 3 : index]): token_ids[index] for index in range(3, len(token_ids))
        }
    (baseline_step_count, expected), (speculative_step_count, outputs) = results
    assert outputs == expected
    assert speculative_step_count < baseline_step_count


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("name", ["tiny-gpt2", "tiny-flan"])
@torch.inference_mode()
def test_decoder_core_batches_different_adapters_without_changing_outputs(checkpoints, name, precision):
    with torch.inference_mode(False):
        fixture = TrainedModelFixture.create(checkpoints / name, precision)
    first_model = fixture.trainable_model.build_model()
    models = [
        first_model,
        fixture.build_random_model(2),
        fixture.build_random_model(16),
        AdaptedModel(first_model.backbone),
    ]
    core = DecoderCore(first_model.backbone)
    cases = [(model, options) for options in SAMPLING_OPTIONS.values() for model in models]
    expected = [
        core.run_to_completion(build_request(fixture, model, PROMPTS[:2], **options)) for model, options in cases
    ]
    requests = [build_request(fixture, model, PROMPTS[:2], **options) for model, options in cases]
    for request in requests:  # Each request joins the running batch at a different step.
        core.add_request(request)
        core.step()
    run_steps(core)
    assert [request.future.result() for request in requests] == expected
    assert len({outputs[0].text for outputs in expected[:4]}) == 4


def test_decoder_core_admits_short_request_beside_long_one_and_drops_cancelled(byte_model):
    model = byte_model.trainable_model.build_model()
    core = DecoderCore(model.backbone)
    long_request = build_request(byte_model, model, ["Hi"] * 200, max_tokens=900, min_tokens=900)
    core.add_request(long_request)
    run_steps(core, until=lambda: long_request.running_count)
    short_request = build_request(byte_model, model, ["Hi"], max_tokens=3)
    core.add_request(short_request)
    assert run_steps(core, until=short_request.future.done) <= 3
    long_request.future.cancel()
    assert run_steps(core) == 1


def test_decoder_core_isolates_failing_requests(byte_model):
    model = byte_model.trainable_model.build_model()
    core = DecoderCore(model.backbone)
    nan_model = byte_model.build_random_model(2)
    nan_model.adapter.layers[0].lora_b.fill_(torch.nan)
    requests = [build_request(byte_model, request_model, ["Hi"]) for request_model in (model, model, nan_model, model)]
    requests[1].waiting[0].item.sequences[0].token_ids[0] = 10**6
    for request in requests:
        core.add_request(request)
    run_steps(core)
    assert isinstance(requests[1].future.exception(), IndexError)
    assert "not finite" in str(requests[2].future.exception())
    assert requests[0].future.result() == requests[3].future.result() == generate_outputs(byte_model, ["Hi"])


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_encoder_core_batches_different_ranks_and_heads_and_isolates_failures(checkpoints, precision):
    fixture = TrainedModelFixture.create(checkpoints / "tiny-bert", precision)
    with torch.inference_mode():
        first_model = fixture.trainable_model.build_model()
        models = [
            first_model,
            fixture.build_random_model(2, label_count=2),
            fixture.build_random_model(16, label_count=5),
        ]
        core = EncoderCore(first_model.backbone)
        windows = [Window(row.source) for row in fixture.task.encode_inputs([Input("fine"), Input("!!!" * 30)])]
        unbatched_logits = [
            [core.run_to_completion(EngineRequest(model, [window]))[0] for window in windows] for model in models
        ]
    for invalid_requests in ([], [EngineRequest(first_model, [Window([10**6])])]):
        requests = [EngineRequest(model, windows) for model in models]
        for request in (*invalid_requests, *requests):
            core.add_request(request)
        assert run_steps(core) == 1
        assert all(isinstance(request.future.exception(), IndexError) for request in invalid_requests)
        for request, expected, label_count in zip(requests, unbatched_logits, (3, 2, 5), strict=True):
            assert [logits.size for logits in request.future.result()] == [label_count] * 2
            assert_close(request.future.result(), expected, atol=1e-5, rtol=0)
