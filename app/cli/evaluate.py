"""The `finetune evaluate` and `finetune wrong-labels` commands."""

from pathlib import Path
from typing import Annotated

import typer

from app.cli.assignments import build_request_body
from app.cli.options import HomeOption, JsonOption, SetOption, UrlOption, open_client
from app.cli.output import print_json, print_table, sanitize_text
from finetune.urls import build_model_path

_MAX_DISPLAYED_ROWS = 20


def evaluate_model(
    model: str,
    file: Annotated[Path, typer.Argument(help="A labelled file. Rows that the model was trained on are excluded.")],
    against: Annotated[str | None, typer.Option(help="Another version, to compare with.")] = None,
    assignments: SetOption = None,
    url: UrlOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Evaluate a version on a file, or compare two versions."""
    with open_client(url, home) as client, client.uploaded(file) as file_id:
        body = build_request_body(assignments, {"file": file_id, "against": against})
        result = client.request("POST", f"{build_model_path(model)}/evaluation", json=body)
    if as_json:
        return print_json(result)
    for sentence in result["summary"]:
        print(sanitize_text(sentence))
    scores = list(result["models"])
    if against:
        scores.append(result["difference"] | {"model": "difference"})
    score_rows = ([score["model"], score["value"], *score["interval"]] for score in scores)
    print_table(["", result["metric"], "95% from", "to"], score_rows)
    rows = (
        [row["line"], row["text"][:200], row["target"], *row["predictions"]]
        for row in result["notable_rows"][:_MAX_DISPLAYED_ROWS]
    )
    print()
    print_table(["Line", "Text", "Label", *(score["model"] for score in result["models"])], rows)


def list_wrong_labels(
    model: str,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write all rows to this CSV file.")] = None,
    url: UrlOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the rows of a classifier's training file that are likely mislabelled."""
    with open_client(url, home) as client:
        response = client.request(
            "GET", f"{build_model_path(model)}/wrong_labels", params={"format": "csv" if output else "json"}
        )
    if output:
        output.write_text(response, encoding="utf-8", newline="")
    elif as_json:
        print_json(response["data"])
    else:
        rows = (
            [row["line"], row["text"][:200], row["label"], row["suggested"], row["score"]]
            for row in response["data"][:_MAX_DISPLAYED_ROWS]
        )
        print_table(["Line", "Text", "Label", "Suggested", "Score"], rows)
