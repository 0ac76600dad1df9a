"""Batch inference over JSONL files of requests.

Results are written to disk one chunk at a time, so a restart repeats at most one chunk.
"""

import asyncio
import logging
import secrets
import shutil
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import orjson
from sqlalchemy import select
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from finetune.data.readers import unpack_file
from finetune.data.readers.compression import get_size
from finetune.data.readers.text import TextFile
from finetune.errors import Conflict, DiskFull, FinetuneError, is_disk_full
from finetune.schemas import Json
from finetune.store.database import get_database_time, get_row
from finetune.store.disk_reserve import get_free_bytes
from finetune.store.storage import Storage, flush_to_disk
from finetune.store.tables import ACTIVE_BATCH_STATUSES, Batch, File, WebhookEvent, generate_id, get_unix_time
from finetune.store.uploads import add_file, remove_upload
from finetune.thread_pools import run_file_task

logger = logging.getLogger(__name__)
MAX_BATCH_REQUESTS = 50_000
MAX_BATCH_FILE_BYTES = 200 << 20
_CHUNK_REQUESTS = 256
_MAX_CONCURRENT_REQUESTS = 48
_MAX_REPORTED_ERRORS = 100
_LEASE_SECONDS = 30
_POLL_INTERVAL_SECONDS = 5

# Takes an endpoint and a request body, and returns the HTTP status and the response body.
RequestHandler = Callable[[str, Json], Awaitable[tuple[int, Json]]]


def _set_status(session: Session, batch: Batch, status: str, **details: object) -> None:
    """Set the status and its timestamp, and enqueue a webhook event if the status is terminal."""
    batch.status = status
    batch.details = batch.details | {f"{status}_at": get_unix_time()} | details
    if status not in ACTIVE_BATCH_STATUSES:
        session.add(WebhookEvent(id=generate_id("evt"), type=f"batch.{status}", subject=batch.id))


def create_batch(storage: Storage, file_id: str, endpoint: str, metadata: Json | None) -> Batch:
    with storage.begin_transaction() as session:
        get_row(session, File, file_id, "input_file_id")
        fields = {"input_file_id": file_id, "endpoint": endpoint, "details": {"metadata": metadata}}
        batch = Batch(id=generate_id("batch"), status="validating", **fields)
        session.add(batch)
    return batch


def cancel_batch(storage: Storage, batch_id: str) -> Batch:
    with storage.begin_transaction() as session:
        batch = get_row(session, Batch, batch_id)
        if batch.status in ("completed", "failed"):
            raise Conflict(f"The batch has already {batch.status}, so it cannot be cancelled.")
        if batch.status in ("validating", "in_progress"):
            _set_status(session, batch, "cancelling")
            if not batch.lease_ends:  # no runner has claimed it, so there are no results to collect
                _set_status(session, batch, "cancelled")
    return batch


def _read_requests(storage: Storage, batch: Batch) -> Iterator[tuple[int, object]]:
    """Yield the line number and parsed value of each non-blank line. The value is None for invalid JSON."""
    source = unpack_file(storage.files_directory / batch.input_file_id, "The file")
    if get_size(source) > MAX_BATCH_FILE_BYTES:
        raise FinetuneError(f"The file is over {MAX_BATCH_FILE_BYTES >> 20} MB.")
    input_file = TextFile(source, "The file", "utf-8")
    for line_number, line in enumerate(input_file.iter_lines(), 1):
        if line.strip():
            try:
                yield line_number, orjson.loads(line)
            except orjson.JSONDecodeError:
                yield line_number, None


def _validate_input_file(storage: Storage, batch: Batch) -> tuple[int, list[Json]]:
    """Return the number of valid requests and the validation errors."""
    custom_ids: set[str] = set()
    errors: list[tuple[int | None, str]] = []
    try:
        for request_index, (line_number, request) in enumerate(_read_requests(storage, batch)):
            if request_index == MAX_BATCH_REQUESTS:
                raise FinetuneError(f"The file has over {MAX_BATCH_REQUESTS:,} requests.")
            if not isinstance(request, dict) or not isinstance(request.get("body"), dict):
                errors.append((line_number, "The line is not a JSON object with a body."))
            elif not isinstance(request.get("custom_id"), str) or request["custom_id"] in custom_ids:
                errors.append((line_number, "The line needs a unique string custom_id."))
            elif (request.get("method", "POST"), request.get("url", batch.endpoint)) != ("POST", batch.endpoint):
                errors.append((line_number, f"The line must be a POST to the batch's endpoint, {batch.endpoint}."))
            else:
                custom_ids.add(request["custom_id"])
    except FinetuneError as error:
        errors.insert(0, (None, str(error)))
    except OSError as error:
        errors.insert(0, (None, f"The input file {batch.input_file_id} cannot be read: {error.strerror}."))
    reported_errors = [
        {"code": "invalid_input", "line": line_number, "message": message}
        for line_number, message in errors[:_MAX_REPORTED_ERRORS]
    ]
    return len(custom_ids), reported_errors


