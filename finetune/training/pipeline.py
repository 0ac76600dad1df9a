"""The stages of a training job: tokenize, train, evaluate, refit, and write a directory that can be registered."""

import json
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from finetune.data.dataset import ExampleDataset
from finetune.data.statistics import find_report_error
from finetune.errors import TrainingFailed
from finetune.models.base import AdaptedModel
from finetune.models.loader import read_config, read_tokenizer
from finetune.models.tokenizer import TextTokenizer
from finetune.ops.compute import ComputeConfig
from finetune.pluralization import format_count
from finetune.registry.artifact import Artifact
from finetune.registry.input_hashes import save_input_hashes
from finetune.schemas import Json, Metrics, Schema
from finetune.schemas.jobs import JobPlan
from finetune.schemas.manifest import EVALUATION_FILE, MANIFEST_FILE, EvaluationSummary, Manifest
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks.base import EvalOutputs
from finetune.tasks.encoder import EncoderTask
from finetune.tasks.generative import GenerativeTask
from finetune.tasks.ngram_table import save_ngram_table
from finetune.training.checkpoints import CheckpointManager
from finetune.training.dataset import EncodedDataset, write_dataset
from finetune.training.diagnostics import diagnose_training
from finetune.training.distillation import DistillationObjective, Teacher
from finetune.training.evaluation import assess_model, attach_texts, build_detailed_evaluation, measure_latency_ms
from finetune.training.hyperparameters import count_steps
from finetune.training.label_errors import LabelErrorTracker, confirm_wrong_labels
from finetune.training.objective import Objective
from finetune.training.process_group import ProcessGroup
from finetune.training.progress import Progress, ProgressListener
from finetune.training.rare_labels import oversample_rare_labels
from finetune.training.resumable_run import ResumableRun
from finetune.training.tokenization import TokenizationStatistics, build_task, encode_dataset
from finetune.training.trainer import TrainingHistory, evaluate_model
from finetune.training.verification import compute_fingerprint, load_verified_model, reload_model, select_serving_model

_MAX_SAMPLE_LOGITS = 20_000_000  # rows x labels, which bounds the memory of an evaluation
_MIN_REFIT_FRACTION = 0.5


class _EvaluationState(Schema):
    """The results of the first training run, which a refit does not change. Checkpoints store these fields by name."""

    assessment: EvaluationSummary
    evaluation: Json
    spec: TaskSpec
    advice: list[str]
    best_step: int
    refit_steps: int
    wrong_label_candidates: list[Json] | None = None  # for the refitted model to confirm


