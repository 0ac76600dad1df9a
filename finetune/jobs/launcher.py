"""The worker's handle on a `job_process` launcher, which forks a process for each job that it receives."""

import json
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

from finetune.jobs.attempt import Attempt
from finetune.store.storage import Storage


class Launcher:
    """Runs one job at a time. With `preload`, the libraries are imported once, before the first fork."""

    def __init__(
        self, storage: Storage, extra_environment: dict[str, str] | None = None, preload: bool = False
    ) -> None:
        environment = os.environ | {"FINETUNE_DATABASE_URL": storage.database_url or ""} | (extra_environment or {})
        environment.pop("FINETUNE_API_KEY", None)
        self._command = [sys.executable, "-P", "-m", "finetune.jobs.job_process"]
        if preload:
            self._command.append("--preload")
        self._environment = environment
        self._log_path = storage.logs_directory / "launcher"
        self._replies: list[int] = []  # the job's process id, then its exit code
        self._start_process()

    def _start_process(self) -> None:
        with self._log_path.open("ab") as log_file:
            self._process = subprocess.Popen(
                self._command,
                bufsize=0,
                stdin=subprocess.PIPE,  # the launcher and its job exit on EOF, even if the worker is killed
                stdout=subprocess.PIPE,
                stderr=log_file,
                env=self._environment,
                process_group=0,  # not a new session: Linux autogroup scheduling would give it a full CPU share
            )

    def launch_job(self, attempt: Attempt, thread_count: int, reserved_gpu_bytes: int) -> None:
        """Start a process for `attempt`. Restart the launcher first if it has exited."""
        if self._process.poll() is not None:
            self.close()
            self._start_process()
        assert self._process.stdin
        arguments = [str(attempt.storage.root), attempt.job_id, attempt.number, thread_count, reserved_gpu_bytes]
        self._process.stdin.write(f"{json.dumps(arguments)}\n".encode())
        self._replies = []

    def poll_exit_code(self, timeout: float | None = 0) -> int | None:
        """Return the job's exit code, or None if it is still running after `timeout` seconds.

        A `timeout` of None blocks. If the launcher exits, its job is killed and the launcher's exit code is returned.
        """
        reply_pipe = self._process.stdout
        assert reply_pipe
        while len(self._replies) < 2 and select.select([reply_pipe], [], [], timeout)[0]:
            if line := reply_pipe.readline():
                self._replies.append(int(line))
            else:
                exit_code = self.close()
                self._replies += [exit_code, exit_code]
        return self._replies[1] if len(self._replies) > 1 else None

    def signal_job(self, signal_number: int) -> None:
        """Send a signal to the job's process, or to the launcher if it has not forked yet."""
        if self.poll_exit_code() is None:
            with suppress(ProcessLookupError):
                os.kill(self._replies[0] if self._replies else self._process.pid, signal_number)

    def kill_job(self) -> None:
        self.signal_job(signal.SIGKILL)
        self.poll_exit_code(None)

    def close(self) -> int:
        """Kill the launcher's process group, and return the launcher's exit code."""
        with self._process:
            if self._process.returncode is None:  # once the launcher is reaped, its group id can be reused
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.returncode
