"""The API key scope that each route requires. The default is `full`."""

from collections.abc import Sequence
from typing import Any

from starlette.routing import BaseRoute, Match
from starlette.types import Scope

_OPENAPI_EXTENSION = "x-key-scope"
# Pass as a route's `openapi_extra` to allow inference keys. Never use it on a route that can return training data.
INFERENCE_SCOPE: dict[str, Any] = {_OPENAPI_EXTENSION: "inference"}


def get_required_scope(routes: Sequence[BaseRoute], request: Scope) -> str:
    """Return the scope of the route that will handle the request. `routes` are in the application's order."""
    route = next((route for route in routes if route.matches(request)[0] == Match.FULL), None)
    return (getattr(route, "openapi_extra", None) or {}).get(_OPENAPI_EXTENSION, "full")
