"""The Python client for the REST API."""

import json
import logging
import os
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import quote

import httpx

from finetune.errors import FinetuneError, TrainingFailed, Unreachable
from finetune.response_types import (
    ClassificationResult,
    Event,
    ExtractionResult,
    GenerationResult,
    InferenceResponse,
    Job,
    Json,
)
from finetune.urls import JOBS_PATH, build_model_path

Inputs = str | Json | Sequence[str | Json]
_POLL_INTERVAL_SECONDS = 0.25
_RECONNECT_TIMEOUT_SECONDS = 120  # how long `wait` retries while the service is unreachable
_FILES_PATH = "/v1/files"
logger = logging.getLogger(__name__)


def _log_pause(job: Job) -> None:
    cause = f" {job['error']['message']}" if job["error"] else ""
    logger.warning("The job %s is paused. Waiting until it is resumed or cancelled.%s", job["id"], cause)


class Client:
    """A synchronous client for a running service.

    Methods return the JSON response body and raise `FinetuneError` on an error response.
    """

    def __init__(self, url: str = "http://127.0.0.1:8000", api_key: str | None = None) -> None:
        key = api_key or os.environ.get("FINETUNE_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        # On loopback, skip loading CA certificates, which is slower than a request, and bypass any proxy.
        is_local = url.startswith(("http://127.0.0.1:", "http://localhost:", "http://[::1]:"))
        options: Json = {"verify": False, "trust_env": False} if is_local else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=httpx.Timeout(None, connect=10), **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.http.close()

    @contextmanager
    def _open_response(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """Yield a successful streaming response, or raise the service's error as `FinetuneError`."""
        try:
            with self.http.stream(method, path, **options) as response:
                if response.is_success:
                    yield response
                    return
                response.read()
        except httpx.TransportError as error:
            raise Unreachable(f"The service at {self.http.base_url} is unreachable ({error}).") from error
        try:
            details = response.json()["error"]
            api_error = FinetuneError(details["message"], details["param"])
            api_error.code = details["code"]
        except (ValueError, LookupError, TypeError):  # not the service's error format, e.g. from a proxy
            api_error = FinetuneError(f"{self.http.base_url} returned {response.status_code} {response.reason_phrase}.")
        api_error.status = response.status_code
        raise api_error

    def request(self, method: str, path: str, **options: Any) -> Any:
        """Send a request and return its body as text or parsed JSON. `options` are passed to httpx."""
        with self._open_response(method, path, **options) as response:
            response.read()
        return response.text if response.headers.get("content-type", "").startswith("text/") else response.json()

    def upload(self, path: str | Path, purpose: str = "fine-tune") -> str:
        """Upload the file at `path` and return its id."""
        with open(path, "rb") as content:
            return self.request("POST", _FILES_PATH, files={"file": content}, data={"purpose": purpose})["id"]

    @contextmanager
    def uploaded(self, path: str | Path) -> Iterator[str]:
        """Upload the file at `path`, yield its id, and delete the upload on exit."""
        file_id = self.upload(path, "user_data")
        try:
            yield file_id
        finally:
            self.delete_file(file_id)

    @contextmanager
    def stage_uploads(self, keep: bool = True) -> Iterator[Callable[[str | Path], str]]:
        """Yield an `upload` function. Its files are deleted on exit, unless `keep` is true and nothing was raised."""
        file_ids: list[str] = []

        def upload_file(path: str | Path) -> str:
            file_ids.append(self.upload(path))
            return file_ids[-1]

        try:
            yield upload_file
        except BaseException:
            for file_id in file_ids:
                with suppress(FinetuneError):  # a job may have been accepted before an interrupt
                    self.delete_file(file_id)
            raise
        if not keep:
            for file_id in file_ids:
                self.delete_file(file_id)

    def _list_all(self, path: str) -> list[Json]:
        page = self.request("GET", path)
        items = page["data"]
        while page["has_more"]:
            page = self.request("GET", path, params={"after": items[-1]["id"]})
            items += page["data"]
        return items

    def list_files(self) -> list[Json]:
        """Return every file, newest first."""
        return self._list_all(_FILES_PATH)

    def list_models(self) -> list[Json]:
        """Return every version and stored base."""
        return self._list_all("/v1/models")

    def get_diagnostics(self) -> Json:
        """Return the service's device, precisions and fast paths, as `finetune doctor --json` prints them."""
        return self.request("GET", "/v1/diagnostics")

    def delete_file(self, file_id: str) -> Json:
        """Delete a file, and erase the text that jobs and versions copied from it."""
        return self.request("DELETE", f"{_FILES_PATH}/{quote(file_id, safe='')}")

    def delete_job(self, job_id: str) -> Json:
        """Delete a job that has ended."""
        return self.request("DELETE", f"{JOBS_PATH}/{quote(job_id, safe='')}")

    def delete_model(self, model: str) -> Json:
        """Delete NAME:VERSION, or a stored base that nothing needs."""
        return self.request("DELETE", build_model_path(model))

    def prune_files(self, *, include_trained: bool = False, dry_run: bool = False) -> list[Json]:
        """Delete the uploads that no unfinished job or batch needs, and return them.

        A file that a live version was trained from is kept unless `include_trained` is true. The results of batches
        are not uploads, and are always kept.
        """
        pruned = []
        for file in self.list_files():
            is_needed = file.get("in_use", True) or (file.get("models") and not include_trained)
            if is_needed or file["purpose"] == "batch_output":
                continue
            try:
                if not dry_run:
                    self.delete_file(file["id"])
                pruned.append(file)
            except FinetuneError as error:
                if error.status not in (404, 409):  # deleted or in use since it was listed
                    raise
        return pruned

    def preview(self, training_file: str | list[str], **fields: Any) -> Json:
        """Return the plan and data report for a job request without creating the job."""
        return self.request("POST", f"{JOBS_PATH}/preview", json={"training_file": training_file, **fields})

    def submit(self, training_file: str | list[str], **fields: Any) -> Job:
        """Create a job from uploaded file ids and return it without waiting."""
        return self.request("POST", JOBS_PATH, json={"training_file": training_file, **fields})

    def wait(
        self,
        job_id: str,
        on_event: Callable[[Event], None] = lambda _: None,
        on_pause: Callable[[Job], None] = _log_pause,
    ) -> Job:
        """Poll until the job succeeds, fails or is cancelled, and return it.

        Polling tolerates a service restart. `on_event` receives each event in order. `on_pause` is called each time the
        job becomes paused, and may raise to stop waiting; the default logs a warning.
        """
        path = f"{JOBS_PATH}/{job_id}"
        page_params = {"order": "asc"}
        last_response_time = float("-inf")
        previous_status = None
        while True:
            try:
                job = self.request("GET", path)
                events = self.request("GET", f"{path}/events", params=page_params)
            except Unreachable:
                if time.monotonic() - last_response_time > _RECONNECT_TIMEOUT_SECONDS:
                    raise
            else:
                last_response_time = time.monotonic()
                for event in events["data"]:
                    page_params["after"] = event["id"]
                    on_event(event)
                if events["has_more"]:
                    continue
                if job["finished_at"]:
                    return job
                if job["status"] == "paused" and previous_status != "paused":
                    on_pause(job)
                previous_status = job["status"]
            time.sleep(_POLL_INTERVAL_SECONDS)

    def train(
        self,
        path: str | Path,
        on_event: Callable[[Event], None] = lambda _: None,
        on_pause: Callable[[Job], None] = _log_pause,
        **fields: Any,
    ) -> Job:
        """Upload a file, fine-tune on it, and return the job once it has succeeded.

        The upload is deleted if the service rejects the job.
        """
        with self.stage_uploads() as upload:
            job = self.submit(upload(path), **fields)
        return require_job_success(self.wait(job["id"], on_event, on_pause))

    def call(self, route: str, model: str, text: Inputs, **options: Any) -> InferenceResponse[Any]:
        """Send an inference request to `/v1/{route}`."""
        return self.request("POST", f"/v1/{route}", json={"model": model, "input": text, **options})

    def classify(self, model: str, text: Inputs, **options: Any) -> InferenceResponse[ClassificationResult]:
        """Predict a label, several labels or a value for each input."""
        return self.call("classify", model, text, **options)

    def extract(self, model: str, text: Inputs, **options: Any) -> InferenceResponse[ExtractionResult]:
        """Extract entities or an answer span from each input."""
        return self.call("extract", model, text, **options)

    def generate(self, model: str, text: Inputs, **options: Any) -> InferenceResponse[GenerationResult]:
        """Generate a completion or translation for each input."""
        return self.call("generate", model, text, **options)

    def summarize(self, model: str, text: Inputs, **options: Any) -> InferenceResponse[GenerationResult]:
        """Generate a summary of each input."""
        return self.call("summarize", model, text, **options)

    def stream(self, model: str, text: str | Json, **options: Any) -> Iterator[str]:
        """Yield text deltas as the model generates them."""
        route = self.request("GET", build_model_path(model))["route"]
        body = {"model": model, "input": text, "stream": True}
        with self._open_response("POST", route, json=body | options) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    event = json.loads(line.removeprefix("data: "))
                    if "error" in event:
                        raise FinetuneError(event["error"]["message"])
                    yield event["data"][0]["text"]

    def export(self, model: str, path: str | Path, format: Literal["adapter", "merged", "onnx"] | None = None) -> None:
        """Download a version's export as a zip archive to `path`."""
        export_path = f"{build_model_path(model)}/export"
        params = {"format": format} if format else {}
        with self._open_response("GET", export_path, params=params) as response, open(path, "wb") as file:
            file.writelines(response.iter_bytes())

    def import_model(self, source: str | Path, name: str, **fields: Any) -> Json:
        """Import an externally trained model as a version of `name`.

        A `source` that exists locally, as a directory or a zip archive, is uploaded. Otherwise it is a Hub id or a path
        under the service's model directory.
        """
        path = Path(source)
        if not path.exists():
            return self.request("POST", "/v1/models/import", json={"source": str(source), "name": name, **fields})
        with tempfile.TemporaryDirectory() as temp_directory:
            if path.is_dir():
                archive_path = Path(temp_directory, f"{path.resolve().name}.zip")
                with zipfile.ZipFile(archive_path, "w") as archive:
                    for file in path.iterdir():
                        if file.suffix in (".json", ".safetensors", ".txt", ".model", ".jinja"):
                            archive.write(file, file.name)
                path = archive_path
            with self.uploaded(path) as file_id:
                return self.request("POST", "/v1/models/import", json={"file": file_id, "name": name, **fields})


def require_job_success(job: Job) -> Job:
    """Return `job` if it succeeded, and raise `TrainingFailed` otherwise."""
    if job["status"] != "succeeded":
        raise TrainingFailed(job["error"]["message"] if job["error"] else "The job was cancelled.")
    return job
