"""Formatting of the confidence intervals and row counts of a job's or version's metrics."""

from collections.abc import Mapping
from typing import Any

from finetune.pluralization import format_count

COVERAGE_HEADINGS = ["95% interval", "Rows"]
_MAX_DISPLAYED_LABELS = 20


def format_coverage(result: Mapping[str, Any], metric: str) -> list[str | None]:
    """Return the cells under COVERAGE_HEADINGS. A version from an earlier release may lack either."""
    interval = (result.get("intervals") or {}).get(metric)
    row_count = (result.get("metric_rows") or {}).get(metric, result.get("evaluation_rows"))
    return [f"{interval[0]:.3f} to {interval[1]:.3f}" if interval else None, f"{row_count:,}" if row_count else None]


def describe_unmeasured_labels(result: Mapping[str, Any]) -> str | None:
    if not (labels := result.get("unmeasured_labels")):
        return None
    names = ", ".join(map(repr, labels[:_MAX_DISPLAYED_LABELS]))
    omitted_count = len(labels) - _MAX_DISPLAYED_LABELS
    remainder = f" and {omitted_count:,} more (--json lists all)" if omitted_count > 0 else ""
    return f"The metrics omit {format_count(len(labels), 'label')} with no validation rows: {names}{remainder}."
