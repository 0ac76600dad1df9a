"""The report of `finetune doctor` and GET /v1/diagnostics."""

from typing import Literal

from pydantic import Field

from finetune.schemas import Precision, Schema


class GpuInfo(Schema):
    index: int
    name: str
    memory_bytes: int
    compute_capability: str


class Precisions(Schema):
    """The precisions that `precision: auto` selects."""

    lora_training: Precision
    full_training: Precision
    serving: Precision = Field(description="A model is served in fp32 instead if this degrades its results.")


class FastPath(Schema):
    name: Literal["gpu", "cuda_graphs", "cpu_kernels", "int8", "bf16", "fp16"]
    in_use: bool
    detail: str = Field(description="What is in use, or why it is not.")
    fix: str | None = Field(None, description="How to enable it, if that is possible on this machine.")
    speedup: float | None = Field(None, description="Of a matrix product over fp32, if measured.")


class Diagnostics(Schema):
    object: Literal["diagnostics"] = "diagnostics"
    device: Literal["cpu", "cuda"]
    error: str | None = Field(description="Why the service cannot start with these settings.")
    gpus: list[GpuInfo]
    driver_version: str | None
    cuda_version: str | None = Field(description="The version that PyTorch is built for.")
    torch_version: str
    threads: int
    memory_bytes: int = Field(description="Of the device.")
    backend: Literal["cpu_kernels", "static"]
    precision: Precisions
    family_precision: dict[str, Precisions] = Field(description="The model families that differ from `precision`.")
    fast_paths: list[FastPath]