class TrainingPipeline:
    """Runs one job's plan on one rank, and writes the model to `output_directory`.

    Args:
        plan: The job's resolved settings.
        dataset: The training and validation examples.
        base: The base model.
        parent: The version whose training is continued, if any.
        workspace: This rank's temporary directory.
        listener: Receives the events and updates of the main process.
        checkpoint_manager: Saves checkpoints, and holds the one to resume from.
        process_group: The ranks of the job.
    """

    def __init__(
        self,
        plan: JobPlan,
        dataset: ExampleDataset,
        base: Artifact,
        parent: Artifact | None,
        workspace: Path,
        listener: ProgressListener,
        checkpoint_manager: CheckpointManager,
        process_group: ProcessGroup,
    ) -> None:
        self.plan = plan
        self.dataset = dataset
        self.report = dataset.report
        self.base = base
        self.parent = parent
        self.workspace = workspace
        self.output_directory = workspace / "model"
        self._checkpoint_manager = checkpoint_manager
        self._process_group = process_group
        self._progress = Progress(listener if process_group.is_main_process else None)

        hf_tokenizer = read_tokenizer(base.weights_directory)
        _, model_config = read_config(base.weights_directory)
        if len(hf_tokenizer) > model_config.vocab_size:
            raise TrainingFailed(
                f"The checkpoint's tokenizer has {len(hf_tokenizer)} tokens, which exceeds the model's "
                f"vocab_size={model_config.vocab_size}.",
                "model",
            )
        hf_tokenizer.save_pretrained(self.output_directory)
        tokenizer = TextTokenizer.from_directory(self.output_directory)
        self.task = build_task(plan, dataset, base.weights_directory, hf_tokenizer, tokenizer)
        self._teacher: Teacher | None = None

        self._resumable_run = ResumableRun(
            plan, base.weights_directory, parent, checkpoint_manager, self._progress, process_group
        )
        self.compute = self._resumable_run.compute
        checkpoint = checkpoint_manager.resume_checkpoint
        stored_state = checkpoint.state.get("measured") if checkpoint else None
        self._evaluation_state = _EvaluationState(**stored_state) if stored_state else None

    def set_teacher(self, teacher: Artifact, unlabelled_dataset: ExampleDataset | None) -> None:
        """Train by distillation from `teacher`. Call this before `run`."""
        self._teacher = Teacher(self.task, self.base, teacher, unlabelled_dataset)

    @property
    def _output_artifact(self) -> Artifact:
        weights_directory = self.base.weights_directory if self.plan.tuning == "lora" else self.output_directory
        precision = self._resumable_run.forward_compute.precision
        return Artifact(self.plan.name, weights_directory, self.output_directory, self.task.spec, precision)

    def run(self, on_training_start: Callable[[], object]) -> Manifest | None:
        """Run all stages, and return the manifest on the main process and None on other ranks."""
        training_rows, validation_rows = self._prepare_rows()
        labelled_rows = training_rows
        if self.plan.teacher:
            # Unlabelled rows are stored after all labelled ones.
            labelled_rows = training_rows.select(training_rows.indexes[training_rows.indexes < self.report.rows.used])
        self._report_start(len(training_rows))
        on_training_start()
        if self._evaluation_state is None:
            self._evaluation_state = self._train_and_evaluate(training_rows, validation_rows, labelled_rows)
        state = self._evaluation_state
        self.task = self.task.with_spec(state.spec)
        if state.refit_steps:
            self._refit(state, training_rows.concatenate(validation_rows), labelled_rows)
        return self._write_metadata(state) if self._process_group.is_main_process else None

    def get_result_fields(self) -> Json:
        """Return the training statistics for the job's `result`."""
        progress = self._progress
        state = self._evaluation_state
        return {
            "precision": self.compute.precision,
            "device": self.compute.device.type,
            "cuda_graphs": self._resumable_run.uses_graphs,
            "steps": progress.step,
            "best_step": state.best_step if state else None,
            "trained_tokens": progress.tokens,
            "train_seconds": progress.seconds,
            "examples_per_second": progress.examples / progress.seconds,
            **(state.assessment.get_coverage_fields() if state else {}),
        }

    def _prepare_rows(self) -> tuple[EncodedDataset, EncodedDataset]:
        """Tokenize the data set, publish the completed data report, and return the training and validation rows."""
        task = self.task
        statistics = TokenizationStatistics(task)
        if self._teacher:
            encoded_rows = self._teacher.encode_dataset(self.dataset, statistics)
        else:
            encoded_rows = encode_dataset(self.dataset, task.encode_examples, statistics)
        training_rows, validation_rows = write_dataset(encoded_rows, self.workspace / "rows.arrow", task.target_dtype)
        self.task = task.with_spec(statistics.build_spec())
        self.report = statistics.build_report(self.dataset.report)
        self._progress.update(report=self.report.model_dump())
        if error := find_report_error(self.report):
            raise error
        if not self._checkpoint_manager.resume_checkpoint:
            for warning in self.report.warnings:
                self._progress.log_event(warning, "warn")
        if isinstance(task, GenerativeTask):
            shuffled_rows = training_rows.sample(len(training_rows))
            save_ngram_table(map(task.get_first_target, shuffled_rows), self.output_directory)
        return training_rows, validation_rows

    def _report_start(self, row_count: int) -> None:
        precision = self.compute.precision
        device = self.compute.device.type
        self._progress.update(result={"precision": precision, "device": device})
        if checkpoint := self._checkpoint_manager.resume_checkpoint:
            self._progress.load_state_dict(checkpoint.state["progress"])
        else:
            self._progress.log_event(f"Training on {format_count(row_count, 'row')}, in {precision} on {device}.")

    def _train_and_evaluate(
        self, training_rows: EncodedDataset, validation_rows: EncodedDataset, labelled_rows: EncodedDataset
    ) -> _EvaluationState:
        """Train with validation, evaluate the saved model on the main process, and broadcast the results."""
        config = self.plan.recipe
        definition = self.task.definition
        max_rows = _MAX_SAMPLE_LOGITS // max(self.task.head_output_count, 1)
        selection_rows = validation_rows.sample(min(definition.selection_row_limit, max_rows))
        evaluation_rows = (validation_rows or labelled_rows).sample(min(definition.evaluation_row_limit, max_rows))
        training_rows = oversample_rare_labels(self.task, training_rows)

        step_count = count_steps(config, len(training_rows))
        max_refit_steps = 0
        if config.refit and validation_rows:
            max_refit_steps = count_steps(config, len(training_rows) + len(validation_rows))
        if not self._checkpoint_manager.resume_checkpoint:
            self._progress.set_remaining_steps(step_count + max_refit_steps)
        tracker = None
        # A student's margins reflect its teacher's logits as well as the labels.
        if definition.is_single_label and not self.plan.teacher:
            tracker = LabelErrorTracker(len(training_rows.arrow_dataset))
        history, fingerprint = self._train(training_rows, selection_rows or None, step_count, evaluation_rows, tracker)

        # With few validation rows, an early best step is often noise, so the refit's length has a lower bound.
        refit_steps = math.ceil(max(history.best_step / step_count, _MIN_REFIT_FRACTION) * max_refit_steps)
        self._progress.set_remaining_steps(refit_steps)
        state = None
        if self._process_group.is_main_process:
            advice = list(diagnose_training(history))
            for message in advice:
                self._progress.log_event(message, "warn")
            self._progress.log_event("Evaluating the saved model.")
            candidates = tracker.get_candidates() if tracker else None
            model, precision_check = self._load_serving_model(fingerprint, evaluation_rows)
            summary, evaluation = self._evaluate(model, history.best_eval_outputs, evaluation_rows)
            summary.precision_check = precision_check
            summary.held_out = bool(validation_rows)
            summary.before_refit = bool(refit_steps)
            if not refit_steps:
                evaluation |= self._list_wrong_labels(model, candidates, labelled_rows)
            state = _EvaluationState(
                assessment=summary,
                evaluation=evaluation,
                spec=self.task.spec,
                advice=advice,
                best_step=history.best_step or step_count,
                refit_steps=refit_steps,
                wrong_label_candidates=candidates,
            )
        state = self._process_group.broadcast_object(state)
        assert state is not None
        return state

    def _refit(self, state: _EvaluationState, all_rows: EncodedDataset, labelled_rows: EncodedDataset) -> None:
        """Train again from the initial weights, on the training and validation rows together."""
        self._progress.log_event(f"Training again on all {len(all_rows)} rows, including the validation rows.")
        _, fingerprint = self._train(
            oversample_rare_labels(self.task, all_rows), None, state.refit_steps, labelled_rows
        )
        if self._process_group.is_main_process:
            compute = self._resumable_run.forward_compute
            model = load_verified_model(self.task, self._output_artifact, compute, labelled_rows, fingerprint)
            state.evaluation |= self._list_wrong_labels(model, state.wrong_label_candidates, labelled_rows)

    def _train(
        self,
        training_rows: EncodedDataset,
        validation_rows: EncodedDataset | None,
        step_count: int,
        fingerprint_rows: EncodedDataset,
        tracker: LabelErrorTracker | None = None,
    ) -> tuple[TrainingHistory, np.ndarray]:
        """Train, calibrate and save a model. Return its fingerprint instead of the model, so its memory is freed."""
        task = self.task
        extra_state = {"measured": self._evaluation_state.model_dump() if self._evaluation_state else None}
        objective = DistillationObjective(task) if self.plan.teacher else Objective(task)
        trainable_model, history = self._resumable_run.fit(
            objective, self.report, training_rows, validation_rows, step_count, tracker, extra_state
        )
        if tracker:
            tracker.gather_tables(self._process_group)
        if history.best_eval_outputs:
            self.task = task.with_spec(task.calibrate(history.best_eval_outputs))
        if not self._process_group.is_main_process:
            return history, np.empty(0)
        trainable_model.head_scale /= self.task.spec.temperature
        trainable_model.save(self.output_directory, self.plan.base)
        return history, compute_fingerprint(self.task, trainable_model.build_model(), fingerprint_rows)

    def _load_serving_model(self, fingerprint: np.ndarray, rows: EncodedDataset) -> tuple[AdaptedModel, Metrics]:
        """Load the saved model in its serving precision, and return it with the metrics of the precision check.

        The saved files are verified in the training precision. That needs an extra load only if the check does not
        load that precision itself.
        """
        training_compute = self._resumable_run.forward_compute
        is_verified = False

        def load_model(compute: ComputeConfig) -> AdaptedModel:
            nonlocal is_verified
            if compute != training_compute:
                return reload_model(self._output_artifact, compute)
            is_verified = True
            return load_verified_model(self.task, self._output_artifact, compute, rows, fingerprint)

        model, precision_check = select_serving_model(
            self.task, load_model, rows, self.plan.precision, self._resumable_run.supports_fp16
        )
        if not is_verified:
            load_model(training_compute)
        if precision_check and model.backbone.compute.precision == "fp32":
            self._progress.log_event("Reduced precision degrades the validation result, so fp32 is served.")
        return model, precision_check

    def _evaluate(
        self, model: AdaptedModel, eval_outputs: EvalOutputs | None, rows: EncodedDataset
    ) -> tuple[EvaluationSummary, Json]:
        """Return the summary and the detailed evaluation of `model` on `rows`.

        `eval_outputs` are those of the best checkpoint. A generative task, which is not calibrated afterwards, reuses
        them if they have the same rows and precision.
        """
        task = self.task
        is_same_model = task.definition.is_generative and model.backbone.compute == self._resumable_run.forward_compute
        if eval_outputs is None or len(eval_outputs.losses) != len(rows) or not is_same_model:
            eval_outputs = evaluate_model(task, model, rows)
        summary = assess_model(task, model, eval_outputs, rows, self.report, self.base)
        summary.latency_ms = measure_latency_ms(task, model, rows) if self.plan.is_trial else None
        summary.teacher = self._teacher.compute_metrics(rows) if self._teacher else {}
        if not isinstance(task, EncoderTask):
            return summary, {}
        return summary, build_detailed_evaluation(task, eval_outputs, rows, self.dataset)

    def _list_wrong_labels(self, model: AdaptedModel, candidates: list[Json] | None, rows: EncodedDataset) -> Json:
        if candidates is None:
            return {}
        assert isinstance(self.task, EncoderTask)
        wrong_labels = confirm_wrong_labels(self.task, model, candidates, rows)
        attach_texts(wrong_labels, self.dataset)
        return {"wrong_labels": wrong_labels}

    def _write_metadata(self, state: _EvaluationState) -> Manifest:
        """Report the final warnings, and write the manifest, the evaluation file and the input hashes."""
        summary = state.assessment
        warnings = []
        if not summary.held_out:
            warnings.append("The file is too small to hold rows out, so the metrics are on training rows.")
        if unmeasured := summary.unmeasured_labels:
            warnings.append(
                f"The metrics do not cover {len(unmeasured):,} of the {len(state.spec.labels or ()):,} labels, for "
                f"lack of validation rows: {unmeasured[:10]}. Add rows, or give a validation file."
            )
        if not summary.beats_baseline:
            warnings.append(f"This model does not beat its baseline, {summary.baseline_name}.")
        for warning in warnings:
            self._progress.log_event(warning, "warn")
        self.report = self.report.add_warnings(state.advice + warnings)

        manifest = Manifest(base=self.plan.base, tuning=self.plan.tuning, spec=state.spec, assessment=summary)
        (self.output_directory / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
        (self.output_directory / EVALUATION_FILE).write_text(json.dumps(state.evaluation), encoding="utf-8")
        parent_directory = self.parent.directory if self.parent else None
        save_input_hashes(self.dataset, summary.before_refit, parent_directory, self.output_directory)
        return manifest
