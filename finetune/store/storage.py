"""The home directory and its database. All paths in it are built from generated ids, never from user input."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from filelock import FileLock, Timeout
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session, sessionmaker

from finetune.errors import FinetuneError, is_disk_full
from finetune.store.database import create_database_engine
from finetune.store.disk_reserve import refill_reserve, release_reserve

SERVICE_LOCK_FILE = "service.lock"
_SQLITE_LOCK_STATEMENTS = ["BEGIN IMMEDIATE"]
_POSTGRESQL_LOCK_STATEMENTS = [
    # A process that stalls while it holds the lock must not block the others. The timeout is set for each
    # transaction, since PgBouncer rejects startup options and shares sessions. A configured value is kept.
    "SELECT set_config('idle_in_transaction_session_timeout', '15s', true) "
    "WHERE current_setting('idle_in_transaction_session_timeout') = '0'",
    "SELECT pg_advisory_xact_lock(hashtext('finetune'))",
]


class Storage:
    """The subdirectories of the home directory `root`, and access to its database.

    Use `open_session` to read and `begin_transaction` to write.
    """

    def __init__(self, root: Path, database_url: str | None = None) -> None:
        self.root = root.expanduser().resolve()
        self.database_url = database_url
        self.is_shared = bool(database_url)  # whether other replicas can modify the database
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.files_directory = self._create_directory("files")
        self.bases_directory = self._create_directory("bases")
        self.models_directory = self._create_directory("models")
        self.checkpoints_directory = self._create_directory("checkpoints")
        self.work_directory = self._create_directory("work")
        self.logs_directory = self._create_directory("logs")
        self.engine = create_database_engine(self.root, database_url)
        self.open_session = sessionmaker(self.engine, expire_on_commit=False)

    def _create_directory(self, name: str) -> Path:
        directory = self.root / name
        directory.mkdir(exist_ok=True)
        return directory

    @contextmanager
    def begin_transaction(self, setup_statement: str | None = None, use_reserve: bool = True) -> Iterator[Session]:
        """Begin a transaction that holds the global write lock throughout, so that its reads stay valid.

        `setup_statement` is executed before the lock is acquired. Periodic writes pass `use_reserve=False`, because on
        a full disk they would exhaust the disk reserve.
        """
        lock_statements = _POSTGRESQL_LOCK_STATEMENTS if self.is_shared else _SQLITE_LOCK_STATEMENTS
        if use_reserve:
            release_reserve(self.root)
        with self.open_session.begin() as session:
            for statement in filter(None, (setup_statement, *lock_statements)):
                session.connection().exec_driver_sql(statement)
            yield session

    def purge_deleted_content(self) -> None:
        """Remove deleted content from SQLite's file and write-ahead log. PostgreSQL relies on autovacuum."""
        if self.is_shared:
            return
        release_reserve(self.root)
        with self.engine.connect() as connection:
            # Release 0.3.0 and earlier wrote without secure_delete. user_version 1 marks a vacuumed file.
            if not connection.exec_driver_sql("PRAGMA user_version").scalar():
                try:
                    for statement in ("PRAGMA temp_store = MEMORY", "VACUUM", "PRAGMA user_version = 1"):
                        connection.exec_driver_sql(statement)
                except DBAPIError as error:
                    if not is_disk_full(error):  # otherwise the next purge retries
                        raise
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")

    @contextmanager
    def acquire_service_lock(self) -> Iterator[None]:
        """Ensure that only one service uses a SQLite home directory, because the service caches alias targets."""
        try:
            lock = nullcontext() if self.is_shared else FileLock(self.root / SERVICE_LOCK_FILE).acquire(timeout=5)
        except Timeout:
            message = f"Another service is using {self.root}. Stop it, or choose another home directory."
            raise FinetuneError(message) from None
        with lock:
            yield

    def run_migrations(self) -> None:
        """Upgrade the database schema to the latest revision, and refill the disk reserve."""
        from alembic import command, config, util

        alembic_config = config.Config()
        alembic_config.set_main_option("script_location", "finetune.store:migrations")
        try:
            # SQLite alters a table by copying it, which violates foreign key constraints.
            with self.begin_transaction(None if self.is_shared else "PRAGMA foreign_keys = OFF") as session:
                self._check_search_path(session)
                alembic_config.attributes.update(connection=session.connection(), root=self.root)
                command.upgrade(alembic_config, "head")
            refill_reserve(self.root)
        except util.CommandError as error:
            raise FinetuneError(f"{self.root} was written by a newer release. Upgrade finetune.") from error
        except DBAPIError as error:
            raise FinetuneError(f"The database cannot be opened: {' '.join(str(error.orig).split())}") from error
        finally:
            self.engine.dispose()

    def _check_search_path(self, session: Session) -> None:
        """Raise an error if search_path excludes the existing tables. Release 0.3.0 ignored that URL option."""
        hidden_tables_query = (
            "SELECT to_regclass('notices') IS NULL "
            "AND EXISTS (SELECT FROM pg_tables WHERE schemaname = 'public' AND tablename = 'notices')"
        )
        has_data = any(self.files_directory.iterdir()) or any(self.models_directory.iterdir())
        if self.is_shared and has_data and session.connection().exec_driver_sql(hidden_tables_query).scalar():
            raise FinetuneError(
                f"The tables of {self.root} are in the schema public, which the search_path in FINETUNE_DATABASE_URL "
                "excludes. Remove that option, or move each table with ALTER TABLE ... SET SCHEMA."
            )


def flush_to_disk(*paths: Path) -> None:
    """Call fsync on each path. A file must be durable before the database references it."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
