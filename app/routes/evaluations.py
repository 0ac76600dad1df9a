"""Routes for evaluating a version and listing likely label errors in its training data."""

import csv
import io
import json
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from app.dependencies import AppStateDep
from app.streaming import respond_with_json
from finetune.data.csv_escaping import escape_formula
from finetune.errors import DamagedModel, NotFound
from finetune.registry.versions import Registry
from finetune.schemas import Json
from finetune.schemas.manifest import EVALUATION_FILE
from finetune.schemas.registry import EvaluationRequest
from finetune.serving.model_comparison import evaluate_version
from finetune.store.model_references import format_version_id

router = APIRouter(prefix="/v1/models", tags=["models"])
_CSV_COLUMNS = ("file", "line", "text", "text_pair", "label", "suggested", "score")


def _load_evaluation(registry: Registry, model_id: str) -> Json:
    """Return the stored evaluation of a version: its manifest's metrics merged with its evaluation file."""
    version = registry.get_version(model_id)
    assessment = registry.get_manifest(version).assessment
    path = registry.get_directory(version) / EVALUATION_FILE
    try:
        details = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise DamagedModel(f"The {EVALUATION_FILE} of {format_version_id(version)} is damaged.", "model") from error
    unmeasured_labels = [label for label, metrics in details.get("per_class", {}).items() if not metrics["support"]]
    coverage = assessment.get_coverage_fields() | {"unmeasured_labels": unmeasured_labels}
    return {"model": format_version_id(version), **assessment.model_dump(), **coverage, **details}


@router.get("/{model_id}/evaluation")
def get_evaluation(state: AppStateDep, model_id: str) -> Json:
    """Return detailed validation results: metrics by class and by confidence, and the worst predictions."""
    evaluation = _load_evaluation(state.registry, model_id)
    return {name: value for name, value in evaluation.items() if name != "wrong_labels"}


@router.post("/{model_id}/evaluation")
async def evaluate_model(
    state: AppStateDep, http_request: Request, model_id: str, request: EvaluationRequest
) -> Response:
    """Evaluate a version on a labelled file, and optionally compare it `against` another version."""
    return await respond_with_json(http_request, evaluate_version(state.registry, state.inference, model_id, request))


@router.get("/{model_id}/wrong_labels")
def get_wrong_labels(state: AppStateDep, model_id: str, format: Literal["json", "csv"] = "json") -> Response:
    """List the rows of the version's data files that are likely mislabelled, the most likely first."""
    rows = _load_evaluation(state.registry, model_id).get("wrong_labels")
    if rows is None:
        raise NotFound(
            f"{model_id} has no list of wrong labels. Only a job that trains a classifier on labels creates one.",
            "model",
        )
    if format == "json":
        return JSONResponse({"object": "list", "data": rows, "has_more": False})
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(_CSV_COLUMNS)
    writer.writerows([escape_formula(str(row[name] or "")) for name in _CSV_COLUMNS] for row in rows)
    headers = {"Content-Disposition": 'attachment; filename="wrong-labels.csv"'}
    return Response(buffer.getvalue().encode("utf-8-sig"), headers=headers, media_type="text/csv")
