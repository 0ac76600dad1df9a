"""An estimate of training time, from the token counts, the base model's size and the device's throughput."""

import math
from typing import Any

from finetune.ops.device import estimate_flops, select_compute
from finetune.schemas.jobs import DataReport, JobPlan
from finetune.training.hyperparameters import count_steps

_STEP_EFFICIENCY = 0.6  # the throughput of a whole step, relative to that of its matrix multiplications
_STEP_OVERHEAD_SECONDS = 0.03  # Python overhead, which is independent of the batch size


def estimate_training_seconds(plan: JobPlan, model_config: Any, report: DataReport) -> int:
    """Estimate the duration of the training steps of `plan`, including a refit. `report` must have token counts."""
    config = plan.recipe
    row_counts = report.rows
    step_count = count_steps(config, max(row_counts.training, 1))
    if config.refit:
        step_count += count_steps(config, max(row_counts.used, 1))

    input_tokens = report.input_tokens.total if report.input_tokens else 0
    target_tokens = report.target_tokens.total if report.target_tokens else 0
    window_length = min(report.input_tokens.median if report.input_tokens else 0, config.max_length)
    hidden_size = model_config.hidden_size
    # In each layer, a token is multiplied by about 12 hidden_size² weights, and by the keys and values of its window.
    macs_per_token = model_config.num_hidden_layers * hidden_size * (12 * hidden_size + 6 * window_length)
    total_macs = (input_tokens + target_tokens) * macs_per_token + target_tokens * hidden_size * model_config.vocab_size
    # Two operations for each of the forward pass, the input gradient and, in full tuning, the weight gradient.
    flops_per_mac = 4 if plan.tuning == "lora" else 6
    step_flops = total_macs / max(row_counts.used, 1) * min(config.batch_size, row_counts.used) * flops_per_mac

    is_frozen = plan.tuning == "lora"
    device_flops = estimate_flops(select_compute(plan.precision, is_frozen=is_frozen), is_frozen)
    return math.ceil(step_count * (_STEP_OVERHEAD_SECONDS + step_flops / device_flops / _STEP_EFFICIENCY))
