"""Discovery of a home directory's service by CLI commands, which start an ephemeral one if none is running."""

import fcntl
import json
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from finetune.errors import FinetuneError

_ADDRESS_FILE = "service.json"
_COMMANDS_LOCK_FILE = "commands.lock"
_RUNNING_LOCK_FILE = "running.lock"
_STARTING_LOCK_FILE = "starting.lock"
_LOG_FILE = "logs/service"
_POLL_INTERVAL_SECONDS = 0.05
_TRANSITION_TIMEOUT_SECONDS = 300  # The wait for another service to finish starting or stopping.


def build_url(host: str, port: int) -> str:
    """Return the URL at which this machine reaches a service that is bound to `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def _hold_lock(path: Path, operation: int) -> Iterator[None]:
    with open(path, "a") as file:
        fcntl.flock(file, operation)
        yield


def mark_running(home: Path) -> AbstractContextManager[None]:
    """Return the lock that a service holds from start to exit, including while it has no published address."""
    return _hold_lock(home / _RUNNING_LOCK_FILE, fcntl.LOCK_SH)


def _is_running(home: Path) -> bool:
    with suppress(BlockingIOError), _hold_lock(home / _RUNNING_LOCK_FILE, fcntl.LOCK_EX | fcntl.LOCK_NB):
        return False
    return True


@contextmanager
def publish_address(home: Path, url: str, key: str | None) -> Iterator[None]:
    """Write the service's `url` and API `key` to the address file, for the duration of the context.

    The address is valid only while the file is locked, so the stale file of a killed service is ignored.
    """
    temp_path = home / f"{_ADDRESS_FILE}.{os.getpid()}"
    with open(temp_path, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        print(json.dumps({"url": url, "key": key}), file=file, flush=True)
        temp_path.replace(home / _ADDRESS_FILE)
        try:
            yield
        finally:
            file.truncate(0)


def _read_address(home: Path) -> tuple[str, str | None] | None:
    """Return the published URL and API key, or None if no service holds the lock on the address file."""
    with suppress(FileNotFoundError, ValueError), open(home / _ADDRESS_FILE) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            address = json.load(file)
            return address["url"], address["key"]
    return None


def stop_after_last_command(home: Path) -> None:
    """Block until every command has released its shared lock, then send SIGTERM to this process.

    The exclusive lock is held until the process exits, so a new command waits for the shutdown to complete.
    """
    fcntl.flock(os.open(home / _COMMANDS_LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)
    os.kill(os.getpid(), signal.SIGTERM)


def _spawn_service(home: Path) -> subprocess.Popen:
    # A random key, valid only for this process, keeps other users of this host from calling the service.
    settings = {
        "HOME": str(home),
        "HOST": "127.0.0.1",
        "PORT": "0",
        "API_KEY": secrets.token_urlsafe(32),
        "WORKER": "1",
    }
    environment = os.environ | {f"FINETUNE_{name}": value for name, value in settings.items()}
    (home / "logs").mkdir(exist_ok=True)
    with (home / _LOG_FILE).open("wb") as log:
        command = [sys.executable, "-P", "-m", "app.cli", "serve", "--for-commands"]
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, process_group=0
        )


def _relay_notices(log_path: Path, stop_event: threading.Event) -> None:
    """Print the message of each log record that has `notice` set, such as that kernels are compiling."""
    with open(log_path, "rb") as log:
        pending = b""
        while not stop_event.wait(4 * _POLL_INTERVAL_SECONDS):
            *lines, pending = (pending + log.read()).split(b"\n")
            for line in lines:
                if b'"notice": true' in line:
                    print(json.loads(line)["message"], file=sys.stderr)


@contextmanager
def _run_service(home: Path) -> Iterator[subprocess.Popen]:
    process = _spawn_service(home)
    stop_event = threading.Event()
    threading.Thread(target=_relay_notices, args=[home / _LOG_FILE, stop_event], daemon=True).start()
    try:
        yield process
    finally:
        stop_event.set()
        with suppress(subprocess.TimeoutExpired):  # Another command is still using the service.
            process.wait(3)


def _wait_for_address(home: Path, exit_stack: ExitStack) -> tuple[str, str | None]:
    """Return the service's address. Start a service if none is running, and wait for one that is in transition."""
    process = None
    deadline = time.monotonic() + _TRANSITION_TIMEOUT_SECONDS
    while (address := _read_address(home)) is None:
        if not _is_running(home):
            process = process or exit_stack.enter_context(_run_service(home))
            if process.poll() is not None:
                last_line = (home / _LOG_FILE).read_text().strip().rpartition("\n")[2]
                raise FinetuneError(f"The service did not start: {last_line.removeprefix('Error: ')}")
        elif time.monotonic() > deadline:
            raise FinetuneError(
                f"The service of {home} did not publish its address within {_TRANSITION_TIMEOUT_SECONDS} s."
            )
        time.sleep(_POLL_INTERVAL_SECONDS)
    return address


@contextmanager
def ensure_service(home: Path) -> Iterator[tuple[str, str | None]]:
    """Yield the URL and API key of the service for `home`. The key is None unless the service is ephemeral."""
    home = home.expanduser().resolve()
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as exit_stack, _hold_lock(home / _COMMANDS_LOCK_FILE, fcntl.LOCK_SH):
        with _hold_lock(home / _STARTING_LOCK_FILE, fcntl.LOCK_EX):
            address = _wait_for_address(home, exit_stack)
        yield address
