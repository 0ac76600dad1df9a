"""Tests of the size limits, option validation and chunking of prediction requests."""

from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from finetune.data.examples import Input
from finetune.errors import InvalidInput
from finetune.schemas.inference import PredictRequest
from finetune.serving.loaded_model import LoadedModel, validate_predict_request
from tests.support.tiny_models import build_task


@pytest.mark.parametrize(
    ("texts", "message"),
    [(["a" * 1_000_000] * 14, "10,000,000 bytes"), (["a", {"text": "茶" * 400_000}], "input 1 has over 1,000,000")],
)
def test_predict_request_rejects_oversized_input(texts, message):
    with pytest.raises(ValidationError, match=message):
        PredictRequest(model="m", input=texts)


def test_label_count_limits_response_size_and_chunk_size(checkpoints):
    task = build_task(checkpoints / "tiny-bert", labels=[str(index) for index in range(10_000)])
    request = PredictRequest(model="m", input="a")
    with pytest.raises(InvalidInput, match="Set top_k"):
        validate_predict_request("m", task, request, [Input("a")] * 2000)
    validate_predict_request("m", task, request.model_copy(update={"top_k": 5}), [Input("a")] * 10_000)
    chunks = list(LoadedModel.split_into_chunks(SimpleNamespace(task=task), [Input("a")] * 2000))
    assert [len(chunk) for chunk in chunks] == [400] * 5


@pytest.mark.parametrize(("task_name", "option"), [("regression", "min_score"), ("token_classification", "top_k")])
def test_validate_predict_request_rejects_option_unsupported_by_task(checkpoints, task_name, option):
    task = build_task(checkpoints / "tiny-bert", task=task_name)
    request = PredictRequest(model="m", input="a", **{option: 1})
    with pytest.raises(InvalidInput, match=f"{option} does not apply"):
        validate_predict_request("m", task, request, [Input("a")])


def test_validate_predict_request_has_lower_size_limit_for_token_classification(checkpoints):
    request = PredictRequest(model="m", input="a")
    inputs = [Input("a"), Input("a" * 500_001)]
    validate_predict_request("m", build_task(checkpoints / "tiny-bert"), request, inputs)
    token_classification_task = build_task(checkpoints / "tiny-bert", task="token_classification")
    with pytest.raises(InvalidInput, match="Input 1 has over 500,000 bytes"):
        validate_predict_request("m", token_classification_task, request, inputs)
