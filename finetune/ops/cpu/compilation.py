"""Logs when Numba compiles the CPU kernels instead of reading them from its cache."""

import logging
from contextlib import AbstractContextManager

import finetune.ops.cpu.kernels  # noqa: F401 (sets the variables that Numba reads on import)

# isort: split
from numba.core import event

logger = logging.getLogger(__name__)


class _CompilationListener(event.Listener):
    has_logged = False

    def on_start(self, _: event.Event) -> None:
        if not self.has_logged:
            self.has_logged = True
            message = "Compiling kernels for this CPU. This takes about a minute, and later starts reuse them."
            logger.warning(message, extra={"notice": True})

    def on_end(self, _: event.Event) -> None:
        """Do nothing. `Listener` declares this method abstract."""


def log_compilation() -> AbstractContextManager[object]:
    """Return a context manager that logs one warning if Numba compiles a function within it."""
    return event.install_listener("numba:compile", _CompilationListener())
