"""Tests of serving on the static backend, with its steps recorded and replayed as CUDA graphs are."""

import random

import pytest
import torch
from prometheus_client import REGISTRY
from torch.testing import assert_close

from finetune.engine.core import DecoderCore, EncoderCore
from finetune.engine.request import EngineRequest
from finetune.models.base import AdaptedModel
from finetune.models.batches import Window
from finetune.ops.compute import GPU_LIMITS
from tests.support.generation import PROMPTS, SAMPLING_OPTIONS, build_request
from tests.support.replay import FailingGraph, ReplayGraph, StaleGraph
from tests.support.tiny_models import TrainedModelFixture

GRAPH_OPTIONS = {"graph_type": ReplayGraph, "limits": GPU_LIMITS}


@torch.no_grad()
def create_models(directory, ranks, label_counts=None, **options):
    """Return a fixture and a model of each rank. Their weights do not depend on the backend."""
    fixture = TrainedModelFixture.create(directory, **options)
    return fixture, list(map(fixture.build_random_model, ranks, label_counts or [None] * len(ranks)))


def run_requests(core, requests, steps_between=0):
    for request in requests:
        core.add_request(request)
        for _ in range(steps_between):
            core.step()
    while core.has_work:
        core.step()
    return [request.future.exception() or request.future.result() for request in requests]


def generate_with_staggered_requests(directory, option_sets, **options):
    fixture, models = create_models(directory, [2, 16, 5], **options)
    models.append(AdaptedModel(models[0].backbone))
    requests = [
        build_request(fixture, model, PROMPTS[index % 2 :], **sampling_options | {"max_tokens": 14 + 3 * index})
        for sampling_options in option_sets
        for index, model in enumerate(models)
    ]
    core = DecoderCore(models[0].backbone)
    return run_requests(core, requests, steps_between=2), core


@pytest.mark.parametrize("name", ["byte-gpt2", "tiny-llama", "tiny-flan", "tiny-bart"])
def test_replayed_decoding_matches_cpu_backend_as_requests_join_and_leave(checkpoints, name):
    option_sets = [SAMPLING_OPTIONS[key] for key in ("greedy", "nucleus", "beams with penalties")]
    expected, _ = generate_with_staggered_requests(checkpoints / name, option_sets)
    actual, core = generate_with_staggered_requests(checkpoints / name, option_sets, **GRAPH_OPTIONS)
    assert core.runner.step_runner.fallback_reason is None
    assert core.runner.step_runner.replay_count > 5
    assert actual == expected
    assert core.scheduler.block_manager.reserved_count == 0


@pytest.mark.parametrize("name", ["tiny-bert", "tiny-modernbert"])
def test_replayed_encoder_matches_cpu_backend_over_more_adapters_than_the_stack_holds(checkpoints, name):
    results = []
    for options in ({}, GRAPH_OPTIONS):
        _, models = create_models(checkpoints / name, [3, 16, 8, 200, 256, 100], [2, 3, 5, 2, 4, 3], **options)
        core = EncoderCore(models[0].backbone)
        generator = random.Random(0)
        outputs = []
        for model_count in [2] * 8 + [3] * 8 + [6] * 6 + [1] * 4:
            requests = []
            for model in models[:model_count]:
                token_ids = generator.choices(range(999, 2000), k=generator.randrange(25, 33))
                windows = [Window(token_ids, pair_start=4), Window(token_ids[:5], 5)]
                requests.append(EngineRequest(model, windows))
            outputs += run_requests(core, requests)
        results.append(outputs)
    assert core.runner.step_runner.fallback_reason is None
    assert core.runner.step_runner.replay_count > 8
    assert_close(results[1], results[0], atol=5e-3, rtol=1e-3)


@pytest.mark.parametrize(("graph_type", "cause"), [(FailingGraph, "capturing a graph failed"), (StaleGraph, "differs")])
def test_serving_falls_back_and_reports_when_a_graph_fails(checkpoints, caplog, graph_type, cause):
    expected, _ = generate_with_staggered_requests(checkpoints / "byte-gpt2", [{}])
    actual, core = generate_with_staggered_requests(checkpoints / "byte-gpt2", [{}], graph_type=graph_type)
    assert actual == expected
    assert core.runner.step_runner.replay_count == 0
    assert cause in caplog.text
    assert REGISTRY.get_sample_value("finetune_cuda_graph_fallbacks") >= 1


@pytest.mark.parametrize("value", [torch.nan, 1e38])
def test_non_finite_model_affects_neither_its_batch_nor_later_requests(checkpoints, value):
    """NaN weights are rejected by the adapter stack, and huge ones overflow into the KV cache."""
    fixture, (model, broken_model) = create_models(checkpoints / "byte-gpt2", [4, 4], **GRAPH_OPTIONS)
    for tensor in broken_model.adapter.layers[0]:
        tensor.fill_(value)
    core = DecoderCore(model.backbone)
    (expected,) = run_requests(core, [build_request(fixture, model, ["Hi"])])
    error, output = run_requests(
        core, [build_request(fixture, broken_model, PROMPTS), build_request(fixture, model, ["Hi"])]
    )
    assert "not finite" in str(error)
    assert [output, *run_requests(core, [build_request(fixture, model, ["Hi"])])] == [expected, expected]
