"""The `finetune jobs` commands."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer

from app.cli.job_progress import build_connection_flags, follow_job_progress
from app.cli.options import HomeOption, JsonOption, UrlOption, forward_options, open_client
from app.cli.output import format_time, print_deletion, print_json, print_table
from finetune.urls import JOBS_PATH

cli = typer.Typer(help="List jobs, or follow, cancel, pause, resume or delete one.")


def _format_job_row(job: Mapping[str, Any]) -> list[object]:
    steps = f"{job['progress']['step']}/{job['progress']['total_steps'] or '?'}"
    return [job["id"], format_time(job["created_at"]), job["status"], steps, job["fine_tuned_model"] or job["suffix"]]


def _print_jobs(jobs: list[Any]) -> None:
    print_table(["Id", "Created", "Status", "Steps", "Model"], map(_format_job_row, jobs))


@cli.callback(invoke_without_command=True)
def list_jobs(
    context: typer.Context, limit: int = 20, url: UrlOption = None, home: HomeOption = None, as_json: JsonOption = False
) -> None:
    if not forward_options(context, url=url, home=home, as_json=as_json):
        with open_client(url, home) as client:
            jobs = client.request("GET", JOBS_PATH, params={"limit": limit})["data"]
        if as_json:
            print_json(jobs)
        else:
            _print_jobs(jobs)


def _run_job_action(job_id: str, action: str | None, url: str | None, home: Path | None, as_json: bool) -> None:
    """Apply `action` to a job and print the job. If `action` is None or "resume", follow the job instead."""
    with open_client(url, home) as client:
        if action:
            job = client.request("POST", f"{JOBS_PATH}/{job_id}/{action}")
        else:
            job = client.request("GET", f"{JOBS_PATH}/{job_id}")
        if action in (None, "resume"):
            return follow_job_progress(client, job, as_json, build_connection_flags(url, home))
    if as_json:
        print_json(job)
    else:
        _print_jobs([job])


@cli.command("follow")
def follow_job(job_id: str, url: UrlOption = None, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Show a job's progress and its result."""
    _run_job_action(job_id, None, url, home, as_json)


@cli.command("cancel")
def cancel_job(job_id: str, url: UrlOption = None, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Cancel a job."""
    _run_job_action(job_id, "cancel", url, home, as_json)


@cli.command("pause")
def pause_job(job_id: str, url: UrlOption = None, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Checkpoint and pause a job."""
    _run_job_action(job_id, "pause", url, home, as_json)


@cli.command("resume")
def resume_job(job_id: str, url: UrlOption = None, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Resume a paused job, and follow it."""
    _run_job_action(job_id, "resume", url, home, as_json)


@cli.command("delete")
def delete_job(job_id: str, url: UrlOption = None, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Delete a finished job, with its events and log."""
    with open_client(url, home) as client:
        print_deletion(client.delete_job(job_id), as_json)