class BatchRunner:
    """Runs one batch at a time on the service's event loop. Replicas coordinate through leases."""

    def __init__(self, storage: Storage, handle_request: RequestHandler) -> None:
        self._storage = storage
        self._handle_request = handle_request
        self._loop = asyncio.get_running_loop()
        self._wake_event = asyncio.Event()
        self._request_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)
        self._task = asyncio.create_task(self._poll_queue())

    def wake(self) -> None:
        """Make the runner poll the queue immediately. This is thread-safe."""
        self._loop.call_soon_threadsafe(self._wake_event.set)

    def close(self) -> None:
        self._task.cancel()

    async def _poll_queue(self) -> None:
        while True:
            attempted_ids: list[str] = []  # a batch that stays active is retried in the next pass
            try:
                while batch := await asyncio.to_thread(self._claim_batch, attempted_ids):
                    attempted_ids.append(batch.id)
                    lease_task = asyncio.create_task(self._renew_lease(batch))
                    try:
                        await self._run_batch(batch)
                    except Exception as error:
                        logger.exception("Batch processing failed", extra={"batch": batch.id})
                        await asyncio.to_thread(self._handle_error, batch, error)
                    finally:
                        lease_task.cancel()
            except Exception:
                logger.exception("Updating the batch queue failed; retrying")
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake_event.wait(), _POLL_INTERVAL_SECONDS)
            self._wake_event.clear()

    def _handle_error(self, batch: Batch, error: Exception) -> None:
        """Abort `batch`, unless it can resume once the disk has space or the database is reachable."""
        if is_disk_full(error):
            if self._get_status(batch) != "cancelling":
                return
            code = DiskFull.code
            message = "The disk is full, so the results were not stored."
        elif isinstance(error, OperationalError):
            return
        else:
            code = "internal_error"
            message = "The batch failed with an internal error. See the service's log."
        self._abort_batch(batch, [{"code": code, "message": message, "line": None}])

    def _abort_batch(self, batch: Batch, errors: list[Json]) -> None:
        with self._storage.begin_transaction() as session:
            row = get_row(session, Batch, batch.id)
            if row.status in ACTIVE_BATCH_STATUSES:
                status = "cancelled" if row.status == "cancelling" else "failed"
                _set_status(session, row, status, errors={"object": "list", "data": errors})
        shutil.rmtree(self._storage.work_directory / batch.id, ignore_errors=True)

    def _get_status(self, batch: Batch) -> str:
        with self._storage.open_session() as session:
            return get_row(session, Batch, batch.id).status

    def _claim_batch(self, excluded_ids: list[str]) -> Batch | None:
        """Lease the oldest active batch. Cancelling batches have priority, because they finish immediately."""
        query = select(Batch).where(Batch.status.in_(ACTIVE_BATCH_STATUSES), Batch.id.not_in(excluded_ids))
        query = query.order_by(Batch.status != "cancelling", Batch.serial).limit(1)
        with self._storage.open_session() as session:
            if (batch := session.scalar(query)) is None:
                return None
        with self._storage.begin_transaction(use_reserve=batch.status == "cancelling") as session:
            now = get_database_time(session)
            if self._storage.is_shared:
                query = query.where(Batch.lease_ends < now)
            if batch := session.scalar(query):
                batch.lease_ends = now + _LEASE_SECONDS
        return batch

    async def _renew_lease(self, batch: Batch) -> None:
        while True:
            await asyncio.sleep(_LEASE_SECONDS / 5)
            await asyncio.to_thread(self._update_batch, batch)

    def _update_batch(self, batch: Batch, transition: tuple[str, str] | None = None, **details: object) -> str:
        """Store `details` in an active batch, and return its status.

        `transition` is a (from, to) pair of statuses, applied only if the batch still has the first. If no transition
        is applied, the lease is renewed.
        """
        with self._storage.begin_transaction(use_reserve=False) as session:
            row = get_row(session, Batch, batch.id)
            if transition and row.status == transition[0]:
                _set_status(session, row, transition[1], **details)
            elif row.status in ACTIVE_BATCH_STATUSES:
                row.details = row.details | details
                row.lease_ends = get_database_time(session) + _LEASE_SECONDS
        return row.status

    async def _run_batch(self, batch: Batch) -> None:
        request_count, errors = await run_file_task(_validate_input_file, self._storage, batch)
        if errors:
            await asyncio.to_thread(self._abort_batch, batch, errors)
            return
        status = await asyncio.to_thread(self._update_batch, batch, ("validating", "in_progress"))
        chunk_directory = self._storage.work_directory / batch.id
        chunk_directory.mkdir(exist_ok=True)
        requests = _read_requests(self._storage, batch)
        counts = Counter(total=request_count, completed=0, failed=0)
        chunk_paths: list[Path] = []
        while chunk := await asyncio.to_thread(lambda: list(islice(requests, _CHUNK_REQUESTS))):
            chunk_path = chunk_directory / str(len(chunk_paths))
            if not chunk_path.exists():
                if status != "in_progress":
                    break
                results = await self._run_chunk(batch, chunk)
                if results is None:
                    break
                await asyncio.to_thread(_write_chunk, chunk_path, results)
            chunk_paths.append(chunk_path)
            counts.update(outcome for outcome, _ in await asyncio.to_thread(_read_chunk, chunk_path))
            status = await asyncio.to_thread(self._update_batch, batch, request_counts=dict(counts))
        await run_file_task(self._finalize_batch, batch, chunk_paths, counts)

    async def _run_chunk(self, batch: Batch, chunk: list[tuple[int, object]]) -> list[bytes] | None:
        """Return a result line for each request in `chunk`, or None if `batch` is cancelled first."""
        tasks = [asyncio.create_task(self._run_request(batch.endpoint, request)) for _, request in chunk]
        try:
            while True:
                _, pending = await asyncio.wait(tasks, timeout=1)
                if not pending:
                    return await asyncio.gather(*tasks)
                if await asyncio.to_thread(self._get_status, batch) != "in_progress":
                    return None
        finally:
            for task in tasks:
                task.cancel()

    async def _run_request(self, endpoint: str, request: Any) -> bytes:
        """Run one request and return its JSON result line, prefixed with the outcome "completed" or "failed"."""
        async with self._request_semaphore:
            status, body = await self._handle_request(endpoint, request["body"])
        response = {"status_code": status, "request_id": f"req_{secrets.token_hex(12)}", "body": body}
        line = {"id": generate_id("batch_req"), "custom_id": request["custom_id"], "response": response, "error": None}
        return (b"completed " if status == 200 else b"failed ") + orjson.dumps(line) + b"\n"

    def _finalize_batch(self, batch: Batch, chunk_paths: list[Path], counts: Counter[str]) -> None:
        """Concatenate the chunks into the output and error files, and set the terminal status."""
        storage = self._storage
        # The results are copied twice. Checking first keeps each retry from filling the disk again.
        if get_free_bytes(storage.root) < 2 * sum(path.stat().st_size for path in chunk_paths):
            raise DiskFull

        file_ids = {}
        for file_outcome, file_type in (("completed", "output"), ("failed", "error")):
            with tempfile.TemporaryFile(dir=storage.work_directory) as temp_file:
                for path in chunk_paths:
                    temp_file.writelines(line for outcome, line in _read_chunk(path) if outcome == file_outcome)
                if counts[file_outcome]:
                    temp_file.seek(0)
                    file = add_file(storage, temp_file, f"{batch.id}_{file_type}.jsonl", "batch_output")
                    file_ids[f"{file_type}_file_id"] = file.id

        with storage.begin_transaction() as session:
            row = get_row(session, Batch, batch.id)
            was_active = row.status in ACTIVE_BATCH_STATUSES
            if was_active:
                _set_status(session, row, "cancelled" if row.status == "cancelling" else "completed", **file_ids)
        if not was_active:  # another replica took over the lease and finished first
            for file_id in file_ids.values():
                remove_upload(storage, file_id)
        shutil.rmtree(storage.work_directory / batch.id, ignore_errors=True)


def _write_chunk(path: Path, lines: list[bytes]) -> None:
    """Write `lines` to `path` atomically."""
    temp_path = path.with_name(generate_id("part"))
    temp_path.write_bytes(b"".join(lines))
    flush_to_disk(temp_path)
    temp_path.replace(path)


def _read_chunk(path: Path) -> list[tuple[str, bytes]]:
    """Return the outcome and the JSON result line of each request in a chunk file."""
    with path.open("rb") as file:
        return [(outcome.decode(), result) for outcome, _, result in (line.partition(b" ") for line in file)]
