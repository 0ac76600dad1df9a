"""The registry of model versions and aliases."""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, cast

from sqlalchemy import func, select, tuple_
from sqlalchemy.orm import Session

from finetune.errors import Conflict, DamagedModel, InvalidInput, NotFound
from finetune.models.loader import read_config
from finetune.registry.artifact import Artifact
from finetune.schemas import TaskName
from finetune.schemas.jobs import BaseModelRef, Columns, FileFormat, JobPlan
from finetune.schemas.manifest import MANIFEST_FILE, Manifest
from finetune.store.base_models import BaseModelStore
from finetune.store.model_references import DEFAULT_ALIAS, LIVE_VERSIONS, find_version, format_version_id
from finetune.store.storage import Storage, flush_to_disk
from finetune.store.tables import ACTIVE_JOB_STATUSES, Alias, Job, Version
from finetune.tasks import list_task_names
from finetune.tasks.base import Task
from model_cards import BASE_MODEL_CATALOG


@lru_cache(maxsize=4096)
def _read_manifest(directory: Path) -> Manifest:
    try:
        values = json.loads((directory / MANIFEST_FILE).read_bytes())
        if values["format"] > Manifest.model_fields["format"].default:
            raise Conflict("This model was written by a newer release. Upgrade finetune.", "model")
        return Manifest.model_validate(values)
    except (FileNotFoundError, ValueError, TypeError, KeyError) as error:
        message = f"The model's {MANIFEST_FILE} is missing or damaged, in models/{directory.name}."
        raise DamagedModel(f"{message} Restore it from a backup, or delete the version.", "model") from error


class FileLayout(NamedTuple):
    """The columns and format of a version's training file. Both are None for an imported version."""

    columns: Columns | None = None
    format: FileFormat | None = None


def _require_version(version: Version | None, reference: str) -> Version:
    if version is None:
        raise NotFound(f"There is no model {reference!r}. GET /v1/models lists the models.", "model")
    return version


def validate_model_name(name: str | None, param: str) -> None:
    """Raise `InvalidInput` for the request field `param` if `name` is reserved for a base model."""
    if any(name == entry.short_name for entry in BASE_MODEL_CATALOG):
        raise InvalidInput(f"{name!r} is the name of a base. Choose another {param}.", param)


