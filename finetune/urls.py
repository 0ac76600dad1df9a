"""REST API paths. They are separate from `client` so that the CLI can import them without loading httpx."""

from urllib.parse import quote

JOBS_PATH = "/v1/fine_tuning/jobs"


def build_model_path(model: str) -> str:
    return f"/v1/models/{quote(model, safe=':@')}"
