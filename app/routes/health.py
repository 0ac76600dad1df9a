"""Liveness, readiness and Prometheus metrics routes."""

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Gauge, generate_latest
from sqlalchemy import func, select
from sqlalchemy.exc import SQLAlchemyError

from app.dependencies import AppStateDep
from app.scopes import INFERENCE_SCOPE
from finetune.store.tables import JOB_STATUSES, Job

router = APIRouter(tags=["operations"])
_JOB_COUNT_GAUGE = Gauge("finetune_jobs", "Jobs in the database.", ["status"])


@router.get("/health")
async def check_liveness(state: AppStateDep) -> Response:
    """Return 503 if the engine or the worker has stopped, in which case the service should be restarted."""
    is_healthy = state.inference.engine.is_alive and (state.worker is None or state.worker.is_alive)
    return JSONResponse({"status": "ok" if is_healthy else "failing"}, 200 if is_healthy else 503)


@router.get("/ready")
def check_readiness(state: AppStateDep) -> Response:
    """Return 200 if the database is reachable and the kernels are compiled, and 503 otherwise."""
    try:
        with state.storage.open_session() as session:
            session.execute(select(Job.serial).limit(1))
        status = "ok" if state.inference.is_warm else "compiling kernels"
    except SQLAlchemyError:
        status = "no database"
    return JSONResponse({"status": status}, 200 if status == "ok" else 503)


@router.get("/metrics", response_class=Response, openapi_extra=INFERENCE_SCOPE)
def get_metrics(state: AppStateDep) -> Response:
    query = select(Job.status, func.count()).where(~Job.deleted).group_by(Job.status)
    with state.storage.open_session() as session:
        job_counts = {row[0]: row[1] for row in session.execute(query)}
    for status in JOB_STATUSES:
        _JOB_COUNT_GAUGE.labels(status).set(job_counts.get(status, 0))
    return Response(generate_latest(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
