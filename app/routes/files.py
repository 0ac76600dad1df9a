"""Routes for uploading, listing, previewing and deleting files."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Literal

from fastapi import APIRouter, FastAPI, Form, Request, UploadFile
from fastapi.responses import FileResponse
from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy.orm import Session

from app.dependencies import AppStateDep
from app.routes.pagination import DeletionResponse, Page, PaginationQuery
from finetune.data.readers import open_table
from finetune.data.table import Cell
from finetune.jobs.deletion import complete_erasures, delete_file
from finetune.schemas.jobs import FileFormat
from finetune.store.database import get_row
from finetune.store.tables import File
from finetune.store.uploads import add_file, find_dependents, find_trained_versions
from finetune.tasks.detection import get_known_column_names
from finetune.thread_pools import run_file_task


@asynccontextmanager
async def _erase_at_startup(app: FastAPI) -> AsyncIterator[None]:
    """Complete pending erasures before the first request, also in a service without a worker."""
    await asyncio.to_thread(complete_erasures, app.state.components.storage)
    yield


router = APIRouter(prefix="/v1/files", tags=["files"], lifespan=_erase_at_startup)


class FileView(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str
    object: Literal["file"] = "file"
    created_at: int
    filename: str
    purpose: str
    bytes: int
    sha256: str
    status: Literal["processed"] = "processed"
    in_use: bool = Field(False, description="Whether an unfinished job or batch needs it.")
    models: list[str] = Field([], description="The live versions that were trained from it.")


class RowPreview(BaseModel):
    columns: list[str]
    rows: list[list[str]]
    format: FileFormat
    schema_name: str | None = Field(None, description="The recognized schema, such as Label Studio.")


def _format_cell(cell: Cell) -> str:
    """Return `cell` as text of at most 500 characters, with lone surrogates replaced."""
    text = cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
    return text[:500].encode(errors="replace").decode()


def _populate_usage_fields(session: Session, files: list[FileView]) -> None:
    file_ids = [file.id for file in files]
    dependents = find_dependents(session, file_ids)
    versions = find_trained_versions(session, file_ids)
    for file in files:
        file.in_use = file.id in dependents
        file.models = versions.get(file.id, [])


@router.post("")
def upload_file(
    state: AppStateDep, file: UploadFile, purpose: Annotated[str, Form(max_length=64)] = "fine-tune"
) -> FileView:
    return FileView.model_validate(add_file(state.storage, file.file, (file.filename or "upload")[-255:], purpose))


@router.get("")
def list_files(state: AppStateDep, http_request: Request, pagination: PaginationQuery) -> Page[FileView]:
    """List files, optionally filtered by the `purpose` query parameter."""
    conditions = [File.purpose == purpose for purpose in http_request.query_params.getlist("purpose")]
    with state.storage.open_session() as session:
        page = pagination.fetch_page(session, File, FileView.model_validate, *conditions)
        _populate_usage_fields(session, page.data)
    return page


@router.get("/{file_id}")
def get_file(state: AppStateDep, file_id: str) -> FileView:
    with state.storage.open_session() as session:
        file = FileView.model_validate(get_row(session, File, file_id))
        _populate_usage_fields(session, [file])
    return file


@router.get("/{file_id}/content")
def get_file_content(state: AppStateDep, file_id: str) -> FileResponse:
    file = get_file(state, file_id)
    return FileResponse(
        state.storage.files_directory / file.id, media_type="application/octet-stream", filename=file.filename
    )


def _read_first_rows(state: AppStateDep, file_id: str, file_format: FileFormat) -> RowPreview:
    file = get_file(state, file_id)
    table = open_table(state.storage.files_directory / file.id, file.filename, file_format, get_known_column_names())
    rows = [[_format_cell(cell) for cell in row[:100]] for row in table.preview_rows[:20]]
    return RowPreview(
        columns=[_format_cell(name) for name in table.columns[:100]],
        rows=rows,
        format=table.format,
        schema_name=table.schema.name,
    )


@router.post("/{file_id}/rows")
async def preview_file_rows(state: AppStateDep, file_id: str, file_format: FileFormat) -> RowPreview:
    """Parse the file and return its first rows. Format fields that are omitted are detected."""
    return await run_file_task(_read_first_rows, state, file_id, file_format)


@router.delete("/{file_id}")
def remove_file(state: AppStateDep, file_id: str) -> DeletionResponse:
    """Delete a file, and erase the text that jobs and versions copied from it."""
    delete_file(state.storage, file_id)
    return DeletionResponse(id=file_id, object="file")
