"""The one thread that runs inference. It steps each busy `EngineCore` in turn."""

import logging
import queue
import threading

from finetune.engine.core import EngineCore
from finetune.engine.request import EngineRequest

logger = logging.getLogger(__name__)


type Submission = tuple[EngineCore, EngineRequest]


class Engine:
    def __init__(self) -> None:
        self._submissions: queue.SimpleQueue[list[Submission] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run_loop, name="engine", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, submissions: list[Submission]) -> None:
        self._submissions.put(submissions)

    def close(self) -> None:
        self._submissions.put(None)
        self._thread.join()

    def _run_loop(self) -> None:
        busy_cores: list[EngineCore] = []
        while self._receive_requests(busy_cores):
            busy_cores = [core for core in busy_cores if self._step_core(core)]

    def _receive_requests(self, busy_cores: list[EngineCore]) -> bool:
        """Return False once closed. It blocks only while idle, so no request is delayed to fill a batch."""
        while not (busy_cores and self._submissions.empty()):
            submissions = self._submissions.get()
            if submissions is None:
                return False
            for core, request in submissions:
                core.add_request(request)
                if core not in busy_cores:
                    busy_cores.append(core)
        return True

    @staticmethod
    def _step_core(core: EngineCore) -> bool:
        """Return whether the core has more work."""
        try:
            core.step()
        except Exception as error:  # the thread must survive, since it serves every other base too
            logger.exception("A step failed outside its batch, so all requests to its base fail")
            core.fail_all_requests(error)
        return core.has_work
