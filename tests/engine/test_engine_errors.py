"""Tests of the engine's recovery from errors."""

import pytest

from finetune.engine.core import create_engine_core, create_sequence_group
from finetune.engine.engine import Engine
from finetune.engine.request import EngineRequest
from finetune.engine.sequence import SequenceGroup
from finetune.schemas.inference import SamplingParams
from tests.support.tiny_models import TrainedModelFixture


def test_engine_fails_request_on_scheduling_error_and_serves_next_request(checkpoints, monkeypatch):
    trained = TrainedModelFixture.create(checkpoints / "tiny-gpt2")
    model = trained.trainable_model.build_model()
    core = create_engine_core(model.backbone)
    engine = Engine()

    def generate_outputs():
        group = create_sequence_group(trained.task, model.backbone, [5, 6], SamplingParams(max_tokens=3, min_tokens=3))
        request = EngineRequest(model, [group])
        engine.submit([(core, request)])
        return request.future.result(60)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(SequenceGroup, "propose_draft_tokens", lambda *_: 1 / 0)
        generate_outputs()
    assert generate_outputs()[0].token_count == 3
    engine.close()
