"""Hyperparameter search. A search job has no process of its own: it queues ordinary jobs as its trials.

Any worker can advance a search. The Optuna study is rebuilt from the trial jobs on every step, so the job table is the
only persistent state.
"""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial
from sqlalchemy import select
from sqlalchemy.orm import Session

from finetune.errors import TrainingFailed, is_disk_full
from finetune.jobs.disk_pauses import pause_for_disk_space
from finetune.jobs.queue import add_event, add_job, fail_job, finish_job
from finetune.registry.versions import Registry
from finetune.schemas import Json
from finetune.schemas.jobs import JobPlan, SearchPlan, TrainingConfig
from finetune.store.base_models import BaseModelStore
from finetune.store.model_references import find_version, format_version_id
from finetune.store.storage import Storage, flush_to_disk
from finetune.store.tables import ACTIVE_JOB_STATUSES, Event, Job, Version, generate_id, get_unix_time
from finetune.tasks import TASKS
from finetune.training.hyperparameters import count_steps

_PRUNED_MESSAGE = "Pruned: its validation metric is worse than the median of the earlier trials."
_MAX_FAILED_TRIALS = 3
_DEFAULT_CHOICES = {"rate": 1.0, "epochs": 1.0, "rank": 1}
_TRIAL_STATES = {"succeeded": TrialState.COMPLETE, "cancelled": TrialState.PRUNED, "failed": TrialState.FAIL}

optuna.logging.set_verbosity(optuna.logging.WARNING)


def _build_search_space(search: SearchPlan) -> dict[str, BaseDistribution]:
    """Return the search space. `rate`, `epochs` and `rank` are multipliers of the default hyperparameters."""
    return {
        "base": CategoricalDistribution(range(len(search.candidates))),
        "rate": FloatDistribution(0.25, 4, log=True),
        "epochs": FloatDistribution(0.5, 3, log=True),
        "rank": CategoricalDistribution([0.5, 1, 2, 4]),
    }


def _build_trial_plan(plan: JobPlan, search: SearchPlan, choices: Json) -> JobPlan:
    base, config = search.candidates[choices["base"]]
    overrides = {
        "learning_rate": float(f"{config.learning_rate * choices['rate']:.2g}"),
        "n_epochs": max(round(config.n_epochs * choices["epochs"]), 1),
        "lora_rank": config.lora_rank and round(config.lora_rank * choices["rank"]),
    }
    config = config.model_copy(update={name: value for name, value in overrides.items() if name not in search.fixed})
    return plan.model_copy(
        update={"name": f"{plan.name[:58]}-trial", "base": base, "recipe": config, "search": None, "is_trial": True}
    )


def select_best_trial(values: list[float], row_count: int) -> int:
    """Return the index of the highest value, or 0 unless it exceeds `values[0]` by about one standard error.

    Each value is a metric in [0, 1] or a negated loss, measured on `row_count` validation rows.
    """
    first = values[0]
    best = max(values)
    variance = -first if first < 0 else min(first, 1 - first)
    standard_error = math.sqrt(variance / (2 * row_count))
    return values.index(best) if best - first > standard_error else 0


@dataclass(frozen=True)
class _StagedCopy:
    """A copy, at `directory`, of the version directory named `source_name`."""

    source_name: str
    directory: Path


