"""The commands that access the home directory directly: `serve`, `worker` and `pull`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from app.cli.options import HomeOption
from finetune.errors import FinetuneError

if TYPE_CHECKING:
    from app.settings import Settings


def read_settings(**options: Any) -> "Settings":
    """Load the settings from the environment, overridden by the `options` that are not None."""
    from pydantic import ValidationError

    from app.settings import Settings

    try:
        return Settings(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        first_error = error.errors()[0]
        name = f"The setting {first_error['loc'][0]}" if first_error["loc"] else "A setting"
        raise FinetuneError(f"{name} is invalid: {first_error['msg'].removeprefix('Value error, ')}.") from None


def start_server(
    home: HomeOption = None,
    host: Annotated[
        str | None, typer.Option(help="A non-loopback address requires an API key.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[int | None, typer.Option(show_default="8000")] = None,
    worker: Annotated[bool | None, typer.Option("--worker/--no-worker", help="Whether to also run jobs.")] = None,
    is_ephemeral: Annotated[bool, typer.Option("--for-commands/--no-for-commands", hidden=True)] = False,
) -> None:
    """Run the API, the dashboard and a worker."""
    from app.server import run_server

    run_server(read_settings(home=home, host=host, port=port, worker=worker), is_ephemeral)


def start_worker(home: HomeOption = None) -> None:
    """Run jobs from the queue, without the API."""
    from app.server import run_worker

    run_worker(read_settings(home=home))


def pull_base_model(
    base: Annotated[str, typer.Argument(help="A Hub id, or a short name such as gpt2.")],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    home: HomeOption = None,
) -> None:
    """Download a pinned base model to the home directory, for offline use."""
    settings = read_settings(home=home)
    base_models = settings.open_base_models(settings.open_storage())
    pinned = base_models.pin(base, revision)
    print(f"{pinned.id} at {pinned.revision} is in {base_models.repair(pinned)}")
