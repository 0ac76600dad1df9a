"""The engine's Prometheus metrics."""

from weakref import WeakSet

from prometheus_client import Counter, Gauge, Histogram

from finetune.ops.step_runner import StepRunner

STEP_RUNNERS: WeakSet[StepRunner] = WeakSet()  # one for each loaded base

BATCH_SIZE = Histogram(
    "finetune_batch_size", "Sequences in one step of the engine.", buckets=[2**power for power in range(11)]
)
QUEUE_SECONDS = Histogram("finetune_queue_seconds", "Time from a request's arrival at the engine to its first step.")
REQUESTS_WAITING = Gauge("finetune_queue_requests", "Inference requests that are waiting or running.")
_TOKENS = Counter("finetune_tokens", "Prompt and completion tokens.", ["kind"])
PROMPT_TOKENS = _TOKENS.labels("prompt")
COMPLETION_TOKENS = _TOKENS.labels("completion")
LOADED_BYTES = Gauge("finetune_loaded_bytes", "Weights of loaded models.")
Gauge("finetune_cuda_graphs", "Captured CUDA graphs of the loaded bases.").set_function(
    lambda: sum(runner.graph_count for runner in STEP_RUNNERS.copy())
)
Gauge("finetune_cuda_graph_fallbacks", "Loaded bases that run eagerly because a CUDA graph failed.").set_function(
    lambda: sum(runner.fallback_reason is not None for runner in STEP_RUNNERS.copy())
)
