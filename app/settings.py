"""The service's settings. Each field is read from a FINETUNE_* environment variable."""

import ipaddress
import os
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, HttpUrl, SecretStr, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from finetune.system_resources import configure_process

if TYPE_CHECKING:
    from finetune.store.base_models import BaseModelStore
    from finetune.store.storage import Storage


@lru_cache(maxsize=16)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _parse_list(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="FINETUNE_", env_ignore_empty=True)

    home: Path = Path("~/.finetune")
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    api_key: SecretStr | None = None
    database_url: SecretStr | None = None
    worker: bool = True
    ray_address: str | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    cuda_graphs: bool = True
    allowed_bases: Annotated[list[str], NoDecode, BeforeValidator(_parse_list)] = ["*"]
    model_dir: Path | None = None
    threads: int | None = Field(None, ge=1)
    memory_budget_mb: int | None = Field(None, ge=0)
    max_requests: int = Field(1024, ge=1)
    max_upload_mb: int = Field(2048, ge=1)
    max_request_mb: int = Field(32, ge=1)
    lease_seconds: int = Field(30, ge=3)
    stall_seconds: int = Field(300, ge=3)
    webhook_urls: Annotated[list[HttpUrl], NoDecode, BeforeValidator(_parse_list)] = []
    webhook_secret: SecretStr | None = None
    log_level: Literal["info", "warning", "error"] = "info"

    @model_validator(mode="after")
    def _require_webhook_secret(self) -> Self:
        if self.webhook_urls and not self.webhook_secret:
            raise ValueError("FINETUNE_WEBHOOK_URLS requires FINETUNE_WEBHOOK_SECRET")
        return self

    def configure_process(self) -> None:
        """Apply `threads`, `device` and `cuda_graphs` to this process and its children, before torch is imported."""
        configure_process(self.threads, hide_gpus=self.device == "cpu")
        os.environ["FINETUNE_CUDA_GRAPHS"] = str(int(self.cuda_graphs))  # `select_compute` reads only 0 as false

    def open_storage(self) -> "Storage":
        from finetune.store.storage import Storage

        return Storage(self.home, self.database_url.get_secret_value() if self.database_url else None)

    def open_base_models(self, storage: "Storage") -> "BaseModelStore":
        from finetune.store.base_models import BaseModelStore

        return BaseModelStore(storage, self.model_dir, self.allowed_bases)
