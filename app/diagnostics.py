"""Builds the report that `finetune doctor` and GET /v1/diagnostics share. Importing this module imports torch."""

from app.settings import Settings
from finetune.engine.metrics import STEP_RUNNERS
from finetune.models.loader import FAMILIES
from finetune.ops.diagnostics import collect_diagnostics
from finetune.schemas.diagnostics import Diagnostics


def build_diagnostics(settings: Settings) -> Diagnostics:
    """Describe this process, to which `settings` must already be applied."""
    fp16_support = {name: family.supports_fp16 for name, family in FAMILIES.items()}
    fallback_reasons = [runner.fallback_reason for runner in STEP_RUNNERS.copy() if runner.fallback_reason]
    return collect_diagnostics(settings.device, fp16_support, fallback_reasons)