@dataclass
class _SearchState:
    """The state of a search job within one write transaction."""

    session: Session
    storage: Storage
    job: Job
    plan: JobPlan
    search: SearchPlan
    staged_copy: _StagedCopy | None

    def __post_init__(self) -> None:
        self.entries: list[Json] = self.job.result.get("trials", [])
        self.trials = [self.session.scalars(select(Job).filter_by(id=entry["id"])).one() for entry in self.entries]
        self.sign = -1 if self.search.metric == "loss" else 1
        # Validation during training reports the main metric, but no metric of generated text.
        self.curve_metric = TASKS[self.plan.task].main_metric

    def _get_objective_value(self, trial: Job) -> float:
        """Return the trial's metric, signed so that higher is better."""
        return self.sign * trial.result["metrics"][self.search.metric]

    def _build_frozen_trial(self, entry: Json, trial: Job) -> FrozenTrial:
        metric_key = f"valid_{self.curve_metric}"
        sign = -1 if self.curve_metric == "loss" else 1
        step_count = count_steps(TrainingConfig.model_validate(trial.plan["recipe"]), trial.report["rows"]["training"])
        events = self.session.scalars(select(Event.data).filter_by(job_id=trial.id).order_by(Event.serial))
        # Trials differ in step count, so intermediate values are indexed by quarter of the run (1 to 4).
        curve = {
            math.ceil(4 * data["step"] / step_count): sign * data[metric_key]
            for data in events
            if data and metric_key in data
        }
        state = _TRIAL_STATES.get(trial.status, TrialState.RUNNING)
        value = self._get_objective_value(trial) if state == TrialState.COMPLETE else None
        return create_trial(
            state=state,
            value=value,
            params=entry["choices"],
            distributions=_build_search_space(self.search),
            intermediate_values=curve,
        )

    def _build_study(self) -> optuna.Study:
        sampler = optuna.samplers.TPESampler(n_startup_trials=4, seed=(self.plan.seed + len(self.trials)) % 2**32)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.add_trials(map(self._build_frozen_trial, self.entries, self.trials))
        return study

    def _should_prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        """Return whether `trial` is below the median of its peers and has not reached its last quarter.

        A generative task's loss depends on the tokenizer, so its peers are only the trials with the same base model.
        """
        is_generative = TASKS[self.plan.task].is_generative
        peers = optuna.create_study(direction="maximize")
        peers.add_trials(
            peer for peer in study.trials if not is_generative or peer.params["base"] == trial.params["base"]
        )
        pruner = optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=2)
        return pruner.prune(peers, trial) and max(trial.intermediate_values) < 4

    def _queue_next_trial(self, study: optuna.Study) -> None:
        trial_index = len(self.trials)
        if trial_index < len(self.search.candidates):  # each base model is first tried with the default hyperparameters
            choices = _DEFAULT_CHOICES | {"base": trial_index}
        else:
            choices = study.ask(_build_search_space(self.search)).params
        plan = _build_trial_plan(self.plan, self.search, choices)
        request = self.job.request | {"metadata": {"search": self.job.id}}
        trial = Job(
            id=generate_id("ftjob"),
            status="queued",
            request=request,
            plan=plan.model_dump(),
            report=self.job.report,
            result={},
        )
        add_job(self.session, trial, plan)
        add_event(self.session, trial, "info", f"Queued: trial {trial_index + 1} of the search {self.job.id}.")
        add_event(self.session, self.job, "info", f"Trial {trial_index + 1} uses {plan.base.id}.")
        self.entries = [*self.entries, {"id": trial.id, "choices": choices}]
        self.trials = [*self.trials, trial]

    def _register_best_trial(self) -> Version | None:
        """Finish the search, or return the best trial's version if its files must be staged first."""
        versions = self.session.scalars(
            select(Version).where(Version.job_id.in_([trial.id for trial in self.trials]), ~Version.deleted)
        )
        versions_by_job_id = {version.job_id: version for version in versions}
        if not (completed_trials := [trial for trial in self.trials if trial.id in versions_by_job_id]):
            cause = next((trial.error["message"] for trial in self.trials if trial.error), "All trials were cancelled.")
            fail_job(self.session, self.job, TrainingFailed(f"No trial produced a model. {cause}"))
            return None
        values = [self._get_objective_value(trial) for trial in completed_trials]
        best = completed_trials[select_best_trial(values, self.job.report["rows"]["validation"])]
        registry = Registry(self.storage, BaseModelStore(self.storage))
        source_version = versions_by_job_id[best.id]
        if self.staged_copy is None or self.staged_copy.source_name != source_version.directory:
            return source_version
        staged_directory = self.staged_copy.directory
        version = registry.add_version(self.session, self.plan.name, self.job.id, staged_directory.name)
        version_id = format_version_id(version)
        source_id = format_version_id(source_version)
        card_path = staged_directory / "README.md"
        card_path.write_text(card_path.read_text(encoding="utf-8").replace(source_id, version_id), encoding="utf-8")
        registry.install_files(version, staged_directory)
        self.job.plan = best.plan | {"name": self.plan.name, "search": self.job.plan["search"], "is_trial": False}
        self.job.report = best.report
        self.job.result = self.job.result | best.result | {"fine_tuned_model": version_id}
        finish_job(self.session, self.job, "succeeded", f"Registered {version_id}, from {source_id}.")
        return None

    def _summarize_trial(self, entry: Json, trial: Job) -> Json:
        return entry | {
            "fine_tuned_model": trial.result.get("fine_tuned_model"),
            "latency_ms": trial.result.get("latency_ms"),
            "status": trial.status,
            "model": trial.plan["base"]["id"],
            "hyperparameters": trial.plan["recipe"],
            "quality": trial.result.get("metrics", {}).get(self.search.metric),
        }

    def advance(self) -> Version | None:
        """Prune and queue trials. Return the best version if the search can finish once that version is staged."""
        best_version = None
        study = self._build_study()
        remaining_seconds = self.job.created_at + 60 * self.search.minutes - get_unix_time()
        for trial, frozen_trial in zip(self.trials, study.trials, strict=True):
            if trial.status == "running" and self._should_prune(study, frozen_trial):
                finish_job(self.session, trial, "cancelled", _PRUNED_MESSAGE)
        statuses = [trial.status for trial in self.trials]
        has_model = "succeeded" in statuses
        has_too_many_failures = statuses.count("failed") >= _MAX_FAILED_TRIALS and not has_model
        should_stop = (remaining_seconds <= 0 and has_model) or has_too_many_failures
        lacks_disk_space = any(trial.status == "paused" and trial.error for trial in self.trials)
        # Keep one trial queued, so that any worker that becomes idle can claim it.
        needs_trial = "queued" not in statuses and len(statuses) < self.search.max_trials
        if needs_trial and not should_stop and not lacks_disk_space:
            self._queue_next_trial(study)
        elif should_stop or not set(statuses) & set(ACTIVE_JOB_STATUSES):
            for trial in self.trials:
                if trial.status in ACTIVE_JOB_STATUSES:
                    finish_job(self.session, trial, "cancelled", "The search has finished.")
            best_version = self._register_best_trial()
        finished_count = sum(trial.status not in ACTIVE_JOB_STATUSES for trial in self.trials)
        self.job.result = self.job.result | {
            "trials": list(map(self._summarize_trial, self.entries, self.trials)),
            "quality_metric": self.search.metric,
        }
        self.job.progress = {
            "step": finished_count,
            "total_steps": finished_count if self.job.finished_at else self.search.max_trials,
            "seconds_left": max(remaining_seconds, 0),
        }
        return best_version


