"""The `finetune` command. Heavy libraries are imported only by the commands that need them."""

import sys

import typer

from app.cli import doctor, evaluate, files, jobs, keys, models, predict, service, train
from app.cli.hints import translate_hints
from app.cli.options import HomeOption, JsonOption, UrlOption, forward_options
from app.cli.output import sanitize_text
from finetune.errors import FinetuneError

cli = typer.Typer(
    help="Fine-tune models on labelled files and serve them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
cli.command("train")(train.train_model)
cli.command("predict")(predict.predict)
cli.command("evaluate")(evaluate.evaluate_model)
cli.command("wrong-labels")(evaluate.list_wrong_labels)
cli.command("distil")(train.distil_model)
cli.command("export")(models.export_model)
cli.command("serve")(service.start_server)
cli.command("worker")(service.start_worker)
cli.command("pull")(service.pull_base_model)
cli.command("import")(models.import_model)
cli.command("doctor")(doctor.run_doctor)
cli.add_typer(jobs.cli, name="jobs")
cli.add_typer(models.cli, name="models")
cli.add_typer(files.cli, name="files")
cli.add_typer(keys.cli, name="keys")


@cli.callback()
def read_shared_options(
    context: typer.Context, url: UrlOption = None, home: HomeOption = None, as_json: JsonOption = False
) -> None:
    forward_options(context, url=url, home=home, as_json=as_json)


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        cli()
    except FinetuneError as error:
        sys.exit(f"Error: {sanitize_text(translate_hints(str(error)))}")
    except OSError as error:
        sys.exit(f"Error: {sanitize_text(str(error))}")
