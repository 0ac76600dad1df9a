"""Tests of how `--set KEY=VALUE` assignments become a request body."""

import pytest

from app.cli.assignments import build_request_body
from finetune.errors import InvalidInput
from finetune.schemas.inference import GenerateRequest, PredictRequest
from finetune.schemas.jobs import JobRequest
from finetune.schemas.registry import AliasTarget, EvaluationRequest, ImportRequest


@pytest.mark.parametrize(
    ("assignments", "expected"),
    [
        (
            "metadata.run=1 metadata.git.dirty=true metadata.tags=[1]",
            {"metadata": {"run": "1", "git.dirty": "true", "tags": "[1]"}},
        ),
        ('suffix=2024 revision=1e5 model="7" seed=1', {"suffix": "2024", "revision": "1e5", "model": "7", "seed": 1}),
        ("stop=1 prefix=NaN", {"stop": "1", "prefix": "NaN"}),
        ('stop=["a",1.0] labels=[0,1]', {"stop": ["a", "1.0"], "labels": ["0", "1"]}),
        ("format.sheet=2 columns.target=1.5", {"format": {"sheet": 2}, "columns": {"target": "1.5"}}),
        (
            "method.supervised.hyperparameters.n_epochs=2 method.type=supervised",
            {"method": {"supervised": {"hyperparameters": {"n_epochs": 2}}, "type": "supervised"}},
        ),
        ('format.header=false format={"key":"a"} task=null', {"format": {"header": False, "key": "a"}}),
    ],
)
def test_build_request_body_converts_values_to_field_types(assignments, expected):
    assert build_request_body(assignments.split(), {}) == expected


def test_build_request_body_rejects_field_nested_in_scalar():
    with pytest.raises(InvalidInput, match="'format' both a value and the field 'sheet'"):
        build_request_body(["format=1", "format.sheet=a"], {})


def find_string_fields(schema, definitions, path=()):
    """Yield the paths of the fields in the JSON `schema` that accept any string."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    if schema.get("type") == "string" and not {"enum", "const"} & schema.keys():
        yield path
    for member in schema.get("anyOf", ()):
        yield from find_string_fields(member, definitions, path)
    for name, field in schema.get("properties", {}).items():
        yield from find_string_fields(field, definitions, (*path, name))


@pytest.mark.parametrize(
    "request_type", [JobRequest, AliasTarget, EvaluationRequest, ImportRequest, PredictRequest, GenerateRequest]
)
def test_build_request_body_keeps_number_as_string_in_every_string_field(request_type):
    schema = request_type.model_json_schema()
    paths = set(find_string_fields(schema, schema.get("$defs")))
    assert paths
    for path in paths:
        value = build_request_body([f"{'.'.join(path)}=1.5"], {})
        for key in path:
            value = value[key]
        assert value == "1.5", path
