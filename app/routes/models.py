"""Routes for the model registry: versions, base models, aliases, cards, import and export."""

import asyncio
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import IO, Annotated, Literal

from fastapi import APIRouter, Path, Query, Response
from fastapi.responses import HTMLResponse, PlainTextResponse, StreamingResponse
from markdown_it import MarkdownIt
from pydantic import Field

from app.dependencies import AppStateDep
from app.routes.pagination import DeletionResponse, Page
from app.scopes import INFERENCE_SCOPE
from finetune.errors import FinetuneError, InvalidInput
from finetune.registry.export import ExportFormat, write_export_archive
from finetune.registry.importer import import_model
from finetune.registry.versions import FileLayout, Registry
from finetune.schemas import NAME_PATTERN, Json, Metrics, Precision, TaskName, Tuning
from finetune.schemas.jobs import BaseModelRef, Columns, FileFormat
from finetune.schemas.registry import AliasTarget, ImportRequest, MetricCoverage
from finetune.serving.promotion import promote_version
from finetune.serving.service import run_in_new_thread
from finetune.store.model_references import format_version_id, parse_version_id
from finetune.store.tables import Version
from finetune.tasks import TASKS

router = APIRouter(prefix="/v1/models", tags=["models"])
_MARKDOWN_RENDERER = MarkdownIt("js-default").disable(["link", "image", "autolink"])


class ModelView(MetricCoverage):
    """A version or a base model. For a base model, the fields from `name` onward keep their defaults."""

    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: Literal["local", "base"]
    base: str | None = None
    revision: str | None = None
    route: str | None = Field(None, description="The path of the model's inference route.")
    error: str | None = Field(None, description="Why it cannot be served, if its files are damaged.")
    inputs: list[str] = Field(["text"], description="The keys of an input object.")
    optional_inputs: list[str] = []
    name: str | None = None
    version: int | None = None
    aliases: list[str] = []
    job_id: str | None = None
    task: TaskName | None = None
    labels: list[str] | None = None
    tuning: Tuning | None = None
    precision: Precision | None = None
    metrics: Metrics | None = None
    baseline: Metrics | None = None
    beats_baseline: bool | None = None
    columns: Columns | None = Field(None, description="The columns that the model was trained on.")
    format: FileFormat | None = None


class PromotedModelView(ModelView):
    comparison: Json | None = Field(None, description="The evaluation requested by `if_not_worse_on`.")


def _build_base_view(registry: Registry, base: BaseModelRef) -> ModelView:
    view = ModelView(id=base.id, owned_by="base", base=base.id, revision=base.revision)
    try:
        view.route = f"/v1/{TASKS[registry.get_task_name(base)].route}"
    except FinetuneError as error:
        view.error = str(error)
    return view


def _build_version_view(registry: Registry, version: Version, aliases: list[str], layout: FileLayout) -> ModelView:
    fields: Json = {
        "id": format_version_id(version),
        "created": version.created_at,
        "owned_by": "local",
        "name": version.name,
        "version": version.number,
        "aliases": aliases,
        "job_id": version.job_id,
        **layout._asdict(),
    }
    try:
        manifest = registry.get_manifest(version)
    except FinetuneError as error:
        return ModelView(**fields, error=str(error))
    return ModelView(
        **fields,
        base=manifest.base.id,
        revision=manifest.base.revision,
        route=f"/v1/{TASKS[manifest.spec.task].route}",
        inputs=manifest.spec.input_names,
        optional_inputs=manifest.spec.optional_columns,
        task=manifest.spec.task,
        labels=manifest.spec.labels,
        tuning=manifest.tuning,
        **manifest.assessment.model_dump(include={"precision", "metrics", "baseline", "beats_baseline"}),
        **manifest.assessment.get_coverage_fields(),
    )


def _build_version_views(registry: Registry, versions: list[Version]) -> list[ModelView]:
    details = zip(versions, registry.get_aliases(versions), registry.get_file_layouts(versions), strict=True)
    return [_build_version_view(registry, *version_details) for version_details in details]


def _build_model_view(registry: Registry, model: Version | BaseModelRef) -> ModelView:
    if isinstance(model, BaseModelRef):
        return _build_base_view(registry, model)
    registry.get_manifest(model)  # Raises for a damaged version. Only list_models reports that in `error`.
    return _build_version_views(registry, [model])[0]


