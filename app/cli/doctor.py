"""The `doctor` command."""

import os
from collections.abc import Iterator
from typing import Annotated

import typer

from app.cli.options import JsonOption, open_client
from app.cli.output import print_json, print_table, sanitize_text
from app.cli.service import read_settings
from finetune.errors import FinetuneError
from finetune.response_types import Json

_BACKEND_LABELS = {"cpu_kernels": "CPU kernels", "static": "static shapes, in PyTorch"}
_FAST_PATH_LABELS = {"gpu": "GPU", "cuda_graphs": "CUDA graphs", "cpu_kernels": "CPU kernels"}


def _diagnose_this_machine() -> Json:
    settings = read_settings()
    settings.configure_process()
    from app.diagnostics import build_diagnostics  # torch reads the process's settings when it is imported

    return build_diagnostics(settings).model_dump()


def _format_memory(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.1f} GiB"


def _format_precisions(precisions: Json) -> str:
    return "{lora_training} for LoRA, {full_training} for full tuning, {serving} for serving".format(**precisions)


def _iter_summary_rows(report: Json) -> Iterator[tuple[str, object]]:
    yield "Device", f"{report['device']}, {_format_memory(report['memory_bytes'])}"
    for gpu in report["gpus"]:
        memory = _format_memory(gpu["memory_bytes"])
        yield f"GPU {gpu['index']}", f"{gpu['name']}, {memory}, compute capability {gpu['compute_capability']}"
    yield "CPU threads", report["threads"]
    yield "NVIDIA driver", report["driver_version"] or "not found"
    cuda_support = f"for CUDA {report['cuda_version']}" if report["cuda_version"] else "without CUDA"
    yield "PyTorch", f"{report['torch_version']}, built {cuda_support}"
    yield "Backend", _BACKEND_LABELS.get(report["backend"], report["backend"])
    yield "Precision", _format_precisions(report["precision"])
    for family, precisions in report["family_precision"].items():
        yield f"  {family}", _format_precisions(precisions)


def _print_report(report: Json) -> None:
    for label, value in _iter_summary_rows(report):
        print(sanitize_text(f"{label:<15}{value}"))
    print()
    rows = [
        (
            _FAST_PATH_LABELS.get(path["name"], path["name"]),
            "yes" if path["in_use"] else "no",
            f"{path['detail']} Fix: {path['fix']}" if path["fix"] else path["detail"],
        )
        for path in report["fast_paths"]
    ]
    print_table(["Fast path", "In use", "Detail"], rows)


def run_doctor(
    url: Annotated[
        str | None,
        typer.Option(help="Report on the service at this URL instead of this machine.", show_default="FINETUNE_URL"),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show the device, precisions and fast paths in use, and why others are not."""
    if url or os.environ.get("FINETUNE_URL"):
        with open_client(url, None) as client:
            report = client.get_diagnostics()
    else:
        report = _diagnose_this_machine()
    if as_json:
        print_json(report)
    else:
        _print_report(report)
    if report["error"]:
        raise FinetuneError(report["error"])
