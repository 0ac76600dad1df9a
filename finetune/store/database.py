"""Database engine creation and common queries, for SQLite and PostgreSQL."""

import datetime
from pathlib import Path
from typing import Any

from sqlalchemy import URL, ColumnElement, Engine, create_engine, event, func, make_url, select
from sqlalchemy.orm import Session

from finetune.errors import FinetuneError, NotFound
from finetune.store.tables import ResourceTable, SoftDeleteTable


def _configure_sqlite(connection: Any, _: Any) -> None:
    connection.isolation_level = None  # `Storage.begin_transaction` issues BEGIN explicitly
    for pragma in ("busy_timeout = 30000", "journal_mode = WAL", "foreign_keys = ON", "secure_delete = ON"):
        connection.execute(f"PRAGMA {pragma}")


def create_database_engine(root: Path, url: str | None) -> Engine:
    """Create an engine for the PostgreSQL `url`, or for the SQLite file in `root` if `url` is unset.

    Statement parameters can contain training text, so they are hidden from errors and logs.
    """
    if not url:
        engine_url = URL.create("sqlite", database=str(root / "finetune.db"))
        engine = create_engine(engine_url, max_overflow=-1, hide_parameters=True)
        event.listen(engine, "connect", _configure_sqlite)
        return engine
    scheme, _, location = url.partition("://")
    if not scheme.startswith("postgres"):
        raise FinetuneError("FINETUNE_DATABASE_URL must be a postgresql:// URL. Unset it to use SQLite.")
    engine_url = make_url(f"postgresql+psycopg://{location}")
    return create_engine(
        engine_url.set(query={"connect_timeout": "10", **engine_url.query}),
        connect_args={"prepare_threshold": None},  # a prepared statement does not survive transaction pooling
        pool_pre_ping=True,
        max_overflow=20,
        hide_parameters=True,
    )


def get_database_time(session: Session) -> int:
    """Return the database's Unix time. Leases use it because the clocks of different hosts can be skewed."""
    timestamp = session.execute(select(func.current_timestamp())).scalar_one()
    return int((timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=datetime.UTC)).timestamp())


def exclude_deleted(table: type[ResourceTable]) -> list[ColumnElement[bool]]:
    """Return the WHERE conditions that exclude the tombstones of `table`."""
    return [~table.deleted] if issubclass(table, SoftDeleteTable) else []


def get_row[Row: ResourceTable](session: Session, table: type[Row], row_id: str, param: str | None = None) -> Row:
    """Return the row `row_id` of `table`. Raise `NotFound` for `param` if it is missing or deleted."""
    row = session.scalar(select(table).where(table.id == row_id, *exclude_deleted(table)))
    if row is None:
        raise NotFound(f"There is no {table.__name__.lower()} {row_id!r}.", param)
    return row
