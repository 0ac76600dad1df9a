"""JSON and server-sent event responses that cancel their work when the client disconnects."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from typing import Any

import orjson
from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from app.errors import build_error_body
from finetune.errors import FinetuneError
from finetune.schemas import Json

_DISCONNECT_CHECK_DELAY_SECONDS = 0.05
EventCallback = Callable[[Json], None]


def _start_cancellable_task(http_request: Request, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task:
    """Run `coroutine` in a task that is cancelled when the client disconnects."""
    task = asyncio.ensure_future(coroutine)
    disconnect = asyncio.ensure_future(http_request.receive())
    disconnect.add_done_callback(lambda _: task.cancel())
    task.add_done_callback(lambda _: disconnect.cancel())
    return task


def _build_json_response(body: Json) -> Response:
    return Response(orjson.dumps(body), 200, None, "application/json")


async def respond_with_json(http_request: Request, coroutine: Coroutine[Any, Any, Any]) -> Response:
    """Return the result of `coroutine` as JSON, or status 499 if the client disconnects first.

    Watching for a disconnect takes a task of its own, so it starts only once the request has proved slow.
    """
    watcher: asyncio.Future | None = None

    def watch_for_disconnect() -> None:
        nonlocal watcher
        watcher = asyncio.ensure_future(wait_for_disconnect())

    async def wait_for_disconnect() -> None:
        await http_request.receive()
        cancel_scope.reschedule(0)

    timer = asyncio.get_running_loop().call_later(_DISCONNECT_CHECK_DELAY_SECONDS, watch_for_disconnect)
    try:
        async with asyncio.timeout(None) as cancel_scope:
            return _build_json_response(await coroutine)
    except TimeoutError:
        if not cancel_scope.expired():
            raise
        return Response(status_code=499)
    finally:
        timer.cancel()
        if watcher:
            watcher.cancel()


def _encode_event(event: Json) -> bytes:
    return b"data: " + orjson.dumps(event) + b"\n\n"


async def _iter_encoded_events(
    first_event: Json | None, event_queue: asyncio.Queue[Json | None], task: asyncio.Task, terminator: bytes
) -> AsyncIterator[bytes]:
    event = first_event
    try:
        while event:
            yield _encode_event(event)
            event = await event_queue.get()
        if task.cancelled():
            return
        for final_event in task.result():
            yield _encode_event(final_event)
    except FinetuneError as error:
        yield _encode_event(build_error_body(error.status, str(error), error.code, error.param))
    finally:
        task.cancel()
    yield terminator


async def respond_with_events(
    http_request: Request,
    produce_events: Callable[[EventCallback], Coroutine[Any, Any, Iterable[Json]]],
    terminator: bytes = b"data: [DONE]\n\n",
) -> Response:
    """Stream server-sent events, followed by `terminator`.

    `produce_events` receives a thread-safe callback that sends one event, and returns the final events.
    """
    event_queue = asyncio.Queue[Json | None]()
    loop = asyncio.get_running_loop()

    def send_event(event: Json | None) -> None:
        loop.call_soon_threadsafe(event_queue.put_nowait, event)

    task = _start_cancellable_task(http_request, produce_events(send_event))
    task.add_done_callback(lambda _: send_event(None))
    # Delay the response headers until the first event, so that an invalid request gets an error status, not 200.
    first_event = await event_queue.get()
    if first_event is None:
        if task.cancelled():
            return Response(status_code=499)
        task.result()  # raises its error, if it has one
    content = _iter_encoded_events(first_event, event_queue, task, terminator)
    return StreamingResponse(content, 200, {"Cache-Control": "no-cache"}, "text/event-stream")
