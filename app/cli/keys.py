"""The `finetune keys` commands. They access the database directly, so they work even if every key is lost."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from app.cli.options import HomeOption, JsonOption, forward_options
from app.cli.output import print_deletion, print_json, print_table
from app.cli.service import read_settings

if TYPE_CHECKING:
    from finetune.store.storage import Storage

cli = typer.Typer(help="List, create and revoke API keys.")


def _open_storage(home: Path | None) -> "Storage":
    storage = read_settings(home=home).open_storage()
    storage.run_migrations()
    return storage


@cli.callback(invoke_without_command=True)
def list_api_keys(context: typer.Context, home: HomeOption = None, as_json: JsonOption = False) -> None:
    if not forward_options(context, home=home, as_json=as_json):
        from finetune.store.keys import list_keys

        keys = [
            {"id": key.id, "name": key.name, "scope": key.scope, "revoked": key.revoked}
            for key in list_keys(_open_storage(home))
        ]
        if as_json:
            print_json(keys)
        else:
            print_table(["Id", "Name", "Scope", "Revoked"], (list(key.values()) for key in keys))


@cli.command("create")
def create_api_key(
    name: Annotated[str, typer.Argument(help="A name that identifies the key's owner or purpose.")] = "",
    scope: Annotated[
        Literal["full", "inference"], typer.Option(help="An inference key can only call models.")
    ] = "full",
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Create and print a key. The service then requires a key, even on loopback."""
    from finetune.store.keys import create_key

    key, secret = create_key(_open_storage(home), name, scope)
    if as_json:
        print_json({"id": key.id, "name": name, "scope": scope, "key": secret})
    else:
        print(secret)


@cli.command("revoke")
def revoke_api_key(key_id: str, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Revoke a key. A running service rejects it within a second."""
    from finetune.store.keys import revoke_key

    revoke_key(_open_storage(home), key_id)
    print_deletion({"id": key_id, "revoked": True}, as_json)
