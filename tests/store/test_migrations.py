"""Compatibility with home directories of earlier releases: format-1 is from 0.1.0, and format-2 from 0.2.0."""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from alembic import command, config
from sqlalchemy import MetaData, create_engine, select

from finetune.jobs.deletion import complete_erasures
from finetune.store.storage import Storage
from finetune.store.tables import Job
from finetune.store.uploads import find_dependents, find_trained_versions
from tests.support.erasure import find_files_containing
from tests.support.server import CLASSIFICATION_CSV, FAST_HYPERPARAMETERS, JOBS_PATH, Service, assert_error_response


def copy_stored_home(name, tmp_path, checkpoints):
    """Copy the stored home directory `name`, and regenerate its base model and tokenizer."""
    home_directory = shutil.copytree(Path(__file__).parents[1] / "stored" / name, tmp_path / "home")
    with closing(sqlite3.connect(home_directory / "finetune.db")) as database:
        database.executescript((home_directory / "database.sql").read_text())
    (model_directory,) = (home_directory / "models").iterdir()
    base = json.loads((model_directory / "finetune.json").read_text())["base"]
    base_directory = shutil.copytree(checkpoints / "tiny-bert", home_directory / "bases" / base["revision"])
    shutil.copy(base_directory / "tokenizer.json", model_directory)
    for marker in ("base.json", "complete"):
        (base_directory / marker).write_text(json.dumps(base))
    return home_directory


def test_format_2_home_reproduces_predictions_and_resumes_paused_job(tmp_path, checkpoints):
    home_directory = copy_stored_home("format-2", tmp_path, checkpoints)
    with Service(home_directory) as service:
        expected_entries = json.loads((home_directory / "answers.json").read_text())["data"]
        for entry, expected in zip(
            service.classify("pets", ["ten ten 1", "fruit two"])["data"], expected_entries, strict=True
        ):
            assert entry["scores"] == pytest.approx(expected["scores"], abs=0.01)
        paused_job, finished_job = service.request("GET", JOBS_PATH)["data"]
        assert service.request("GET", "/v1/models/pets/evaluation")["per_class"]["zebra"]["support"]
        file_id = service.upload_text("".join(CLASSIFICATION_CSV.splitlines(keepends=True)[:3]))
        message = assert_error_response(service.http.post("/v1/models/pets/evaluation", json={"file": file_id}), 422)
        assert "was trained on" in message
        assert finished_job["status"] == "succeeded"
        service.request("POST", f"{JOBS_PATH}/{paused_job['id']}/resume")
        assert service.wait(paused_job["id"])["fine_tuned_model"] == "pets:2"
        events = service.request("GET", f"{JOBS_PATH}/{paused_job['id']}/events")["data"]
        assert sum(event["message"].startswith("Step 1/") for event in events) == 1


def test_format_1_home_migrates_and_its_copy_works_offline(tmp_path, checkpoints):
    home_directory = copy_stored_home("format-1", tmp_path, checkpoints)
    (home_directory / "api-key.sha256").write_text(hashlib.sha256(b"old key").hexdigest())

    def create_offline_service(directory):
        service = Service(directory)
        service.environment["HF_HUB_OFFLINE"] = "1"
        service.http.headers["Authorization"] = "Bearer old key"
        return service

    with create_offline_service(home_directory) as service:
        interrupted_job, finished_job = service.request("GET", JOBS_PATH)["data"]
        assert service.wait(interrupted_job["id"])["fine_tuned_model"] == "pets:2"
        prediction = service.classify("pets", "ten ten 1")
        events = service.list_events(finished_job)
        assert (prediction["model"], prediction["data"][0]["label"]) == ("pets:1", "10")
        assert service.http.get(f"/v1/files/{finished_job['training_file']}/content").text == CLASSIFICATION_CSV
        assert service.request("GET", "/v1/models/pets/evaluation")["metrics"] == finished_job["metrics"]
        assert httpx.get(f"{service.url}/v1/models").status_code == 401
    backup_directory = shutil.copytree(home_directory, tmp_path / "restored")
    shutil.rmtree(home_directory)
    with create_offline_service(backup_directory) as service:
        assert service.classify("pets", "ten ten 1") == prediction
        assert service.list_events(finished_job) == events
        assert service.get_job(finished_job) == finished_job
        job = service.train(CLASSIFICATION_CSV, model="tiny-bert", suffix="pets", hyperparameters=FAST_HYPERPARAMETERS)
        assert job["fine_tuned_model"] == "pets:3"
        body = {"training_file": finished_job["training_file"], "model": "bert-base-uncased"}
        assert "finetune pull" in assert_error_response(service.http.post(JOBS_PATH, json=body), 422)


def copy_to_postgresql(root, url):
    """Copy the SQLite database of a format-2 home directory to `url`, without upgrading its schema."""
    storage = Storage(root, url)
    source = create_engine(f"sqlite:///{root}/finetune.db")
    alembic_config = config.Config()
    alembic_config.set_main_option("script_location", "finetune.store:migrations")
    with source.connect() as reader, storage.engine.begin() as writer:
        alembic_config.attributes.update(connection=writer, root=root)
        command.upgrade(alembic_config, reader.exec_driver_sql("SELECT version_num FROM alembic_version").scalar())
        tables = MetaData()
        tables.reflect(writer)
        for table in tables.sorted_tables:
            if table.name == "alembic_version":
                continue
            for row in reader.execute(select(table)).mappings():
                writer.execute(table.insert().values(**row))
    source.dispose()
    (root / "finetune.db").unlink()
    return storage


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_migration_links_jobs_to_files_and_erases_text_of_deleted_files(request, tmp_path, checkpoints, database):
    root = copy_stored_home("format-2", tmp_path, checkpoints)
    (root / "database.sql").unlink()
    (evaluation_path,) = root.glob("models/*/evaluation.json")
    evaluation_path.write_text(json.dumps({"mistakes": [{"file": "data.csv", "line": 2, "text": "oldmarker"}]}))
    with closing(sqlite3.connect(root / "finetune.db", isolation_level=None)) as connection:
        query = "SELECT json_extract(plan, '$.training_files[0].id'), id FROM jobs ORDER BY serial"
        (deleted_file_id, finished_job_id), (used_file_id, paused_job_id) = connection.execute(query)
        for repeat_count in (10_000, 1):  # the first report remains in free pages
            update = "UPDATE jobs SET report = json_set(report, '$.examples[0].text', ?) WHERE id = ?"
            connection.execute(update, ["oldmarker" * repeat_count, finished_job_id])
        connection.execute("DELETE FROM files WHERE id = ?", [deleted_file_id])
    (root / "files" / deleted_file_id).unlink()
    if database == "sqlite":
        storage = Storage(root)
    else:
        storage = copy_to_postgresql(root, request.getfixturevalue("database_factory")())
    storage.run_migrations()
    complete_erasures(storage)
    assert find_files_containing(root, "oldmarker") == []
    with storage.open_session() as session:
        assert find_dependents(session, [deleted_file_id, used_file_id]) == {used_file_id: f"job {paused_job_id}"}
        assert find_trained_versions(session, [deleted_file_id, used_file_id]) == {deleted_file_id: ["pets:1"]}
        reports = session.scalars(select(Job.report).order_by(Job.serial))
        assert [len(report["examples"]) for report in reports] == [0, 5]
    storage.engine.dispose()
