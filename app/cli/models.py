"""The `finetune models`, `finetune export` and `finetune import` commands."""

import re
import tempfile
import zipfile
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

import typer

from app.cli.assignments import build_request_body
from app.cli.hints import translate_hints
from app.cli.metrics import COVERAGE_HEADINGS, describe_unmeasured_labels, format_coverage
from app.cli.options import (
    HomeOption,
    JsonOption,
    SetOption,
    UrlOption,
    forward_options,
    open_client,
)
from app.cli.output import print_deletion, print_json, print_table, sanitize_text
from finetune.errors import InvalidInput
from finetune.urls import build_model_path

cli = typer.Typer(help="List models, read a card, promote a version, or delete a version or a stored base.")
# A model's row displays the first of these metrics that it has.
_PRIMARY_METRICS = ("micro_f1", "accuracy", "f1", "pearson", "rougeL", "loss")


def _format_model_row(model: Mapping[str, Any]) -> list[object]:
    metrics = model.get("metrics") or {}
    metric = next((name for name in _PRIMARY_METRICS if name in metrics), None)
    metric_cells = [f"{metric} {metrics[metric]:.3f}", *format_coverage(model, metric)] if metric else [None] * 3
    return [
        model["id"],
        ", ".join(model.get("aliases") or ()),
        "damaged" if model.get("error") else model.get("task") or "base",
        *metric_cells,
        model.get("base"),
    ]


def _print_models(models: list[Any], as_json: bool, is_single: bool = False) -> None:
    if as_json:
        return print_json(models[0] if is_single else models)
    print_table(["Id", "Aliases", "Task", "Result", *COVERAGE_HEADINGS, "Base"], map(_format_model_row, models))
    for model in models:
        if note := model.get("error") or describe_unmeasured_labels(model):
            print(sanitize_text(f"{model['id']}: {note}"))


@cli.callback(invoke_without_command=True)
def list_models(
    context: typer.Context, url: UrlOption = None, home: HomeOption = None, as_json: JsonOption = False
) -> None:
    if not forward_options(context, url=url, home=home, as_json=as_json):
        with open_client(url, home) as client:
            _print_models(client.list_models(), as_json)


@cli.command("card")
def print_model_card(model: str, url: UrlOption = None, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Print a version's card."""
    with open_client(url, home) as client:
        text = client.request("GET", f"{build_model_path(model)}/card")
    if as_json:
        print_json({"card": text})
    else:
        print(sanitize_text(text, keep_lines=True))


@cli.command("promote")
def promote_version(
    version: str,
    alias: str = "production",
    if_not_worse_on: Annotated[
        Path | None,
        typer.Option(help="A labelled file on which the version must not be worse than the alias's current one."),
    ] = None,
    allow_lost_label: Annotated[
        list[str] | None, typer.Option(help="A label that the version may lack. May be repeated.")
    ] = None,
    assignments: SetOption = None,
    url: UrlOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Point an alias at NAME:VERSION. To roll back, promote the earlier version."""
    if not (match := re.fullmatch(r"([\w.-]+):([0-9]+)", version)):
        raise InvalidInput("VERSION must have the form NAME:VERSION, such as intents:3.")
    request = build_request_body(assignments, {"version": int(match[2]), "allow_lost_labels": allow_lost_label or None})
    with (
        open_client(url, home) as client,
        client.uploaded(if_not_worse_on) if if_not_worse_on else nullcontext() as file_id,
    ):
        path = f"{build_model_path(match[1])}/aliases/{quote(alias, safe='')}"
        promoted = client.request("PUT", path, json={"if_not_worse_on": file_id} | request)
    _print_models([promoted], as_json, is_single=True)
    if not as_json:
        for sentence in (promoted.get("comparison") or {}).get("summary", ()):
            print(sanitize_text(translate_hints(sentence)))


@cli.command("delete")
def delete_model(
    model: Annotated[str, typer.Argument(help="NAME:VERSION, or the id of a stored base.")],
    url: UrlOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Delete a version, or an unused base model."""
    with open_client(url, home) as client:
        print_deletion(client.delete_model(model), as_json)


def export_model(
    model: str,
    format: Annotated[
        Literal["adapter", "merged", "onnx"] | None, typer.Option(help="Defaults to the stored format.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A .zip file, or a new directory.")] = None,
    url: UrlOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Save a model for use without the service."""
    output = output or Path(re.sub(r"[^\w.-]", "-", model) + ".zip")
    if output.suffix != ".zip" and output.exists() and any(output.iterdir()):
        raise InvalidInput(f"{output} is not empty.")
    with open_client(url, home) as client, tempfile.TemporaryDirectory(dir=output.parent) as temp_directory:
        archive = Path(temp_directory, "model.zip")
        client.export(model, archive, format)
        if output.suffix == ".zip":
            archive.replace(output)
        else:
            zipfile.ZipFile(archive).extractall(output)
    if as_json:
        print_json({"path": str(output)})
    else:
        print(output)


def import_model(
    source: Annotated[
        str, typer.Argument(help="A directory, a zip or a Hub id: a peft adapter or a fine-tuned checkpoint.")
    ],
    name: Annotated[str | None, typer.Option(help="Defaults to the name of the source.")] = None,
    base: Annotated[str | None, typer.Option(help="The adapter's base model, overriding its configuration.")] = None,
    labels: Annotated[str | None, typer.Option(help="Comma-separated, in the order of the head's outputs.")] = None,
    assignments: SetOption = None,
    url: UrlOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Register a model that was trained elsewhere."""
    name = name or re.sub(r"[^A-Za-z0-9._-]+", "-", Path(source).resolve().name.removesuffix(".zip")).strip("._-")[:64]
    request = build_request_body(assignments, {"base": base, "labels": labels and labels.split(",")})
    with open_client(url, home) as client:
        _print_models([client.import_model(source, name, **request)], as_json, is_single=True)
