"""The `finetune predict` command."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from app.cli.assignments import build_request_body
from app.cli.options import HomeOption, JsonOption, SetOption, UrlOption, open_client
from app.cli.output import print_json, sanitize_text
from app.cli.prediction_summary import summarize_entry
from finetune.errors import InvalidInput
from finetune.urls import build_model_path


def predict(
    model: str,
    texts: Annotated[
        list[str] | None, typer.Argument(help="Without texts or --file, each line of standard input is one text.")
    ] = None,
    inputs: Annotated[
        list[str] | None, typer.Option("--input", metavar="NAME=TEXT", help="One input of a model that has several.")
    ] = None,
    file: Annotated[Path | None, typer.Option(help="An input file, in any format supported for training.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write rows with predictions: .csv, .tsv, .xlsx, .json(l) or .parquet."),
    ] = None,
    columns: Annotated[
        list[str] | None, typer.Option("--column", "--text", help="The file's column for each of the model's inputs.")
    ] = None,
    assignments: SetOption = None,
    url: UrlOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Call a model on texts, or on every row of a file."""
    if (file and (texts or inputs)) or (output and not file):
        raise InvalidInput("Pass either texts, or --file with an optional --output.")
    options = build_request_body(assignments, {})
    with open_client(url, home) as client:
        model_info = client.request("GET", build_model_path(model))
        if file:
            from app.cli.predict_file import predict_file

            return predict_file(client, model_info, file, output, columns, options, as_json)
        items: list[Any] = list(texts or ())
        if inputs:
            items.append({name: text for name, _, text in (named_input.partition("=") for named_input in inputs)})
        if not items:
            items = [line.rstrip("\n") for line in sys.stdin if line.strip()]
        response = client.call(model_info["route"].removeprefix("/v1/"), model_info["id"], items, **options)
    if as_json:
        return print_json(response)
    for entry in response["data"]:
        text, score, notes, _ = summarize_entry(entry, options.get("min_score"))
        scores = [] if score is None else [f"{score:.3f}"]
        print(sanitize_text(text, keep_lines=len(items) == 1), *scores, *notes, sep="\t")
