"""The REST API, the CLI, the settings and the Python client must stay supersets of those of release 0.3.0.

`stored/release-0.3.0` holds that release's OpenAPI document without its prose, and the results of `describe_commands`,
`describe_settings` and `describe_client` on its source. Never regenerate these files from later code.
"""

import copy
import inspect
import json
from contextlib import nullcontext
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
import typer.main

from app import service_discovery
from app.cli import cli
from app.cli.options import open_client
from app.main import create_app
from app.settings import Settings
from finetune import Client

RELEASE_DIRECTORY = Path(__file__).parent / "stored" / "release-0.3.0"
JOB_RESPONSES = [
    "GET /v1/fine_tuning/jobs response.200.data[]",
    "GET /v1/fine_tuning/jobs/{job_id} response.200",
    "POST /v1/fine_tuning/jobs response.200",
    *(f"POST /v1/fine_tuning/jobs/{{job_id}}/{action} response.200" for action in ("cancel", "pause", "resume")),
]
MODEL_RESPONSES = [
    "GET /v1/models response.200.data[]",
    "GET /v1/models/{model_id} response.200",
    "POST /v1/models/import response.200",
    "PUT /v1/models/{name}/aliases/{alias} response.200",
]
# The changes of release 0.4.0 that narrow the OpenAPI document. Add an entry only with one in CHANGELOG.md.
EXPECTED_API_CHANGES = {
    # `error` has a default in the schema. Responses still always include it.
    *(f"{response}.error: became optional" for response in JOB_RESPONSES),
    # These fields are null in the listing of a version whose files are damaged.
    *(
        f"{response}.{field}: {change}"
        for response in MODEL_RESPONSES
        for field in ("base", "revision", "route")
        for change in ("became optional", "type null added")
    ),
    # An unknown top-level field is rejected. Release 0.3.0 ignored it.
    "POST /hf/{model} request.body: additional properties forbidden",
}
# Since 0.4.0, `--home` takes precedence over FINETUNE_URL. The commands read these variables, and Typer does not.
VARIABLES_READ_BY_COMMANDS = ("FINETUNE_URL", "FINETUNE_HOME")
LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
EXCLUSIVE_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}


def read_snapshot(filename):
    return json.loads((RELEASE_DIRECTORY / filename).read_text(encoding="utf-8"))


def convert_to_json(value):
    """Return `value` as it would be read back from a snapshot."""
    return json.loads(json.dumps(value, default=str))


class SchemaComparator:
    """Compares JSON schemas of two OpenAPI documents by structure, so that the names of components do not matter.

    With `is_request`, the new schema must accept every value that the old one did. Otherwise the new schema must keep
    the old one's fields, and must not allow a type that the old one did not.
    """

    def __init__(self, old_document, new_document, is_request):
        self.old_document = old_document
        self.new_document = new_document
        self.is_request = is_request

    @classmethod
    def list_variants(cls, schema, document):
        """Resolve `$ref` and flatten unions. The keywords beside either apply to each variant."""
        siblings = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf", "oneOf")}
        if "$ref" in schema:
            members = [document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]]
        elif not (members := schema.get("anyOf") or schema.get("oneOf")):
            return [schema]
        return [variant | siblings for member in members for variant in cls.list_variants(member, document)]

    def compare_schemas(self, old, new, location):
        """Yield a message for each incompatibility between the schemas `old` and `new`."""
        old_variants = self.list_variants(old, self.old_document)
        new_variants = self.list_variants(new, self.new_document)
        if "default" in old and old["default"] != new.get("default"):
            yield f"{location}: default changed from {old['default']!r} to {new.get('default')!r}"
        for old_variant in old_variants:
            old_type = old_variant.get("type")
            candidates = [
                list(self.compare_variants(old_variant, new_variant, location))
                for new_variant in new_variants
                if old_type is None or new_variant.get("type") in (old_type, None)
            ]
            yield from min(candidates, key=len, default=[f"{location}: type {old_type} removed"])
        old_types = {variant.get("type") for variant in old_variants}
        if not self.is_request and None not in old_types:
            for new_type in {variant.get("type") for variant in new_variants} - old_types:
                yield f"{location}: type {new_type} added"

    def compare_variants(self, old, new, location):
        old_values = [old["const"]] if "const" in old else old.get("enum")
        new_values = [new["const"]] if "const" in new else new.get("enum")
        if new_values is not None:
            for value in old_values or ():
                if value not in new_values:
                    yield f"{location}: value {value!r} removed"
            if self.is_request and old_values is None:
                yield f"{location}: restricted to {new_values}"
        if self.is_request:
            yield from self.compare_constraints(old, new, location)
        yield from self.compare_properties(old, new, location)
        for keyword, suffix in (("items", "[]"), ("additionalProperties", "{}")):
            if isinstance(old.get(keyword), dict):
                new_schema = new[keyword] if isinstance(new.get(keyword), dict) else {}
                yield from self.compare_schemas(old[keyword], new_schema, location + suffix)

    @staticmethod
    def compare_constraints(old, new, location):
        for keyword in (*LOWER_BOUNDS, *UPPER_BOUNDS, "pattern"):
            old_value = old.get(keyword, old.get(EXCLUSIVE_BOUNDS.get(keyword)))
            new_value = new.get(keyword)
            if new_value in (None, old_value):
                continue
            if old_value is None or keyword == "pattern" or (new_value > old_value) == (keyword in LOWER_BOUNDS):
                yield f"{location}: {keyword} changed from {old_value} to {new_value}"
        if new.get("additionalProperties") is False and old.get("additionalProperties") is not False:
            yield f"{location}: additional properties forbidden"

    def compare_properties(self, old, new, location):
        old_required, new_required = set(old.get("required", ())), set(new.get("required", ()))
        new_properties = new.get("properties", {})
        for name, old_property in old.get("properties", {}).items():
            if name not in new_properties:
                yield f"{location}.{name}: removed"
                continue
            if not self.is_request and name in old_required - new_required:
                yield f"{location}.{name}: became optional"
            yield from self.compare_schemas(old_property, new_properties[name], f"{location}.{name}")
        if self.is_request:
            for name in new_required - old_required:
                yield f"{location}.{name}: became required"


