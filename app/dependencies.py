"""The application state, and the FastAPI dependency that provides it to routes."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from app.auth import KeyCache
from finetune.jobs.worker import Worker
from finetune.registry.versions import Registry
from finetune.serving.batch_runner import BatchRunner
from finetune.serving.service import InferenceService
from finetune.store.storage import Storage


@dataclass(frozen=True)
class AppState:
    """The long-lived components of a running service. `worker` is None with --no-worker."""

    storage: Storage
    registry: Registry
    inference: InferenceService
    worker: Worker | None
    key_cache: KeyCache
    batch_runner: BatchRunner

    def wake_worker(self) -> None:
        if self.worker:
            self.worker.wake()


async def _get_app_state(request: Request) -> AppState:
    return request.app.state.components


AppStateDep = Annotated[AppState, Depends(_get_app_state)]
