"""Base model checkpoints, pinned to a revision and copied into the home directory for offline use."""

import hashlib
import random
import shutil
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path

from filelock import Timeout

from finetune.errors import Conflict, DamagedModel, InvalidInput, NotFound, Unreachable
from finetune.schemas.jobs import BaseModelRef
from finetune.store import hub
from finetune.store.base_files import (
    METADATA_FILES,
    METADATA_MARKER,
    PATTERNS_BY_MARKER,
    WEIGHT_FILES,
    WEIGHTS_MARKER,
    BaseModelDirectory,
    filter_names,
    has_readable_weights,
)
from finetune.store.storage import Storage, flush_to_disk
from model_cards import BASE_MODEL_CATALOG

_RETRY_DELAYS = (2, 4, 8, 16, 32, *[60] * 60)  # seconds; about an hour in total
_DELETE_TIMEOUT_SECONDS = 1


def _require_safetensors(name: str, filenames: Iterable[str]) -> None:
    if "config.json" not in filenames or not filter_names(filenames, WEIGHT_FILES):
        message = f"{name} needs config.json and model.safetensors. Other weight formats can execute code."
        raise InvalidInput(message, "model")


def _require_readable_weights(name: str, directory: Path) -> None:
    if not has_readable_weights(directory):
        raise InvalidInput(f"The safetensors files of {name} are incomplete or damaged.", "model")


def _copy_files(source: Path, filenames: list[str], directory: Path) -> None:
    for filename in filenames:
        shutil.copyfile(source / filename, directory / filename)


