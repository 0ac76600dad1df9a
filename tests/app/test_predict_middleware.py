"""A prediction request gets the same response with and without the shortcut past FastAPI's router."""

import json

import pytest


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (json.dumps({"model": "pets", "input": "fruit fruit", "top_k": 1}), 200),
        (json.dumps({"model": "pets", "input": ["fruit " * 30_000] * 2, "long_text": "truncate"}), 200),
        (json.dumps({"model": "no-such-model", "input": "a"}), 404),
        (json.dumps({"model": "pets", "input": "a", "top_k": 0}), 422),
        ('{"model": "pets", "input"', 422),
        ("", 422),
    ],
    ids=["valid", "several body messages", "unknown model", "invalid field", "invalid JSON", "empty"],
)
def test_shortcut_and_router_give_the_same_response(service, classification_job, body, status):
    shortcut, routed = (
        service.http.post("/v1/classify", content=body, headers={"content-type": content_type})
        for content_type in ("application/json", "application/json; charset=utf-8")
    )
    assert (shortcut.status_code, routed.status_code) == (status, status)
    assert shortcut.headers.keys() == routed.headers.keys()
    if status == 200:
        labels, expected_labels = (
            [entry["label"] for entry in response.json()["data"]] for response in (shortcut, routed)
        )
        assert (labels, shortcut.json()["usage"]) == (expected_labels, routed.json()["usage"])
    else:
        assert shortcut.json() == routed.json()


def test_chunked_body_over_the_limit_is_rejected(service):
    chunks = iter([b" " * (2 << 20)])
    response = service.http.post("/v1/classify", content=chunks, headers={"content-type": "application/json"})
    assert response.status_code == 413
