"""Tests of hyperparameter search jobs."""

import pytest

from finetune.jobs.hyperparameter_search import select_best_trial
from tests.support.server import CLASSIFICATION_CSV, Service, wait_until


@pytest.mark.parametrize("scores", [[0.90, 0.89, 0.92], [-0.342, -0.4, -0.31]])
def test_select_best_trial_keeps_first_trial_unless_gain_exceeds_noise(scores):
    assert [select_best_trial(scores, row_count) for row_count in (30, 3000)] == [0, 2]


def test_search_resumes_after_restart_and_registers_best_trial(tmp_path, checkpoints):
    search = {"models": ["tiny-distilbert", "tiny-bert"], "max_trials": 3}
    with Service(tmp_path / "home", model_dir=checkpoints) as service:
        file_id = service.upload_text(CLASSIFICATION_CSV)
        job = service.submit(file_id, suffix="best", search=search, hyperparameters={"n_epochs": 2})
        wait_until(lambda: len(service.get_job(job)["trials"] or ()) == 2)
        service.process.kill()
        service.start()
        job = service.wait(job["id"])
        assert len(job["trials"]) == 3
        assert [trial["model"] for trial in job["trials"][:2]] == search["models"]
        assert {trial["hyperparameters"]["n_epochs"] for trial in job["trials"]} == {2}

        succeeded_trials = [trial for trial in job["trials"] if trial["status"] == "succeeded"]
        best_trial = max(succeeded_trials, key=lambda trial: trial["quality"])
        # The initial weights of tiny-distilbert are too small for it to converge in two epochs.
        assert best_trial["quality"] > succeeded_trials[0]["quality"] + 0.3
        assert (job["model"], job["metrics"]["macro_f1"]) == (best_trial["model"], best_trial["quality"])
        expected_predictions = service.classify(best_trial["fine_tuned_model"], "ten")["data"]
        assert service.classify("best:1", "ten")["data"] == expected_predictions
        assert "# best:1" in service.request("GET", "/v1/models/best/card")
