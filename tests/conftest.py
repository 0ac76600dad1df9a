"""Process settings and session-scoped fixtures. Heavy modules are imported by the fixtures that need them."""

import os

import pytest
from hypothesis import settings

from finetune.system_resources import configure_process

os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # test processes share the cores, so OpenMP threads must not spin
configure_process(2)
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """A directory with a tiny, randomly initialized checkpoint of each architecture."""
    from tests.support.tiny_models import write_tiny_checkpoints

    return write_tiny_checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="session")
def database_factory():
    """A function that creates an empty PostgreSQL database and returns its URL."""
    from tests.support.postgres import run_postgres_server

    with run_postgres_server() as create_database:
        yield create_database


@pytest.fixture(scope="session")
def service(tmp_path_factory, checkpoints):
    """A running service that all tests in this process share."""
    from tests.support.server import Service

    with Service(tmp_path_factory.mktemp("home"), model_dir=checkpoints, max_upload_mb=16, max_request_mb=1) as service:
        yield service


@pytest.fixture(scope="session")
def classification_job(service):
    """A succeeded classification job, which registered the version `pets:1`."""
    from tests.support.server import CLASSIFICATION_CSV, FAST_HYPERPARAMETERS

    return service.train(CLASSIFICATION_CSV, model="tiny-bert", suffix="pets", hyperparameters=FAST_HYPERPARAMETERS)


@pytest.fixture(scope="session")
def generation_job(service):
    """A succeeded generation job on a JSON Lines file, which registered the version `echoes:1`."""
    from tests.support.server import GENERATION_JSONL

    return service.train(GENERATION_JSONL, "echoes.jsonl", model="distilgpt2", hyperparameters={"max_steps": 35})
