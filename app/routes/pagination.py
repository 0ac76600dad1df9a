"""Cursor pagination in OpenAI's format: newest first by default, continuing `after` an id."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from fastapi import Query
from pydantic import BaseModel, Field
from sqlalchemy import select
from sqlalchemy.orm import Session

from finetune.errors import NotFound
from finetune.store.database import exclude_deleted
from finetune.store.tables import ResourceTable


class Page[Entry](BaseModel):
    object: Literal["list"] = "list"
    data: list[Entry]
    has_more: bool = False


class DeletionResponse(BaseModel):
    id: str
    object: str
    deleted: bool = True


class _PaginationParams(BaseModel):
    after: str | None = None
    limit: int = Field(1000, ge=1, le=10_000)
    order: Literal["asc", "desc"] = "desc"

    def fetch_page[Row: ResourceTable, Entry](
        self, session: Session, table: type[Row], build_view: Callable[[Row], Entry], *conditions: Any
    ) -> Page[Entry]:
        """Return a page of the non-deleted rows of `table` that match `conditions`, converted by `build_view`."""
        sort_key = table.serial if self.order == "asc" else -table.serial
        query = select(table).where(*conditions, *exclude_deleted(table)).order_by(sort_key).limit(self.limit + 1)
        if self.after:
            # Soft-deleted rows are included, so that a cursor stays valid after its row is deleted.
            serial = session.scalar(select(table.serial).filter_by(id=self.after))
            if serial is None:
                raise NotFound(f"There is no {table.__name__.lower()} {self.after!r}.", "after")
            query = query.where(sort_key > (serial if self.order == "asc" else -serial))
        rows = list(session.scalars(query))
        return Page(data=[build_view(row) for row in rows[: self.limit]], has_more=len(rows) > self.limit)


PaginationQuery = Annotated[_PaginationParams, Query()]
