"""Webhook signatures and retries, against a receiver on loopback."""

import threading
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import pytest
from sqlalchemy import select
from standardwebhooks import Webhook

from finetune.jobs.webhooks import WebhookDispatcher
from finetune.store.storage import Storage
from finetune.store.tables import WebhookEvent, generate_id, get_unix_time
from tests.support.server import wait_until


def deliver_events(root, status, retry_after="", secret="whsec_c2VjcmV0", event_count=1):
    """Attempt each event once. Return the requests as (headers, body), and the events that await a retry."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append((dict(self.headers), self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(status)
            self.send_header("Retry-After", retry_after)
            self.end_headers()

    def list_pending_events():
        with storage.open_session() as session:
            return session.scalars(select(WebhookEvent)).all()

    storage = Storage(root)
    storage.run_migrations()
    with storage.begin_transaction() as session:
        session.add_all(
            WebhookEvent(id=generate_id("evt"), type="batch.completed", subject="b") for _ in range(event_count)
        )
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        dispatcher = WebhookDispatcher(storage, [f"http://127.0.0.1:{server.server_port}/"], secret)
        wait_until(lambda: all(event.tries for event in list_pending_events()))
        dispatcher.close()
        server.shutdown()
    pending_events = list_pending_events()
    storage.engine.dispose()
    return requests, pending_events


def test_webhook_dispatcher_does_not_retry_410(tmp_path):
    requests, pending_events = deliver_events(tmp_path, 410)
    assert len(requests) == 1
    assert pending_events == []


@pytest.mark.parametrize("is_date", [False, True])
def test_webhook_dispatcher_respects_retry_after_and_adds_jitter(tmp_path, is_date):
    min_due_time = get_unix_time() + 5000
    retry_after = formatdate(min_due_time, usegmt=True) if is_date else "5000"
    _, pending_events = deliver_events(tmp_path, 429, retry_after, event_count=10)
    due_times = sorted(event.due_at for event in pending_events)
    assert due_times[0] >= min_due_time
    assert due_times[-1] - due_times[0] > 100


@pytest.mark.parametrize("secret", ["whsec_c2VjcmV0", "my-plain-secret1", "0123456789abcdef"])
def test_webhook_signature_passes_openai_and_reference_verifiers(tmp_path, secret):
    ((headers, body),), _ = deliver_events(tmp_path, 204, secret=secret)
    client = openai.OpenAI(api_key="unused", base_url="http://127.0.0.1", webhook_secret=secret)
    assert client.webhooks.unwrap(body, headers).id == Webhook(secret).verify(body, headers)["id"]