def build_request_schema(operation):
    """Return one object schema with a property for each parameter of `operation`, and for each type of its body."""
    fields = {
        f"{parameter['in']}.{parameter['name']}": (parameter["schema"], parameter.get("required"))
        for parameter in operation.get("parameters", ())
    }
    body = operation.get("requestBody", {})
    for media_type, content in body.get("content", {}).items():
        fields["body" if media_type == "application/json" else media_type] = (content["schema"], body.get("required"))
    return {
        "properties": {name: schema for name, (schema, _) in fields.items()},
        "required": [name for name, (_, is_required) in fields.items() if is_required],
    }


def build_response_schema(operation):
    """Return one object schema with a property for each status and media type that `operation` returns."""
    properties = {}
    for status, response in operation["responses"].items():
        for media_type, content in response.get("content", {"empty": {}}).items():
            name = status if media_type == "application/json" else f"{status} {media_type}"
            properties[name] = content.get("schema", {})
    return {"properties": properties}


def find_api_changes(old_document, new_document):
    """Return a message for each change in `new_document` that could break a client of `old_document`."""
    changes = set()
    for path, operations in old_document["paths"].items():
        for method, old in operations.items():
            route = f"{method.upper()} {path}"
            if (new := new_document["paths"].get(path, {}).get(method)) is None:
                changes.add(f"{route}: removed")
                continue
            for direction, build_schema in (("request", build_request_schema), ("response", build_response_schema)):
                comparator = SchemaComparator(old_document, new_document, is_request=direction == "request")
                changes.update(comparator.compare_schemas(build_schema(old), build_schema(new), f"{route} {direction}"))
    return changes


def describe_parameter(parameter):
    """Describe a CLI option or argument without its Python name, which users do not see."""
    annotation = parameter.type_descriptor.annotation
    choices = get_args(annotation) if get_origin(annotation) is Literal else None
    is_option = parameter.param_type_name == "option"
    description = {
        "flags": parameter.opts if is_option else None,
        "negative_flags": parameter.secondary_opts or None,
        "type": "choice" if choices else inspect.formatannotation(annotation),
        "choices": choices,
        "min": parameter.min,
        "max": parameter.max,
        "default": parameter.default,
        "envvar": parameter.envvar,
        "required": parameter.required,
    }
    return convert_to_json({key: value for key, value in description.items() if value is not None})


def describe_commands(command, name="finetune"):
    """Map the name of `command` and of each subcommand to its parameters, including hidden ones.

    Options are keyed by their first flag, and arguments by their position.
    """
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
    parameters = {f"argument {index}": describe_parameter(argument) for index, argument in enumerate(arguments)}
    commands = {name: parameters | {option.opts[0]: describe_parameter(option) for option in options}}
    for subcommand_name, subcommand in getattr(command, "commands", {}).items():
        commands |= describe_commands(subcommand, f"{name} {subcommand_name}")
    return commands


def describe_settings(settings_class):
    """Return an object schema with a property for each environment variable of `settings_class`."""
    schema = settings_class.model_json_schema()
    prefix = settings_class.model_config["env_prefix"]
    variables = {
        name: (field.validation_alias or prefix + name).upper() for name, field in settings_class.model_fields.items()
    }
    return {
        "properties": {variables[name]: field for name, field in schema["properties"].items()},
        "required": [variables[name] for name in schema.get("required", ())],
    }