class Registry:
    """Looks up, adds and deletes versions and aliases, and locates their files."""

    def __init__(self, storage: Storage, base_models: BaseModelStore) -> None:
        self.storage = storage
        self.base_models = base_models
        self._version_cache: dict[str, Version] = {}

    def find_version(self, reference: str) -> Version | None:
        """Return the version that `reference` resolves to, or None.

        Results are cached unless the database is shared with other replicas. The cache stays valid because jobs only
        add versions, and every other write goes through `_write_and_invalidate`.
        """
        cache = {} if self.storage.is_shared else self._version_cache
        if reference not in cache:
            with self.storage.open_session() as session:
                if (version := find_version(session, reference)) is None:
                    return None
                cache[reference] = version
        return cache[reference]

    def get_cached_version(self, reference: str) -> Version | None:
        """Return the cached version for `reference` without querying the database, or None."""
        return self._version_cache.get(reference)

    @contextmanager
    def _write_and_invalidate(self) -> Iterator[Session]:
        with self.storage.begin_transaction() as session:
            yield session
        # Replace the dict instead of clearing it, so that a concurrent lookup stores its stale result in the old one.
        self._version_cache = {}

    def get_version(self, reference: str) -> Version:
        """Return the version that `reference` resolves to, or raise `NotFound`."""
        return _require_version(self.find_version(reference), reference)

    def resolve_model(self, reference: str) -> Version | BaseModelRef:
        """Resolve `reference` to a version, falling back to a catalog or locally stored base model."""
        version = self.find_version(reference)
        return version or self.base_models.resolve_offline(reference) or _require_version(version, reference)

    def list_versions(self, after: tuple[str, int] | None = None, limit: int | None = None) -> list[Version]:
        """Return live versions ordered by (name, number), starting after the cursor `after`."""
        query = LIVE_VERSIONS.order_by(Version.name, Version.number).limit(limit)
        if after:
            query = query.where(tuple_(Version.name, Version.number) > after)
        with self.storage.open_session() as session:
            return list(session.scalars(query))

    def get_aliases(self, versions: Sequence[Version]) -> list[list[str]]:
        """Return the sorted alias names of each of `versions`."""
        aliases = defaultdict(list)
        with self.storage.open_session() as session:
            for row in session.scalars(select(Alias).where(Alias.name.in_({version.name for version in versions}))):
                aliases[row.name, row.number].append(row.alias)
        return [sorted(aliases[version.name, version.number]) for version in versions]

    def get_file_layouts(self, versions: Sequence[Version]) -> list[FileLayout]:
        query = select(Job.id, Job.plan["columns"], Job.plan["format"])
        with self.storage.open_session() as session:
            rows = session.execute(query.where(Job.id.in_([version.job_id for version in versions])))
            layouts = {
                job_id: FileLayout(Columns(**columns), FileFormat(**file_format))
                for job_id, columns, file_format in rows
            }
        return [layouts.get(version.job_id or "", FileLayout()) for version in versions]

    def get_directory(self, version: Version) -> Path:
        return self.storage.models_directory / version.directory

    def get_manifest(self, version: Version) -> Manifest:
        return _read_manifest(self.get_directory(version))

    def get_task_name(self, model: Version | BaseModelRef) -> TaskName:
        if isinstance(model, Version):
            return self.get_manifest(model).spec.task
        catalog_task = next((entry.task for entry in BASE_MODEL_CATALOG if entry.id == model.id), None)
        if catalog_task:
            return cast(TaskName, catalog_task)
        family, _ = read_config(self.base_models.get_directory(model))
        return list_task_names(family.architecture)[0]

    def get_required_base(self, model: Version | BaseModelRef) -> BaseModelRef | None:
        """Return the base model needed to serve `model`, or None for a full fine-tune."""
        if isinstance(model, BaseModelRef):
            return model
        manifest = self.get_manifest(model)
        return None if manifest.tuning == "full" else manifest.base

    def load_task(self, version: Version) -> Task:
        """Load a version's task and tokenizer without loading its weights."""
        directory = self.get_directory(version)
        manifest = self.get_manifest(version)
        precision = manifest.assessment.precision
        return Artifact(format_version_id(version), directory, directory, manifest.spec, precision).load_task()

    def fetch_artifact(self, model: Version | BaseModelRef) -> Artifact:
        """Return the artifact of `model`, downloading its base model if that is not stored locally."""
        if isinstance(model, BaseModelRef):
            # Use fp32, because no precision check has validated a lower precision for a base model.
            return Artifact(model.id, self.base_models.pull(model), None, None, "fp32")
        directory = self.get_directory(model)
        manifest = self.get_manifest(model)
        weights_directory = directory if manifest.tuning == "full" else self.base_models.pull(manifest.base)
        return Artifact(
            format_version_id(model), weights_directory, directory, manifest.spec, manifest.assessment.precision
        )

    def add_version(self, session: Session, name: str, job_id: str | None, directory_name: str) -> Version:
        """Add the next version of `name` to `session`. The first live version gets the default alias.

        The caller must call `install_files` and then commit the session.
        """
        last_number = session.scalar(select(func.max(Version.number)).filter_by(name=name)) or 0
        is_first = session.scalar(LIVE_VERSIONS.filter_by(name=name)) is None
        version = Version(name=name, number=last_number + 1, job_id=job_id, directory=directory_name)
        session.add(version)
        session.flush()
        if is_first:
            session.add(Alias(name=name, alias=DEFAULT_ALIAS, number=version.number))
        return version

    def install_files(self, version: Version, staging_directory: Path) -> None:
        """Flush `staging_directory` to disk and atomically rename it to the version's directory."""
        flush_to_disk(*staging_directory.iterdir(), staging_directory)
        staging_directory.rename(self.get_directory(version))
        flush_to_disk(self.storage.models_directory)

    def set_alias(self, name: str, alias: str, number: int, expected_version: Version | None = None) -> Version:
        """Point `alias` at version `number` of `name`.

        If `expected_version` is set, this is a compare-and-swap: it raises `Conflict` if the alias points at another
        version.
        """
        with self._write_and_invalidate() as session:
            if (
                expected_version
                and (row := session.get(Alias, (name, alias)))
                and row.number != expected_version.number
            ):
                raise Conflict(f"{name}@{alias} moved during the comparison. Try again.")
            version = _require_version(find_version(session, f"{name}:{number}"), f"{name}:{number}")
            session.merge(Alias(name=name, alias=alias, number=number))
        return version

    def delete_alias(self, name: str, alias: str) -> None:
        with self._write_and_invalidate() as session:
            if (row := session.get(Alias, (name, alias))) is None:
                raise NotFound(f"There is no alias {name}@{alias}.")
            session.delete(row)

    def delete_version(self, reference: str) -> None:
        """Delete a version that no alias and no active job references."""
        with self._write_and_invalidate() as session:
            version = _require_version(find_version(session, reference), reference)
            if aliases := self.get_aliases([version])[0]:
                raise Conflict(f"{version.name}@{aliases[0]} points to {reference}. Move or delete that alias first.")
            for job_id, plan in session.execute(select(Job.id, Job.plan).where(Job.status.in_(ACTIVE_JOB_STATUSES))):
                if format_version_id(version) in (plan["parent"], plan.get("teacher")):
                    raise Conflict(f"The job {job_id} depends on {reference}. Wait for it to end, or cancel it.")
            version.deleted = True
        shutil.rmtree(self.get_directory(version), ignore_errors=True)

    def delete_base(self, base_id: str) -> None:
        """Delete every stored revision of a base that no version and no unfinished job needs."""
        with self.storage.begin_transaction() as session:
            for version in session.scalars(LIVE_VERSIONS):
                with suppress(DamagedModel):  # a damaged version cannot be served even if its base is kept
                    base = self.get_required_base(version)
                    if base and base.id == base_id:
                        raise Conflict(f"{format_version_id(version)} is an adapter of {base_id}. Delete it first.")
            for job_id, plan_values in session.execute(
                select(Job.id, Job.plan).where(Job.status.in_(ACTIVE_JOB_STATUSES))
            ):
                plan = JobPlan.model_validate(plan_values)
                candidates = plan.search.candidates if plan.search else []
                if base_id in (plan.base.id, *(base.id for base, _ in candidates)):
                    raise Conflict(f"The job {job_id} needs {base_id}. Wait for it to end, or cancel it.")
        self.base_models.delete(base_id)
