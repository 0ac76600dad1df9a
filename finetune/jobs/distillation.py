"""Request defaults and unlabelled data for distillation jobs."""

from sqlalchemy import select

from finetune.data.dataset import ExampleDataset
from finetune.errors import InvalidInput
from finetune.registry.versions import Registry
from finetune.schemas.jobs import Columns, DataFile, FileFormat, JobPlan, JobRequest
from finetune.store.model_references import format_version_id
from finetune.store.storage import Storage
from finetune.store.tables import Job
from finetune.tasks import TASKS
from finetune.tasks.detection import CandidateTasks

ENGLISH_STUDENT_MODEL = "all-MiniLM-L6-v2"


def apply_teacher_settings(registry: Registry, request: JobRequest) -> JobRequest:
    """Return `request` with `teacher` pinned to a version and unset data fields copied from the teacher's job."""
    if request.teacher is None:
        return request
    teacher = registry.get_version(request.teacher)
    task = registry.get_task_name(teacher)
    if not TASKS[task].is_single_label or request.task not in (None, task):
        names = " or ".join(name for name, definition in TASKS.items() if definition.is_single_label)
        raise InvalidInput(f"Only {names} can be distilled.", "teacher")
    distillation_fields = {
        "teacher": format_version_id(teacher),
        "task": task,
        "suffix": request.suffix or f"{teacher.name[:58]}-small",
    }
    if request.training_file:
        return request.model_copy(update=distillation_fields)
    if teacher.job_id is None:
        raise InvalidInput("training_file is required because the teacher is an imported model.", "training_file")
    with registry.storage.open_session() as session:
        job = session.scalars(select(Job).filter_by(id=teacher.job_id)).one()  # a deleted job keeps its plan
    teacher_request = JobRequest.model_validate(job.request)
    teacher_plan = JobPlan.model_validate(job.plan)
    data_fields = {
        name: getattr(teacher_request, name) for name in ("training_file", "validation_file", "format", "long_text")
    }
    overrides = {name: getattr(request, name) for name in request.model_fields_set}
    return request.model_copy(update=data_fields | {"columns": teacher_plan.columns} | overrides | distillation_fields)


def open_unlabelled_dataset(storage: Storage, file: DataFile, columns: Columns) -> ExampleDataset:
    """Open `file` without targets.

    A single text column is detected automatically. Multiple text columns must match the labelled files' `columns`.
    """
    has_multiple_text_columns = isinstance(columns.text, list) or columns.text_pair is not None
    requested_columns = columns.model_copy(update={"target": None}) if has_multiple_text_columns else Columns()
    return ExampleDataset(
        [(storage.files_directory / file.id, file.filename)], None, FileFormat(), requested_columns, CandidateTasks(())
    )