@router.get("", openapi_extra=INFERENCE_SCOPE)
def list_models(
    state: AppStateDep, after: str | None = None, limit: Annotated[int, Query(ge=1, le=1000)] = 1000
) -> Page[ModelView]:
    """List the versions, ordered by name and number, followed by the stored base models, ordered by id."""
    registry = state.registry
    cursor = parse_version_id(after or "")
    last_base_id = "" if cursor else after or ""
    views = [] if last_base_id else _build_version_views(registry, registry.list_versions(cursor, limit + 1))
    bases = {base.id: base for base in registry.base_models.list_stored() if registry.base_models.is_complete(base)}
    views += [_build_base_view(registry, bases[base_id]) for base_id in sorted(bases) if base_id > last_base_id]
    return Page(data=views[:limit], has_more=len(views) > limit)


@router.post("/import")
async def import_external_model(state: AppStateDep, request: ImportRequest) -> ModelView:
    """Register a peft adapter or a fine-tuned checkpoint."""
    registry = state.registry
    return await run_in_new_thread(lambda: _build_model_view(registry, import_model(registry, request)))


@router.get("/{model_id}/card")
def get_model_card(state: AppStateDep, model_id: str, format: Literal["markdown", "html"] = "markdown") -> Response:
    directory = state.registry.get_directory(state.registry.get_version(model_id))
    card = (directory / "README.md").read_text(encoding="utf-8")
    if format == "html":
        _front_matter, _, markdown = card.partition("\n---\n")
        return HTMLResponse(_MARKDOWN_RENDERER.render(markdown), headers={"Content-Security-Policy": "sandbox"})
    return PlainTextResponse(card, media_type="text/markdown")


def _iter_chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        yield from iter(lambda: file.read(1 << 20), b"")


@router.get("/{model_id}/export")
async def export_model(state: AppStateDep, model_id: str, format: ExportFormat | None = None) -> StreamingResponse:
    """Download a zip archive. `format` defaults to the stored one: an adapter, or a full fine-tune's checkpoint."""
    artifact = await run_in_new_thread(lambda: state.registry.fetch_artifact(state.registry.get_version(model_id)))
    archive = tempfile.TemporaryFile(dir=state.storage.work_directory)  # noqa: SIM115 (_iter_chunks closes it)
    await run_in_new_thread(partial(write_export_archive, artifact, format, archive, state.storage.work_directory))
    headers = {"Content-Disposition": f'attachment; filename="{artifact.id.replace(":", "-")}.zip"'}
    return StreamingResponse(_iter_chunks(archive), headers=headers, media_type="application/zip")


@router.put("/{name}/aliases/{alias}")
async def set_alias(
    state: AppStateDep, name: str, target: AliasTarget, alias: str = Path(pattern=NAME_PATTERN)
) -> PromotedModelView:
    version, comparison = await promote_version(state.registry, state.inference, name, alias, target)
    view = await asyncio.to_thread(_build_model_view, state.registry, version)
    return PromotedModelView(**dict(view), comparison=comparison)


@router.delete("/{name}/aliases/{alias}")
def delete_alias(state: AppStateDep, name: str, alias: str) -> DeletionResponse:
    state.registry.delete_alias(name, alias)
    return DeletionResponse(id=f"{name}@{alias}", object="alias")


@router.get("/{model_id:path}", openapi_extra=INFERENCE_SCOPE)
def get_model(state: AppStateDep, model_id: str) -> ModelView:
    return _build_model_view(state.registry, state.registry.resolve_model(model_id))


@router.delete("/{model_id:path}")
def delete_model(state: AppStateDep, model_id: str) -> DeletionResponse:
    """Delete NAME:VERSION, or a stored base model."""
    registry = state.registry
    if parse_version_id(model_id):
        registry.delete_version(model_id)
    elif registry.find_version(model_id):
        raise InvalidInput("model must be NAME:VERSION, such as intents:3, or the id of a base model.", "model")
    else:
        base = registry.base_models.resolve_offline(model_id)
        registry.delete_base(base.id if base else model_id)
    return DeletionResponse(id=model_id, object="model")