def describe_client(client_class):
    """Map each public method of `client_class` to its parameters, in order."""
    methods = {}
    for name, method in inspect.getmembers(client_class, inspect.isfunction):
        if name.startswith("_") and name not in ("__init__", "__enter__", "__exit__"):
            continue
        methods[name] = []
        for parameter in list(inspect.signature(method).parameters.values())[1:]:
            description = {"kind": parameter.kind.name}
            if not parameter.kind.name.startswith("VAR_"):  # callers do not see the names of *args and **kwargs
                description["name"] = parameter.name
                if parameter.default is not parameter.empty:
                    description["default"] = "<function>" if callable(parameter.default) else parameter.default
            methods[name].append(description)
    return methods


@pytest.fixture(scope="module")
def openapi_document(tmp_path_factory):
    settings = Settings(home=tmp_path_factory.mktemp("home"), database_url=None)
    storage = settings.open_storage()
    yield create_app(settings, storage, None, 0).openapi()
    storage.engine.dispose()


def test_rest_api_has_only_expected_changes(openapi_document):
    assert find_api_changes(read_snapshot("openapi.json"), openapi_document) == EXPECTED_API_CHANGES


@pytest.mark.parametrize(
    ("component", "mutate_schema", "expected_message"),
    [
        ("Hyperparameters", lambda schema: schema["properties"].pop("patience"), "hyperparameters.patience: removed"),
        ("JobRequest", lambda schema: schema.update(required=["seed"]), "body.seed: became required"),
        ("JobRequest", lambda schema: schema["properties"]["seed"].update(default=1), "default changed from 0 to 1"),
        ("JobRequest", lambda schema: schema["properties"]["seed"].update(type="string"), "type integer removed"),
        ("JobRequest", lambda schema: schema["properties"]["devices"].update(maximum=8), "maximum changed"),
        ("JobRequest", lambda schema: schema["properties"]["long_text"].update(enum=["window"]), "'truncate' removed"),
        ("JobView", lambda schema: schema["required"].remove("id"), "200.data[].id: became optional"),
    ],
)
def test_api_comparison_detects_incompatible_change(component, mutate_schema, expected_message):
    old_document = read_snapshot("openapi.json")
    new_document = copy.deepcopy(old_document)
    mutate_schema(new_document["components"]["schemas"][component])
    assert any(expected_message in change for change in find_api_changes(old_document, new_document))


@pytest.mark.parametrize("command", read_snapshot("cli.json"))
def test_command_keeps_its_options_and_arguments(command):
    old_parameters = read_snapshot("cli.json")[command]
    parameters = describe_commands(typer.main.get_command(cli))[command]
    for name, expected in old_parameters.items():
        actual = parameters[name]
        for key in ("flags", "negative_flags", "choices"):  # these may gain values
            if key in expected:
                actual[key] = [value for value in expected[key] if value in actual.get(key, ())]
        if expected["required"]:  # a required parameter may become optional
            actual["required"] = True
        if expected.get("envvar") in VARIABLES_READ_BY_COMMANDS:
            actual.setdefault("envvar", expected["envvar"])
        assert actual == expected, name
    assert [name for name in parameters.keys() - old_parameters.keys() if parameters[name]["required"]] == []


def test_commands_read_url_and_home_from_environment(monkeypatch, tmp_path):
    home_urls = {tmp_path: "http://127.0.0.1:1"}
    monkeypatch.setattr(service_discovery, "ensure_service", lambda home: nullcontext((home_urls[home], None)))
    monkeypatch.setenv("FINETUNE_HOME", str(tmp_path))
    monkeypatch.delenv("FINETUNE_URL", raising=False)
    with open_client(None, None) as client:  # no request is sent
        assert client.http.base_url.port == 1
    monkeypatch.setenv("FINETUNE_URL", "http://127.0.0.1:2")
    with open_client(None, None) as client:
        assert client.http.base_url.port == 2


def test_settings_keep_their_environment_variables():
    comparator = SchemaComparator({}, {}, is_request=True)
    old_schema = read_snapshot("settings.json")
    assert list(comparator.compare_schemas(old_schema, describe_settings(Settings), "environment")) == []


@pytest.mark.parametrize("method", read_snapshot("client.json"))
def test_client_method_keeps_its_signature(method):
    old_parameters = read_snapshot("client.json")[method]
    parameters = describe_client(Client)[method]
    assert [parameter for parameter in parameters if parameter in old_parameters] == old_parameters
    old_positional = [parameter for parameter in old_parameters if parameter["kind"].startswith("POSITIONAL")]
    assert parameters[: len(old_positional)] == old_positional
    added_parameters = [parameter for parameter in parameters if parameter not in old_parameters]
    assert [parameter for parameter in added_parameters if "name" in parameter and "default" not in parameter] == []
