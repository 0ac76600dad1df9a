"""API key authentication, scope checks and request size limits."""

import asyncio
import re
import shutil
import time
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.errors import build_error_response
from app.scopes import get_required_scope
from app.settings import Settings, is_loopback
from finetune.errors import DiskFull
from finetune.serving.service import is_download_allowed
from finetune.store.keys import hash_secret, list_keys
from finetune.store.storage import Storage

_PUBLIC_PATH_PATTERN = re.compile(r"/|/health|/ready|/docs|/openapi\.json|/static/.*")
_UPLOAD_PATHS = {"/v1/files"}
_KEY_CACHE_TTL_SECONDS = 1
_RESERVED_DISK_BYTES = 16 << 20  # Kept free for the database when accepting an upload.


class KeyCache:
    """A cache of API key scopes. It expires every second, so that any process can create or revoke a key."""

    def __init__(self, storage: Storage, settings: Settings) -> None:
        self._storage = storage
        self._is_loopback = is_loopback(settings.host)
        self._configured_scopes = {hash_secret(settings.api_key.get_secret_value()): "full"} if settings.api_key else {}
        self._stored_scopes: dict[str, str] | None = {}
        self._loaded_at = float("-inf")

    def invalidate(self) -> None:
        self._loaded_at = float("-inf")

    async def get_scopes(self, key_hash: str) -> dict[str, str] | None:
        """Return the scopes by key hash, reloading them if they have expired or do not contain `key_hash`.

        Return None if authentication is disabled: the host is loopback, and no key was ever configured or created.
        """
        if key_hash in self._configured_scopes:
            return self._configured_scopes
        now = time.monotonic()
        is_cache_miss = self._stored_scopes is not None and key_hash not in self._stored_scopes
        if is_cache_miss or now - self._loaded_at > _KEY_CACHE_TTL_SECONDS:
            keys = await asyncio.to_thread(list_keys, self._storage)
            if self._is_loopback and not keys and not self._configured_scopes:
                self._stored_scopes = None
            else:
                self._stored_scopes = {key.sha256: key.scope for key in keys if not key.revoked}
            self._loaded_at = now
        return self._stored_scopes


def _check_local_origin(headers: Headers) -> None:
    """Reject a non-loopback Host or a cross-origin request, so that web pages cannot call a service without keys."""
    host = headers.get("host", "localhost").lower()
    hostname = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if not is_loopback(hostname) or headers.get("origin", f"http://{host}") != f"http://{host}":
        raise HTTPException(
            403,
            "Without an API key, only same-origin requests to a loopback host are accepted. "
            "Set FINETUNE_API_KEY to allow others.",
        )


class AuthMiddleware:
    """ASGI middleware that authorizes each request and limits the size of its body."""

    def __init__(
        self, app: ASGIApp, settings: Settings, key_cache: KeyCache, storage: Storage, routes: Sequence[BaseRoute]
    ) -> None:
        self._app = app
        self._settings = settings
        self._key_cache = key_cache
        self._storage = storage
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        is_upload = scope["path"] in _UPLOAD_PATHS
        setting_name = "max_upload_mb" if is_upload else "max_request_mb"
        limit_mb = getattr(self._settings, setting_name)
        received_bytes = 0

        def check_size(byte_count: int) -> None:
            if byte_count > limit_mb << 20:
                raise HTTPException(
                    413, f"The request body exceeds the limit of {limit_mb} MB (FINETUNE_{setting_name.upper()})."
                )

        async def receive_with_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            check_size(received_bytes)
            return message

        try:
            if not _PUBLIC_PATH_PATTERN.fullmatch(scope["path"]):
                await self._authorize_request(headers, scope)
            content_length = int(headers.get("content-length", 0))
            check_size(content_length)
        except HTTPException as error:
            return await build_error_response(error.status_code, error.detail)(scope, receive, send)
        # An upload is briefly on disk twice: the spooled request body and the stored file.
        required_bytes = 2 * content_length + _RESERVED_DISK_BYTES
        if is_upload and content_length and shutil.disk_usage(self._storage.root).free < required_bytes:
            raise DiskFull
        await self._app(scope, receive_with_limit, send)

    async def _authorize_request(self, headers: Headers, scope: Scope) -> None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        key_hash = hash_secret(key.strip()) if scheme.lower() == "bearer" else ""
        key_scopes = await self._key_cache.get_scopes(key_hash)
        if key_scopes is None:
            return _check_local_origin(headers)
        if key_hash not in key_scopes:
            raise HTTPException(401, "The API key is missing or invalid. Send the header Authorization: Bearer KEY.")
        is_full_key = key_scopes[key_hash] == "full"
        is_download_allowed.set(is_full_key)
        if not is_full_key and get_required_scope(self._routes, scope) != key_scopes[key_hash]:
            raise HTTPException(403, "This API key may only call models. Use a key with scope full.")
