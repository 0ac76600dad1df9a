"""The FastAPI application factory."""

import gc
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.staticfiles import StaticFiles

from app.auth import AuthMiddleware, KeyCache
from app.compat import huggingface, openai_batches, openai_completions
from app.dashboard import add_dashboard
from app.dependencies import AppState
from app.errors import add_exception_handlers
from app.observability import RequestLogMiddleware
from app.predict_middleware import PredictMiddleware
from app.routes import diagnostics, evaluations, files, health, inference, jobs, keys, models
from app.settings import Settings
from finetune.jobs.worker import Worker
from finetune.registry.versions import Registry
from finetune.serving.batch_runner import BatchRunner
from finetune.serving.service import InferenceService
from finetune.store.storage import Storage

ROUTERS = [
    inference.router,
    files.router,
    jobs.router,
    evaluations.router,
    models.router,
    keys.router,
    openai_completions.router,
    openai_batches.router,
    huggingface.router,
    health.router,
    diagnostics.router,
]
# The engine reacquires the GIL hundreds of times per step, and waits this long each time if a thread is parsing a file.
_GIL_SWITCH_INTERVAL_SECONDS = 0.0002
# The default of 2,000 objects is below what concurrent requests hold, so it collects constantly and frees little.
_GC_THRESHOLD = 50_000


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add the bearer security scheme. Routes do not declare it, because `AuthMiddleware` checks the key."""
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return schema | {"security": [{"key": []}]}


def _add_docs_page(app: FastAPI) -> None:
    """Serve Swagger UI at /docs. Its assets come from an installed package, so that it works offline."""
    app.mount("/static/docs", StaticFiles(packages=[("fastapi_offline", "static")]))

    @app.get("/docs", include_in_schema=False)
    async def get_docs_page() -> Response:
        return get_swagger_ui_html(
            openapi_url="openapi.json",
            title="finetune API",
            swagger_js_url="static/docs/swagger-ui-bundle.js",
            swagger_css_url="static/docs/swagger-ui.css",
            swagger_favicon_url="static/docs/favicon.png",
            swagger_ui_parameters={"validatorUrl": None},
        )


def create_app(settings: Settings, storage: Storage, worker: Worker | None, memory_budget: int) -> FastAPI:
    """Create the application. `memory_budget` is the number of bytes available for serving models."""
    key_cache = KeyCache(storage, settings)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        registry = Registry(storage, settings.open_base_models(storage))
        inference_service = InferenceService(registry, memory_budget, settings.max_requests)
        batch_runner = BatchRunner(storage, partial(openai_batches.run_batch_request, inference_service))
        app.state.components = AppState(storage, registry, inference_service, worker, key_cache, batch_runner)
        sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)
        gc.freeze()  # Otherwise a full collection traverses every imported object while requests wait.
        gc.set_threshold(_GC_THRESHOLD)
        yield
        batch_runner.close()
        inference_service.close()

    app = _App(title="finetune", version=version("finetune-service"), lifespan=lifespan, docs_url=None, redoc_url=None)
    app.state.settings = settings
    routes = [route for router in ROUTERS for route in router.routes]
    app.add_middleware(PredictMiddleware)  # The last one added runs first.
    app.add_middleware(AuthMiddleware, settings=settings, key_cache=key_cache, storage=storage, routes=routes)
    app.add_middleware(RequestLogMiddleware)
    add_exception_handlers(app)
    for router in ROUTERS:
        app.include_router(router)
    _add_docs_page(app)
    add_dashboard(app)
    return app
