"""The route that reports the device, the precisions and the fast paths in use."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, FastAPI, Request

from app.diagnostics import build_diagnostics
from finetune.ops.diagnostics import run_capture_test
from finetune.schemas.diagnostics import Diagnostics


@asynccontextmanager
async def _test_capture_at_startup(_: FastAPI) -> AsyncIterator[None]:
    run_capture_test()  # Its result is cached. Later, it could overlap a capture by the engine.
    yield


router = APIRouter(tags=["operations"], lifespan=_test_capture_at_startup)


@router.get("/v1/diagnostics")
def get_diagnostics(request: Request) -> Diagnostics:
    """Report the device, precisions and fast paths of the API server. Workers on other machines may differ."""
    return build_diagnostics(request.app.state.settings)
