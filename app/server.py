"""Entry points of the long-running processes: the API server and the standalone worker."""

import gc
import logging
import shlex
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import FrameType

import uvicorn

from app.observability import configure_json_logging
from app.service_discovery import build_url, mark_running, publish_address, stop_after_last_command
from app.settings import Settings, is_loopback
from finetune.errors import FinetuneError
from finetune.jobs.supervisor import WorkerLimits
from finetune.jobs.webhooks import WebhookDispatcher
from finetune.jobs.worker import LocalWorker, Worker
from finetune.store.keys import FIRST_KEY_FILE, create_first_key
from finetune.store.storage import Storage
from finetune.system_resources import count_usable_cores

logger = logging.getLogger(__name__)


def _initialize_process(settings: Settings, storage: Storage) -> list[str]:
    """Configure threads and logging, migrate the database, import torch, and return the ids of the usable GPUs."""
    settings.configure_process()
    configure_json_logging(settings.log_level)
    storage.run_migrations()
    gc.disable()  # The import allocates many objects and no garbage, so collections would only slow it.
    import finetune.ops.device  # noqa: F401

    gc.freeze()
    gc.enable()
    return select_gpus(settings)


def select_gpus(settings: Settings) -> list[str]:
    """Return the ids of the usable GPUs, and log why any other is not used."""
    from finetune.ops.cuda import find_gpu_problems
    from finetune.ops.device import list_visible_gpus
    from finetune.ops.diagnostics import hide_unusable_gpus

    if settings.device == "cpu":
        return []
    gpus = list_visible_gpus()
    problems = list(dict.fromkeys(find_gpu_problems().values()))
    if not gpus and settings.device == "cuda":
        cause = f"no GPU is usable. {' '.join(problems)}" if problems else "PyTorch finds no GPU. Check the driver."
        raise FinetuneError(f"FINETUNE_DEVICE is cuda, and {cause} To run on the CPU, set it to cpu.")
    for problem in problems:
        logger.warning("%s Using %s.", problem, "the other GPUs" if gpus else "the CPU")
    if problems and not gpus:
        hide_unusable_gpus(problems)
    return gpus


def _ensure_first_key(storage: Storage) -> None:
    create_first_key(storage)
    if (path := storage.root / FIRST_KEY_FILE).exists():
        logger.warning("The first API key is in a file. To show it, run: cat %s", shlex.quote(str(path)))


@contextmanager
def _run_background_services(
    settings: Settings, storage: Storage, gpus: list[str], with_worker: bool, reserved_bytes: int = 0
) -> Iterator[Worker | None]:
    """Run the webhook dispatcher, if one is configured, and a worker, if `with_worker`. Yield the worker.

    `reserved_bytes` is the memory of the first GPU that is reserved for serving.
    """
    with ExitStack() as stack:
        if settings.webhook_urls and settings.webhook_secret:
            urls = [str(url) for url in settings.webhook_urls]
            stack.callback(WebhookDispatcher(storage, urls, settings.webhook_secret.get_secret_value()).close)
        worker = _create_worker(settings, storage, gpus, reserved_bytes) if with_worker else None
        if worker:
            worker.start()
            stack.callback(worker.close)
        yield worker


def _create_worker(settings: Settings, storage: Storage, gpus: list[str], reserved_bytes: int) -> Worker:
    thread_count = settings.threads or count_usable_cores()
    limits = WorkerLimits(
        thread_count, settings.lease_seconds, settings.stall_seconds, use_cuda_graphs=settings.cuda_graphs
    )
    if not settings.ray_address:
        return LocalWorker(storage, replace(limits, reserved_gpu_bytes=dict.fromkeys(gpus[:1], reserved_bytes)), gpus)
    try:
        from finetune.jobs.ray_worker import RayWorker
    except ModuleNotFoundError as error:
        raise FinetuneError("FINETUNE_RAY_ADDRESS requires Ray. Install finetune with its ray extra.") from error
    return RayWorker(storage, limits, settings.ray_address)


def run_server(settings: Settings, is_ephemeral: bool = False) -> None:
    """Run the API server. If `is_ephemeral`, it exits when the last CLI command that uses it has finished."""
    storage = settings.open_storage()
    with storage.acquire_service_lock(), mark_running(storage.root):
        gpus = _initialize_process(settings, storage)
        if not settings.api_key and not is_loopback(settings.host):
            _ensure_first_key(storage)
        from app.main import create_app
        from finetune.ops.device import get_device_memory

        if settings.memory_budget_mb is None:
            memory_budget = get_device_memory() // 3
        else:
            memory_budget = settings.memory_budget_mb << 20

        with _run_background_services(settings, storage, gpus, settings.worker, memory_budget) as worker:
            # Uploads are spooled to the temporary directory, and the root filesystem may be small or read-only.
            tempfile.tempdir = str(storage.work_directory)

            class Server(uvicorn.Server):
                def handle_exit(self, sig: int, frame: FrameType | None) -> None:
                    if worker:  # Signal it now, so that its job writes a checkpoint while open requests finish.
                        worker.shutdown_event.set()
                    super().handle_exit(sig, frame)

            signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn re-raises SIGTERM after its shutdown.
            app = create_app(settings, storage, worker, memory_budget)
            config = uvicorn.Config(
                app, settings.host, settings.port, access_log=False, log_config=None, timeout_graceful_shutdown=30
            )
            server = Server(config)
            if is_ephemeral:
                threading.Thread(target=stop_after_last_command, args=[storage.root], daemon=True).start()
            with config.bind_socket() as listener:
                listener.listen()
                url = build_url(settings.host, listener.getsockname()[1])
                api_key = settings.api_key.get_secret_value() if is_ephemeral and settings.api_key else None
                with publish_address(storage.root, url, api_key):
                    server.run([listener])


def run_worker(settings: Settings) -> None:
    """Run a worker without the API until SIGTERM or SIGINT."""
    storage = settings.open_storage()
    stop_event = threading.Event()
    gpus = _initialize_process(settings, storage)
    with _run_background_services(settings, storage, gpus, with_worker=True):
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, lambda *_: stop_event.set())
        stop_event.wait()
