"""Fine-tune a model on a labelled file and serve it at a low-latency endpoint."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from finetune.client import Client

__all__ = ["Client"]


def __getattr__(name: str) -> Any:
    """Import `Client` lazily, because the service and job processes do not use it."""
    if name == "Client":
        from finetune.client import Client

        return Client
    raise AttributeError(name)