def _advance_in_transaction(storage: Storage, job_id: str, staged_copy: _StagedCopy | None = None) -> Version | None:
    with storage.begin_transaction(use_reserve=False) as session:
        if (job := session.scalar(select(Job).filter_by(id=job_id, status="running"))) is None:
            return None
        plan = JobPlan.model_validate(job.plan)
        assert plan.search
        return _SearchState(session, storage, job, plan, plan.search, staged_copy).advance()


def _handle_copy_error(storage: Storage, job_id: str, best_version: Version, error: OSError) -> None:
    with storage.begin_transaction() as session:
        job = session.scalar(select(Job).filter_by(id=job_id, status="running"))
        best_version_id = format_version_id(best_version)
        # If the version was deleted, the next step selects the next best trial.
        if job is None or find_version(session, best_version_id) is None:
            return
        if is_disk_full(error):
            pause_for_disk_space(storage, session, job)
        else:
            fail_job(session, job, TrainingFailed(f"The best trial, {best_version_id}, could not be copied: {error}"))


def advance_search(storage: Storage, job_id: str) -> None:
    """Run one step of the search `job_id`.

    The best version is copied between two transactions, because the copy can exceed the write lock's timeout.
    """
    if (best_version := _advance_in_transaction(storage, job_id)) is None:
        return
    directory = storage.work_directory / generate_id(job_id)
    try:
        try:
            shutil.copytree(storage.models_directory / best_version.directory, directory)
            flush_to_disk(*directory.iterdir())
            _advance_in_transaction(storage, job_id, _StagedCopy(best_version.directory, directory))
        finally:
            shutil.rmtree(directory, ignore_errors=True)
    except OSError as error:
        _handle_copy_error(storage, job_id, best_version, error)
