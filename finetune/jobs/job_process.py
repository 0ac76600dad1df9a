"""The launcher process, which forks one child process per job.

Usage: python -m finetune.jobs.job_process [--preload]
"""

import gc
import json
import os
import select
import shutil
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

import psutil

from finetune.errors import DiskFull, FinetuneError, OutOfMemory, TrainingFailed, is_disk_full, is_out_of_memory
from finetune.system_resources import configure_process

HEARTBEAT_FILE = "pulse"
EXIT_CODE_STOPPED = 75  # the job stopped on request


def _sample_activity() -> object:
    """Return the main thread's bytecode position and the process's write count.

    The write count changes while the main thread is blocked on a download.
    """
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    counters = psutil.Process().io_counters() if hasattr(psutil.Process, "io_counters") else None
    return frame and (id(frame), frame.f_lasti), counters and counters.write_count


def _run_heartbeat(heartbeat_path: Path | None) -> None:
    """Touch `heartbeat_path` while the job makes progress. Exit the process when the worker closes stdin."""
    previous_activity = None
    while not select.select([sys.stdin], [], [], 1)[0]:
        if heartbeat_path is None:
            continue
        activity = _sample_activity()
        if activity != previous_activity:
            with suppress(OSError):
                os.utime(heartbeat_path)
        previous_activity = activity
    os._exit(1)


def _translate_error(error: Exception) -> FinetuneError:
    """Convert `error` to the error that is reported on the job."""
    if is_disk_full(error):
        return DiskFull()
    if is_out_of_memory(error):
        return OutOfMemory("The job ran out of memory. Try a smaller base or a lower max_length.")
    return error if isinstance(error, FinetuneError) else TrainingFailed(f"{type(error).__name__}: {error}")


def _run_job(root: str, job_id: str, attempt_number: int, thread_count: int, reserved_gpu_bytes: int) -> None:
    """Run one attempt in the forked child process, with stdout and stderr redirected to the job's log."""
    with Path(root, "logs", job_id).open("ab") as log_file:
        os.dup2(log_file.fileno(), 1)
        os.dup2(log_file.fileno(), 2)
    with suppress(OSError):  # make this process the OOM killer's first choice
        Path("/proc/self/oom_score_adj").write_text("1000")
    is_main_process = os.environ.get("RANK", "0") == "0"
    heartbeat_path = Path(root, "work", f"{job_id}.{attempt_number}", HEARTBEAT_FILE) if is_main_process else None
    threading.Thread(target=_run_heartbeat, args=[heartbeat_path], daemon=True).start()

    from sqlalchemy.exc import DBAPIError

    from finetune.store.database import get_row
    from finetune.store.storage import Storage
    from finetune.store.tables import Job

    storage = Storage(Path(root), os.environ.pop("FINETUNE_DATABASE_URL", None))
    with storage.open_session() as session:
        job = get_row(session, Job, job_id)
    if job.checkpoint:
        # The order of floating-point reductions depends on the thread count, so another count changes the weights.
        thread_count = job.checkpoint["setup"]["threads"]
    configure_process(thread_count)

    import torch

    from finetune.jobs.attempt import Attempt, StaleAttemptError
    from finetune.jobs.execution import execute_job
    from finetune.training.checkpoints import TrainingStopped

    torch.set_num_threads(thread_count)  # a preloading launcher imported torch with its own thread count
    gc.freeze()
    gc.enable()
    attempt = Attempt(storage, job_id, attempt_number)
    stop_event = threading.Event()

    def install_stop_handler() -> None:
        signal.signal(signal.SIGTERM, lambda *_: stop_event.set())

    try:
        execute_job(attempt, job, reserved_gpu_bytes, stop_event, on_training=install_stop_handler)
    except (TrainingStopped, StaleAttemptError):
        os._exit(EXIT_CODE_STOPPED)
    except Exception as error:
        with suppress(OSError):  # the log may be on a full disk
            traceback.print_exc()
        if isinstance(error, DBAPIError) and not is_disk_full(error):
            os._exit(1)  # a database error counts as a crash, so the job resumes from its checkpoint
        if "RANK" in os.environ:
            time.sleep(3)  # if the cause is a crash of another rank, the supervisor kills this process meanwhile
        shutil.rmtree(attempt.workspace, ignore_errors=True)
        attempt.fail_job(_translate_error(error))
    if "RANK" not in os.environ:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(0)  # skip interpreter shutdown, which would delay the next job


def main() -> None:
    """Fork a job for each JSON line on stdin, and write its process id and then its exit code to stdout."""
    os.nice(10)  # inference has priority over training
    gc.disable()  # imports allocate millions of objects, none of which is garbage
    with open(os.dup(1), "w", buffering=1) as reply_pipe:
        os.dup2(2, 1)
        if sys.argv[1:] == ["--preload"]:
            # Import only: thread pools and an initialized GPU driver are not fork-safe.
            import finetune.jobs.execution  # noqa: F401
        for line in sys.stdin:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the job handles a SIGTERM sent to all processes
            if child_pid := os.fork():
                print(child_pid, file=reply_pipe)
                print(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]), file=reply_pipe)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if not child_pid:
                reply_pipe.close()
                return _run_job(*json.loads(line))


if __name__ == "__main__":
    main()
