"""Schema migrations and database URL handling."""

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from finetune.errors import FinetuneError
from finetune.store.storage import Storage
from finetune.store.tables import Table


@pytest.fixture(params=["sqlite", "postgresql"])
def storage(request, tmp_path):
    database_url = request.getfixturevalue("database_factory")() if request.param == "postgresql" else None
    storage = Storage(tmp_path, database_url)
    storage.run_migrations()
    yield storage
    storage.engine.dispose()


def test_run_migrations_matches_orm_schema_and_rejects_newer_database(storage):
    with storage.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Table.metadata) == []
    with storage.begin_transaction() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(FinetuneError, match="newer release"):
        storage.run_migrations()
    with storage.open_session() as session:
        assert session.scalar(text("SELECT version_num FROM alembic_version")) == "9999"


def test_storage_preserves_postgresql_url_options(tmp_path, database_factory):
    url = database_factory()
    with psycopg.connect(url) as connection:
        connection.execute("CREATE SCHEMA ft")
    storage = Storage(tmp_path, f"{url}?options=-csearch_path%3Dft&connect_timeout=3")
    storage.run_migrations()
    with storage.begin_transaction() as session:
        assert session.scalars(text("SELECT schemaname FROM pg_tables WHERE tablename = 'jobs'")).all() == ["ft"]
        assert session.scalar(text("SHOW idle_in_transaction_session_timeout")) == "15s"
        parameters = session.connection().connection.driver_connection.info.get_parameters()
    assert parameters["options"] == "-csearch_path=ft"  # PgBouncer rejects additional startup options
    assert parameters["connect_timeout"] == "3"
    storage.engine.dispose()


def test_run_migrations_rejects_search_path_that_hides_tables(tmp_path, database_factory):
    url = database_factory()
    Storage(tmp_path, url).run_migrations()
    (tmp_path / "files" / "file-1").touch()
    with psycopg.connect(url) as connection:
        connection.execute("CREATE SCHEMA ft")
    with pytest.raises(FinetuneError, match="are in the schema public"):
        Storage(tmp_path, f"{url}?options=-csearch_path%3Dft").run_migrations()
