"""The `finetune train` and `finetune distil` commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

from app.cli.assignments import build_request_body
from app.cli.job_progress import build_connection_flags, follow_job_progress, print_report
from app.cli.options import HomeOption, JsonOption, SetOption, UrlOption, open_client
from app.cli.output import create_console, print_json
from finetune.errors import InvalidInput
from finetune.urls import JOBS_PATH


def parse_column(name: str) -> str | int:
    """Return a column index if `name` is a decimal number, and the column name otherwise."""
    return int(name) if name.isdecimal() else name


def _print_preview(plan: dict[str, Any], as_json: bool) -> None:
    """Print the report, and raise the error that the job would fail with."""
    if as_json:
        print_json(plan)
    else:
        print_report(plan, create_console())
    if error := plan.get("error"):
        raise InvalidInput(error["message"], error.get("param"))


def train_model(
    files: Annotated[list[Path], typer.Argument(help="One file, or several that make one data set.")],
    model: Annotated[str | None, typer.Option(help="A base model, or a version to continue training.")] = None,
    task: Annotated[str | None, typer.Option(help="Such as classification, regression or summarization.")] = None,
    name: Annotated[str | None, typer.Option("--name", "--suffix", help="Defaults to the file's name.")] = None,
    text: Annotated[list[str] | None, typer.Option(help="An input column. May be repeated.")] = None,
    text_pair: Annotated[str | None, typer.Option(help="The column of a pair's second text.")] = None,
    target: Annotated[str | None, typer.Option(help="The column to predict.")] = None,
    validation: Annotated[Path | None, typer.Option(help="A file of validation rows.")] = None,
    tuning: Annotated[str | None, typer.Option(help="lora or full.")] = None,
    epochs: int | None = None,
    max_steps: int | None = None,
    learning_rate: float | None = None,
    search: Annotated[
        float | None, typer.Option(metavar="MINUTES", help="Search over base models and hyperparameters.")
    ] = None,
    assignments: SetOption = None,
    preview: Annotated[bool, typer.Option("--preview", help="Show the data report without training.")] = False,
    url: UrlOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fine-tune on a file. Omitted options are inferred."""
    text_columns = [parse_column(column) for column in text or ()]
    flag_values = {
        "model": model,
        "task": task,
        "suffix": name,
        "tuning": tuning,
        "search.minutes": search,
        "columns.text": text_columns[0] if len(text_columns) == 1 else text_columns or None,
        "columns.text_pair": text_pair and parse_column(text_pair),
        "columns.target": target and parse_column(target),
        "hyperparameters.n_epochs": epochs,
        "hyperparameters.max_steps": max_steps,
        "hyperparameters.learning_rate": learning_rate,
    }
    request = build_request_body(assignments, flag_values)
    for path in filter(None, [*files, validation]):
        path.open("rb").close()  # Fail on an unreadable file before starting a service.
    with open_client(url, home) as client:
        with client.stage_uploads(keep=not preview) as upload:
            file_ids = [upload(path) for path in files]
            request["training_file"] = file_ids if len(file_ids) > 1 else file_ids[0]
            if validation:
                request["validation_file"] = upload(validation)
            if preview:
                return _print_preview(client.preview(**request), as_json)
            job = client.submit(**request)
        print_report(job, create_console(stderr=as_json))
        follow_job_progress(client, job, as_json, build_connection_flags(url, home))


def distil_model(
    teacher: Annotated[str, typer.Argument(help="A classifier, such as intents:3.")],
    file: Annotated[Path | None, typer.Option(help="Labelled rows. Defaults to the teacher's training data.")] = None,
    unlabelled: Annotated[Path | None, typer.Option(help="More texts, for the teacher to label.")] = None,
    model: Annotated[str | None, typer.Option(help="The student's base model.")] = None,
    name: Annotated[
        str | None, typer.Option("--name", "--suffix", help="Defaults to the teacher's name with the suffix -small.")
    ] = None,
    assignments: SetOption = None,
    url: UrlOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a smaller, faster classifier on a larger one's scores."""
    with open_client(url, home) as client:
        with client.stage_uploads() as upload:
            paths = {"training_file": file, "unlabelled_file": unlabelled}
            file_ids = {field: upload(path) for field, path in paths.items() if path}
            request = build_request_body(assignments, {"teacher": teacher, "model": model, "suffix": name} | file_ids)
            job = client.request("POST", JOBS_PATH, json=request)
        print_report(job, create_console(stderr=as_json))
        follow_job_progress(client, job, as_json, build_connection_flags(url, home))
