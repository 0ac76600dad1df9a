"""Webhook delivery with Standard Webhooks signatures. Delivery is at least once, with retries for one day."""

import datetime
import json
import logging
import random
import threading
from contextlib import suppress
from email.utils import parsedate_to_datetime

import httpx
from sqlalchemy import delete, select
from standardwebhooks import Webhook
from standardwebhooks.webhooks import EmptyWebhookSecretError

from finetune.store.keys import hash_secret
from finetune.store.storage import Storage
from finetune.store.tables import WebhookEvent, get_unix_time

logger = logging.getLogger(__name__)
_RETENTION_SECONDS = 86_400
_TIMEOUT_SECONDS = 10


def _create_signers(secret: str) -> list[Webhook]:
    """Return one signer per interpretation of `secret`.

    Without the `whsec_` prefix, OpenAI's verifier uses the secret's bytes and the reference verifier decodes it as
    base64.
    """
    if secret.startswith("whsec_"):
        return [Webhook(secret)]
    signers = [Webhook(secret.encode())]
    with suppress(ValueError, EmptyWebhookSecretError):  # the reference verifier rejects this secret too
        signers.append(Webhook(secret))
    return signers


def _parse_retry_after(value: str) -> int:
    """Return the delay in seconds from a Retry-After header (a number or a date), or 0 if it is invalid."""
    try:
        seconds = int(value) if value.isdecimal() else int(parsedate_to_datetime(value).timestamp()) - get_unix_time()
    except (ValueError, OverflowError):
        return 0
    return min(seconds, _RETENTION_SECONDS)


class WebhookDispatcher:
    """A background thread that posts each pending `WebhookEvent` to every URL."""

    def __init__(self, storage: Storage, urls: list[str], secret: str) -> None:
        self._storage = storage
        # Deliveries are stored by URL hash, because a URL can contain a token.
        self._urls_by_hash = {hash_secret(url): url for url in urls}
        self._signers = _create_signers(secret)
        self._shutdown_event = threading.Event()
        threading.Thread(target=self._run_loop, name="webhooks", daemon=True).start()

    def close(self) -> None:
        self._shutdown_event.set()

    def _run_loop(self) -> None:
        while not self._shutdown_event.wait(0.5):
            try:
                while event := self._claim_event():
                    self._deliver_event(event)
            except Exception:
                logger.exception("Webhook dispatch failed and will be retried")

    def _claim_event(self) -> WebhookEvent | None:
        """Delete expired events, then lease the oldest due event by postponing its `due_at`."""
        due_query = (
            select(WebhookEvent).where(WebhookEvent.due_at <= get_unix_time()).order_by(WebhookEvent.serial).limit(1)
        )
        with self._storage.open_session() as session:
            if session.scalar(due_query) is None:
                return None
        with self._storage.begin_transaction(use_reserve=False) as session:
            session.execute(delete(WebhookEvent).where(WebhookEvent.created_at < get_unix_time() - _RETENTION_SECONDS))
            if event := session.scalar(due_query):
                event.due_at = get_unix_time() + 2 * _TIMEOUT_SECONDS * len(self._urls_by_hash)
        return event

    def _deliver_event(self, event: WebhookEvent) -> None:
        """Send `event` to the URLs that have not received it. Delete it, or schedule a retry with backoff."""
        pending = [url_hash for url_hash in self._urls_by_hash if url_hash not in event.delivered]
        delays = {url_hash: self._post_event(event, self._urls_by_hash[url_hash]) for url_hash in pending}
        delivered = [url_hash for url_hash, delay in delays.items() if delay is None]
        with self._storage.begin_transaction(use_reserve=False) as session:
            if (row := session.get(WebhookEvent, event.serial)) is None or row.id != event.id:
                return
            if delivered == pending:
                return session.delete(row)
            row.delivered = [*event.delivered, *delivered]
            row.tries += 1
            backoff = max(min(2**row.tries, 3600), *(delay or 0 for delay in delays.values()))
            row.due_at = get_unix_time() + backoff + random.randint(0, min(backoff // 2, 900))

    def _post_event(self, event: WebhookEvent, url: str) -> int | None:
        """Post `event` to `url`. Return the minimum retry delay in seconds, or None if no retry is needed."""
        payload = {"id": event.id, "object": "event", "created_at": event.created_at, "type": event.type}
        body = json.dumps(payload | {"data": {"id": event.subject}})
        sent_at = datetime.datetime.now(datetime.UTC)
        headers = {
            "content-type": "application/json",
            "webhook-id": event.id,
            "webhook-timestamp": str(int(sent_at.timestamp())),
            "webhook-signature": " ".join(signer.sign(event.id, sent_at, body) for signer in self._signers),
        }
        delay = 0
        outcome: int | str
        try:  # redirects are not followed, because their targets are not configured URLs
            with httpx.stream("POST", url, content=body, headers=headers, timeout=_TIMEOUT_SECONDS) as response:
                outcome = response.status_code
                delay = _parse_retry_after(response.headers.get("retry-after", ""))
        except httpx.HTTPError as error:
            outcome = type(error).__name__
        logger.info("Webhook sent", extra={"host": httpx.URL(url).host, "event": event.id, "outcome": outcome})
        return None if outcome in range(200, 300) or outcome == httpx.codes.GONE else delay
