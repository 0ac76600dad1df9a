"""The `finetune files` commands."""

from typing import Annotated, Any

import typer

from app.cli.options import HomeOption, JsonOption, UrlOption, forward_options, open_client
from app.cli.output import format_time, print_deletion, print_json, print_table
from finetune.pluralization import format_count

cli = typer.Typer(help="List uploaded files, delete one, or prune unused ones.")


def _print_files(files: list[Any]) -> None:
    from rich.filesize import decimal

    rows = (
        [
            file["id"],
            format_time(file["created_at"]),
            file["filename"],
            decimal(file["bytes"]),
            file["purpose"],
            "yes" if file.get("in_use") else "no",
            ", ".join(file.get("models", ())),
        ]
        for file in files
    )
    print_table(["Id", "Created", "Name", "Size", "Purpose", "In use", "Models"], rows)


@cli.callback(invoke_without_command=True)
def list_files(
    context: typer.Context, url: UrlOption = None, home: HomeOption = None, as_json: JsonOption = False
) -> None:
    if not forward_options(context, url=url, home=home, as_json=as_json):
        with open_client(url, home) as client:
            files = client.list_files()
        if as_json:
            print_json(files)
        else:
            _print_files(files)


@cli.command("delete")
def delete_file(file_id: str, url: UrlOption = None, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Delete a file, and erase the text that jobs and versions copied from it."""
    with open_client(url, home) as client:
        print_deletion(client.delete_file(file_id), as_json)


@cli.command("prune")
def prune_files(
    include_trained: Annotated[
        bool, typer.Option("--include-trained", help="Also delete the files that live versions were trained from.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the files without deleting them.")] = False,
    url: UrlOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Delete the uploads that no unfinished job or batch needs and no live version was trained from."""
    with open_client(url, home) as client:
        files = client.prune_files(include_trained=include_trained, dry_run=dry_run)
    if as_json:
        return print_json(files)
    if files:
        _print_files(files)
    print(f"{'Would delete' if dry_run else 'Deleted'} {format_count(len(files), 'file')}.")
