"""API keys. The database stores only their SHA-256 hashes, which is safe because a key has 256 random bits."""

import hashlib
import secrets
from contextlib import suppress
from typing import Literal

from sqlalchemy import select

from finetune.store.database import get_row
from finetune.store.storage import Storage, flush_to_disk
from finetune.store.tables import Key, generate_id

Scope = Literal["full", "inference"]
FIRST_KEY_FILE = "first-api-key"


def hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def _generate_key(name: str, scope: Scope) -> tuple[Key, str]:
    secret = f"ft-{secrets.token_urlsafe(32)}"
    return Key(id=generate_id("key"), name=name, scope=scope, sha256=hash_secret(secret)), secret


def create_key(storage: Storage, name: str, scope: Scope) -> tuple[Key, str]:
    """Create a key, and return it with its secret. The secret cannot be retrieved later."""
    key, secret = _generate_key(name, scope)
    with storage.begin_transaction() as session:
        session.add(key)
    return key, secret


def create_first_key(storage: Storage) -> None:
    """Create a full-scope key and write its secret to `FIRST_KEY_FILE`, unless a key has ever been created."""
    key, secret = _generate_key("first start", "full")
    path = storage.root / FIRST_KEY_FILE
    with storage.begin_transaction() as session:
        if session.scalar(select(Key).limit(1)):
            return
        # Written before the commit, so that a crash cannot leave a key whose secret is lost.
        path.unlink(missing_ok=True)
        path.touch(mode=0o600)
        path.write_text(f"{secret}\n")
        flush_to_disk(path, storage.root)
        session.add(key)


def list_keys(storage: Storage) -> list[Key]:
    with storage.open_session() as session:
        return list(session.scalars(select(Key).order_by(Key.serial)))


def revoke_key(storage: Storage, key_id: str) -> None:
    """Revoke a key, and delete `FIRST_KEY_FILE` if it contains that key's secret."""
    with storage.begin_transaction() as session:
        key = get_row(session, Key, key_id)
        key.revoked = True
    path = storage.root / FIRST_KEY_FILE
    with suppress(FileNotFoundError):
        if hash_secret(path.read_text().strip()) == key.sha256:
            path.unlink()
