"""The dashboard: static files that use the public REST API."""

from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

_STATIC_DIRECTORY = Path(__file__).with_name("static")
# Plotly requires inline styles. Scripts must be same-origin, and framing is forbidden.
_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; frame-ancestors 'none'"
)


def add_dashboard(app: FastAPI) -> None:
    app.mount("/static/plotly", StaticFiles(packages=[("plotly", "package_data")]))
    app.mount("/static/dashboard", StaticFiles(directory=_STATIC_DIRECTORY))

    @app.get("/", include_in_schema=False)
    async def get_dashboard_page() -> Response:
        return FileResponse(
            _STATIC_DIRECTORY / "index.html", headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY}
        )
