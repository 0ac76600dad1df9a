"""Options shared by several commands, and the client connection that they configure."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from app.cli.hints import set_command_flags

if TYPE_CHECKING:
    from finetune.client import Client

# These have no `envvar`: it would take precedence over a flag that was given before the subcommand.
HomeOption = Annotated[
    Path | None, typer.Option(help="The directory for all stored data.", show_default="FINETUNE_HOME, or ~/.finetune")
]
UrlOption = Annotated[
    str | None,
    typer.Option(
        help="The URL of a running service. Otherwise the home directory's service is used, and started if needed.",
        show_default="FINETUNE_URL",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="FIELD=VALUE", help="Any other field of the request, as in format.sheet=March."),
]


def forward_options(context: typer.Context, **options: Any) -> bool:
    """Pass a group's `options` to its subcommand as defaults, and return whether a subcommand was invoked."""
    name = context.invoked_subcommand
    if name is None:
        return False
    assert isinstance(context.command, TyperGroup)
    flags = {parameter.name: parameter.opts for parameter in context.command.commands[name].params}
    provided_options = {option: value for option, value in options.items() if value}
    for parameter in context.command.params:
        if parameter.name in provided_options and parameter.name not in flags:
            context.fail(f"{name} has no option {parameter.opts[0]}.")
    context.default_map = {name: provided_options}
    set_command_flags([flag for aliases in flags.values() for flag in aliases])
    return True


@contextmanager
def open_client(url: str | None, home: Path | None) -> Iterator["Client"]:
    """Yield a client for the service. The order of precedence is `url`, `home`, FINETUNE_URL, FINETUNE_HOME."""
    from app.service_discovery import ensure_service
    from finetune.client import Client

    if not url and not home:
        url = os.environ.get("FINETUNE_URL")
    service: AbstractContextManager[tuple[str, str | None]]
    if url:
        service = nullcontext((url if "://" in url else f"http://{url}", None))
    else:
        service = ensure_service(home or Path(os.environ.get("FINETUNE_HOME") or "~/.finetune"))
    with service as address, Client(*address) as client:
        yield client
