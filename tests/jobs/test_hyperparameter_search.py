"""Pruning and completion of hyperparameter searches, on SQLite and on PostgreSQL."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import select

from finetune.errors import Conflict, NotFound
from finetune.jobs import queue
from finetune.jobs.attempt import Attempt
from finetune.jobs.deletion import delete_job
from finetune.jobs.hyperparameter_search import advance_search
from finetune.registry.versions import Registry
from finetune.schemas.jobs import DataReport, SearchPlan
from finetune.store.base_models import BaseModelStore
from finetune.store.tables import Event
from tests.support.job_queue import PLAN, WORKER_ID, create_submission, load_job, submit_job


def submit_search(storage, metric="macro_f1", task="classification", base_count=1, max_trials=9):
    candidates = [(PLAN.base.model_copy(update={"id": f"b{index}"}), PLAN.recipe) for index in range(base_count)]
    search = SearchPlan(minutes=60, max_trials=max_trials, metric=metric, candidates=candidates, fixed=["n_epochs"])
    plan = PLAN.model_copy(update={"search": search, "task": task})
    return create_submission(storage).create_job(plan, DataReport(rows={"training": 8, "validation": 8})).id


def start_trial(storage, search_id):
    advance_search(storage, search_id)
    return Attempt.claim_job(storage, load_job(storage, search_id).result["trials"][-1]["id"], WORKER_ID, 30)


def complete_trial(attempt, **metrics):
    directory = attempt.storage.models_directory / attempt.name
    directory.mkdir()
    (directory / "README.md").write_text("# m-trial:1")
    with attempt.begin_transaction() as (session, trial):
        Registry(attempt.storage, BaseModelStore(attempt.storage)).add_version(
            session, "m-trial", trial.id, attempt.name
        )
        trial.result = {"metrics": metrics}
        queue.finish_job(session, trial, "succeeded", "")


def test_search_prunes_trial_below_median_and_cancels_trials_with_job(storage):
    search = SearchPlan(
        minutes=60, max_trials=9, metric="macro_f1", candidates=[(PLAN.base, PLAN.recipe)], fixed=["n_epochs"]
    )
    job_id = (
        create_submission(storage)
        .create_job(PLAN.model_copy(update={"search": search}), DataReport(rows={"training": 8}))
        .id
    )
    for score in (0.9, 0.8, 0.3):
        advance_search(storage, job_id)
        attempt = Attempt.claim_job(storage, load_job(storage, job_id).result["trials"][-1]["id"], WORKER_ID, 30)
        attempt.event("info", "", {"step": PLAN.recipe.n_epochs // 2, "valid_macro_f1": score})
        if score > 0.5:
            with attempt.begin_transaction() as (session, trial):
                trial.result = {"metrics": {"macro_f1": score}}
                queue.finish_job(session, trial, "succeeded", "")
    advance_search(storage, job_id)
    queue.requeue_expired_jobs(storage)
    trials = load_job(storage, job_id).result["trials"]
    assert [trial["status"] for trial in trials] == ["succeeded", "succeeded", "cancelled", "queued"]
    assert queue.cancel_job(storage, job_id).status == load_job(storage, trials[-1]["id"]).status == "cancelled"


@pytest.mark.parametrize(("base_count", "expected"), [(1, "cancelled"), (3, "running")])
def test_search_prunes_text_task_by_loss_within_base_model(storage, base_count, expected):
    search_id = submit_search(storage, "rougeL", "summarization", base_count)
    for loss in (1.0, 1.2, 3.0):
        attempt = start_trial(storage, search_id)
        attempt.event("info", "", {"step": PLAN.recipe.n_epochs // 2, "valid_loss": loss})
        if loss < 2:
            complete_trial(attempt, rougeL=0.4)
    advance_search(storage, search_id)
    assert load_job(storage, attempt.job_id).status == expected


def test_search_copies_best_version_without_write_lock_and_is_deleted_with_trials(storage, monkeypatch):
    search_id = submit_search(storage, max_trials=1)
    attempt = start_trial(storage, search_id)
    complete_trial(attempt, macro_f1=0.9)
    with pytest.raises(Conflict, match="needs this trial"):
        delete_job(storage, attempt.job_id)
    original_copytree = shutil.copytree
    with ThreadPoolExecutor(1) as pool:

        def copy_during_write(source, destination):
            pool.submit(submit_job, storage).result(timeout=20)
            return original_copytree(source, destination)

        monkeypatch.setattr(shutil, "copytree", copy_during_write)
        advance_search(storage, search_id)
    assert load_job(storage, search_id).result["fine_tuned_model"] == "m:1"
    delete_job(storage, search_id)
    with pytest.raises(NotFound):
        load_job(storage, attempt.job_id)
    with storage.open_session() as session:
        assert session.scalars(select(Event).where(Event.job_id.in_([search_id, attempt.job_id]))).all() == []
    registry = Registry(storage, BaseModelStore(storage))
    assert (registry.get_directory(registry.get_version("m")) / "README.md").read_text() == "# m:1"


@pytest.mark.parametrize(("error_number", "expected"), [(errno.ENOSPC, "paused"), (errno.EIO, "failed")])
def test_search_pauses_or_fails_when_copy_fails(storage, monkeypatch, error_number, expected):
    def fail_during_copy(source, destination):
        destination.mkdir()
        raise OSError(error_number, os.strerror(error_number))

    search_id = submit_search(storage, max_trials=1)
    complete_trial(start_trial(storage, search_id), macro_f1=0.9)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copytree", fail_during_copy)
        advance_search(storage, search_id)
    assert load_job(storage, search_id).status == expected
    assert list(storage.work_directory.glob("ftjob*")) == []
    if expected == "paused":
        queue.resume_job(storage, search_id)
        advance_search(storage, search_id)
        assert load_job(storage, search_id).status == "succeeded"