class BaseModelStore:
    """The stored base models.

    `model_dir` contains local checkpoints. `allowed_patterns` are glob patterns of the Hub ids that may be downloaded.
    """

    def __init__(
        self, storage: Storage, model_dir: Path | None = None, allowed_patterns: Sequence[str] = ("*",)
    ) -> None:
        self._allowed_patterns = allowed_patterns
        self._root = storage.bases_directory
        self._model_dir = model_dir.expanduser().resolve() if model_dir else None

    def get_directory(self, base: BaseModelRef) -> Path:
        return self._root / base.revision

    def _open_directory(self, base: BaseModelRef) -> BaseModelDirectory:
        return BaseModelDirectory(self.get_directory(base))

    def list_stored(self) -> list[BaseModelRef]:
        """List the stored bases, oldest first. A base is omitted if both of its markers are damaged."""
        records = []
        for path in self._root.glob(f"*/{METADATA_MARKER}"):
            directory = BaseModelDirectory(path.parent)
            with suppress(FileNotFoundError):  # deleted concurrently
                if base := directory.read_marker(METADATA_MARKER) or directory.read_marker(WEIGHTS_MARKER):
                    records.append((path.stat().st_mtime, base))
        return [base for _, base in sorted(records, key=lambda record: record[0])]

    def resolve_offline(self, name: str, revision: str | None = None) -> BaseModelRef | None:
        """Resolve `name` to a catalog entry or a stored base model, without a request to the Hub."""
        for entry in BASE_MODEL_CATALOG:
            if name in (entry.id, entry.short_name):
                if revision in (None, entry.revision):
                    return BaseModelRef(id=entry.id, revision=entry.revision, license=entry.license)
                name = entry.id
        stored_bases = self.list_stored()
        if matches := [base for base in stored_bases if base.id == name]:
            return next((base for base in reversed(matches) if revision in (None, base.revision)), None)
        renamed_base = next(
            (base for base in stored_bases if name in self._open_directory(base).read_inventory().aliases), None
        )
        return renamed_base and self.resolve_offline(renamed_base.id, revision)

    def pin(self, name: str, revision: str | None = None) -> BaseModelRef:
        """Resolve `name` to a revision, and store its config and tokenizer. `pull` downloads a Hub model's weights."""
        if source := self.find_local_directory(name):
            return self._copy_local_model(source)
        alias = None
        if (base := self.resolve_offline(name, revision)) is None:
            base, sizes = self.resolve_on_hub(name, revision)
            _require_safetensors(name, sizes)
            base = self.resolve_offline(base.id, revision) or base
            alias = name if name != base.id else None
        directory = self._open_directory(base)
        if alias or not directory.is_intact(METADATA_MARKER):
            self._download_files(base, METADATA_MARKER, alias)
        elif not self.is_complete(base):  # reject a job at submission if its weights cannot be downloaded
            self._require_downloadable(base)
            hub.require_access(base, "config.json")
        return base

    def is_complete(self, base: BaseModelRef) -> bool:
        """Return whether every file of the base is stored at its full size."""
        return all(map(self._open_directory(base).is_intact, PATTERNS_BY_MARKER))

    def pull(self, base: BaseModelRef) -> Path:
        """Download whichever files are missing or truncated, and return the base's directory."""
        directory = self._open_directory(base)
        if not self.is_complete(base):
            with directory.get_lock(WEIGHTS_MARKER):
                for marker in PATTERNS_BY_MARKER:
                    if not directory.is_intact(marker):
                        self._download_files(base, marker)
        return directory.path

    def pull_with_retries(self, base: BaseModelRef, on_retry: Callable[[str], object]) -> Path:
        """Call `pull`, with exponential backoff after transient errors. `on_retry` receives a message for each."""
        for delay in _RETRY_DELAYS:
            try:
                return self.pull(base)
            except Unreachable as error:
                on_retry(f"{error} Retrying the download in about {delay} s.")
                time.sleep(delay * random.uniform(0.75, 1.25))
        return self.pull(base)

    def repair(self, base: BaseModelRef) -> Path:
        """Call `pull`. A base with no recorded file sizes is also compared with the Hub, if that is reachable."""
        self.pull(base)
        directory = self._open_directory(base)
        if not filter_names(directory.read_inventory().sizes, METADATA_FILES):
            with directory.get_lock(WEIGHTS_MARKER), suppress(Unreachable, InvalidInput):
                self._download_files(base, METADATA_MARKER)
        return self.pull(base)

    def delete(self, base_id: str) -> None:
        """Remove every stored revision of `base_id`, or none of them if one is being downloaded."""
        directories = [self._open_directory(base) for base in self.list_stored() if base.id == base_id]
        if not directories:
            raise NotFound(f"There is no stored base {base_id!r}.")
        with ExitStack() as locks:
            try:
                for directory in directories:
                    for marker in (WEIGHTS_MARKER, METADATA_MARKER):
                        locks.enter_context(directory.get_lock(marker).acquire(timeout=_DELETE_TIMEOUT_SECONDS))
            except Timeout:
                raise Conflict(f"{base_id} is being downloaded. Delete it when the download has ended.") from None
            for directory in directories:
                with suppress(FileNotFoundError):  # deleted concurrently
                    # Delete the weights first, so that an interrupted deletion leaves a marker and can be retried.
                    for path in directory.path.glob("*.safetensors"):
                        path.unlink()
                    shutil.rmtree(directory.path)

    def resolve_on_hub(self, name: str, revision: str | None) -> tuple[BaseModelRef, dict[str, int | None]]:
        """Resolve a name on the Hub, and return the base with the size of each of its files."""
        name = next((entry.id for entry in BASE_MODEL_CATALOG if entry.short_name == name), name)
        self._require_allowed(name)
        return hub.fetch_listing(name, revision)

    def _require_allowed(self, name: str, aliases: Iterable[str] = ()) -> None:
        short_names = [entry.short_name for entry in BASE_MODEL_CATALOG if entry.id == name]
        if not filter_names([name, *short_names, *aliases], self._allowed_patterns):
            raise InvalidInput(
                f"{name!r} is not stored here, and FINETUNE_ALLOWED_BASES forbids its download.", "model"
            )

    def _require_downloadable(self, base: BaseModelRef, aliases: Iterable[str] = ()) -> None:
        if not base.on_hub:
            advice = f"Put the same files under FINETUNE_MODEL_DIR, and run `finetune pull {base.id}`."
            raise DamagedModel(f"The stored files of the base {base.id} are missing or truncated. {advice}")
        self._require_allowed(base.id, [*aliases, *self._open_directory(base).read_inventory().aliases])

    def _download_files(self, base: BaseModelRef, marker: str, alias: str | None = None) -> None:
        aliases = [alias] if alias else []
        self._require_downloadable(base, aliases)
        sizes = hub.fetch_listing(base.id, base.revision)[1]
        _require_safetensors(base.id, sizes)
        self._store_files(base, marker, sizes, partial(hub.download_files, base), aliases)

    def _store_files(
        self,
        base: BaseModelRef,
        marker: str,
        sizes: Mapping[str, int | None],
        fetch_files: Callable[[list[str], Path], None],
        aliases: Iterable[str] = (),
    ) -> None:
        """Fetch the files of `marker` whose stored size differs from `sizes`, then write the marker.

        For `WEIGHTS_MARKER`, the caller holds that marker's lock.
        """
        directory = self._open_directory(base)
        metadata_lock = directory.get_lock(METADATA_MARKER)
        filenames = filter_names(sizes, PATTERNS_BY_MARKER[marker])
        with metadata_lock if marker == METADATA_MARKER else nullcontext():
            directory.path.mkdir(exist_ok=True)
            stale_filenames = [name for name in filenames if not sizes[name] or directory.get_size(name) != sizes[name]]
            if stale_filenames and marker == WEIGHTS_MARKER:
                (directory.path / WEIGHTS_MARKER).unlink(missing_ok=True)
            if marker == METADATA_MARKER and directory.read_marker(METADATA_MARKER):
                # Record the expected sizes first, so that an interrupted repair is detected.
                directory.record_sizes({name: size for name in stale_filenames if (size := sizes[name])})
            for filename in stale_filenames:
                (directory.path / filename).unlink(missing_ok=True)
            fetch_files(stale_filenames, directory.path)
            if marker == WEIGHTS_MARKER:
                _require_readable_weights(base.id, directory.path)
            flush_to_disk(*(directory.path / filename for filename in filenames))
            with metadata_lock:
                directory.record_sizes({name: (directory.path / name).stat().st_size for name in filenames}, aliases)
                if directory.read_marker(marker) is None:
                    directory.write_json(marker, base)

    def find_local_directory(self, name: str) -> Path | None:
        """Return the subdirectory `name` of `model_dir`, or None if it does not exist or resolves outside it."""
        if self._model_dir is None:
            return None
        try:
            path = (self._model_dir / name).resolve()
            return path if path.is_dir() and self._model_dir in path.parents else None
        except (OSError, ValueError):  # `name` is not a valid path
            return None

    def _copy_local_model(self, source: Path) -> BaseModelRef:
        """Copy a local checkpoint into the store. Its revision is a hash of its name and content."""
        assert self._model_dir
        name = source.relative_to(self._model_dir).as_posix()
        filenames = filter_names([path.name for path in source.iterdir()], METADATA_FILES + WEIGHT_FILES)
        _require_safetensors(name, filenames)
        digest = hashlib.sha256(name.encode())
        for filename in filenames:
            with (source / filename).open("rb") as content:
                digest.update(filename.encode() + hashlib.file_digest(content, "sha256").digest())
        base = BaseModelRef(id=name, revision=digest.hexdigest()[:40], on_hub=False)
        sizes = {filename: (source / filename).stat().st_size for filename in filenames}
        directory = self._open_directory(base)
        with directory.get_lock(WEIGHTS_MARKER):
            if not self.is_complete(base) or directory.read_inventory().sizes != sizes:
                _require_readable_weights(name, source)
                for marker in PATTERNS_BY_MARKER:
                    self._store_files(base, marker, sizes, partial(_copy_files, source))
        return base
