"""Terminal output for a job: its data report, progress and result."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from app.cli.hints import translate_hints
from app.cli.metrics import COVERAGE_HEADINGS, describe_unmeasured_labels, format_coverage
from app.cli.output import create_console, print_json, print_table, sanitize_text
from finetune.urls import JOBS_PATH, build_model_path

if TYPE_CHECKING:
    from rich.console import Console

    from finetune.client import Client
    from finetune.response_types import Event, Job

_MAX_DISPLAYED_LABELS = 12


def print_report(job: Mapping[str, Any], console: "Console") -> None:
    """Print the task, columns, row counts, label counts and warnings of a job or a preview."""
    report = job["report"]
    row_counts = report["rows"]
    task = job["task"].replace("_", " ").capitalize()
    columns = ", ".join(f"{role} {name!r}" for role, name in job["columns"].items() if name is not None)
    console.print(sanitize_text(f"{task} with {job['model']}: {columns}"), style="bold")
    if schema_name := report.get("schema_name"):
        console.print(f"Schema: {schema_name}")
    console.print(
        f"{row_counts['read']:,} {'row' if row_counts['read'] == 1 else 'rows'}: "
        f"{row_counts['training']:,} for training, {row_counts['validation']:,} for validation, "
        f"{row_counts['skipped']:,} skipped"
    )
    if label_counts := sorted(report["labels"].items(), key=lambda pair: -pair[1]):
        rows = label_counts[:_MAX_DISPLAYED_LABELS]
        if len(label_counts) > _MAX_DISPLAYED_LABELS:
            rows.append((f"and {len(label_counts) - _MAX_DISPLAYED_LABELS} more", None))
        print_table(["Label", "Rows"], rows, console)
    if report["estimated_seconds"]:
        seconds = report["estimated_seconds"]
        duration = f"{seconds} s" if seconds < 90 else f"{seconds / 60:.0f} min"
        console.print(f"Training would take about {duration}.")
    for warning in report["warnings"]:
        console.print(sanitize_text(translate_hints(warning)), style="yellow")


def _print_metrics(job: "Job") -> None:
    rows = (
        [name, value, *format_coverage(job, name), job["baseline"].get(name)] for name, value in job["metrics"].items()
    )
    print_table(["Metric", job["fine_tuned_model"], *COVERAGE_HEADINGS, "Baseline"], rows)
    if note := describe_unmeasured_labels(job):
        print(sanitize_text(note))


def _print_trials(job: "Job") -> None:
    if trials := job.get("trials"):
        keys = ("fine_tuned_model", "status", "model", "quality", "latency_ms")
        rows = ([trial[key] for key in keys] for trial in trials)
        print_table(["Trial", "Status", "Base", job["quality_metric"], "ms"], rows)


def _print_predict_command(client: "Client", model: str, connection_flags: list[str]) -> None:
    input_names = client.request("GET", build_model_path(model))["inputs"]
    if len(input_names) == 1:
        arguments = ["Your text"]
    else:
        arguments = [argument for name in input_names for argument in ("--input", f"{name}=Your text")]
    command = shlex.join(["finetune", "predict", model, *arguments, *connection_flags])
    print(f"\nCall it:\n{sanitize_text(command)}")


def follow_job_progress(client: "Client", job: "Job", as_json: bool, connection_flags: list[str]) -> None:
    """Display the progress of `job` until it finishes, then print its result. Ctrl-C pauses the job.

    `connection_flags` are appended to suggested commands, so that they reach the same service.
    """
    from rich.progress import BarColumn, Progress, TextColumn

    from finetune.client import require_job_success

    console = create_console(stderr=True)
    report_warnings = set(job["report"]["warnings"])
    printed_deciles: set[int] = set()
    resume_hint = f"To resume it: {shlex.join(['finetune', 'jobs', 'resume', job['id'], *connection_flags])}"
    with Progress(
        BarColumn(), TextColumn("{task.description}", markup=False), console=console, transient=True
    ) as progress:
        bar = progress.add_task("Waiting for the first step", total=None)

        def on_event(event: "Event") -> None:
            data = event["data"]
            if data and "total_steps" in data:
                progress.update(bar, description=event["message"], completed=data["step"], total=data["total_steps"])
                # Without a terminal there is no progress bar, so print one line per 10% of the steps.
                decile = 10 * data["step"] // data["total_steps"]
                if console.is_terminal or decile in printed_deciles:
                    return
                printed_deciles.add(decile)
            if event["message"] not in report_warnings and event["level"] != "error":
                message = sanitize_text(translate_hints(event["message"]))
                console.print(message, style="yellow" if event["level"] == "warn" else "dim")

        def on_pause(paused_job: "Job") -> None:
            progress.update(bar, description="Paused")
            console.print(f"The job is paused, and this command waits for it. {resume_hint}", soft_wrap=True)

        try:
            job = client.wait(job["id"], on_event, on_pause)
        except KeyboardInterrupt:
            client.request("POST", f"{JOBS_PATH}/{job['id']}/pause")
            console.print(f"Paused. {resume_hint}", soft_wrap=True)
            raise
    if as_json:
        print_json(job)
    model = require_job_success(job)["fine_tuned_model"]
    if not as_json:
        _print_trials(job)
        _print_metrics(job)
        _print_predict_command(client, model, connection_flags)


def build_connection_flags(url: str | None, home: Path | None) -> list[str]:
    """Return the flags that make another command connect to the same service."""
    if url:
        return ["--url", url]
    if home:
        return ["--home", str(home)]
    return []
