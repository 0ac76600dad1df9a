"""Alias promotion, optionally gated on a comparison over a labelled file."""

import asyncio

from finetune.data.examples import normalize_label
from finetune.errors import Conflict, InvalidInput
from finetune.registry.versions import Registry
from finetune.schemas import Json
from finetune.schemas.registry import AliasTarget, EvaluationRequest
from finetune.serving.model_comparison import evaluate_version
from finetune.serving.service import InferenceService
from finetune.store.model_references import DEFAULT_ALIAS, format_version_id
from finetune.store.tables import Version


def _describe_regression(result: Json, allowed_lost_labels: list[str]) -> str | None:
    """Return why the comparison `result` blocks the promotion, or None if it does not."""
    labels = result.get("labels", {})
    if lost_labels := sorted(set(labels.get("lost", ())) - set(allowed_lost_labels)):
        return f"would lose the labels {lost_labels[:20]}. If that is intended, list them in allow_lost_labels"
    if result["difference"]["is_worse"]:
        values = " against ".join(f"{model['value']:.4f} for {model['model']}" for model in result["models"])
        return f"is worse: its {result['metric']} is {values}"
    if labels.get("dropped"):
        return f"is worse on the labels {[drop['label'] for drop in labels['dropped'][:20]]}"
    if labels.get("is_worse_on_shared"):
        return "is worse on the labels that both versions have"
    return None


async def promote_version(
    registry: Registry, inference: InferenceService, name: str, alias: str, target: AliasTarget
) -> tuple[Version, Json | None]:
    """Point `alias` at the target version, and return that version and the comparison result, if any.

    An alias that does not exist yet is compared with the default alias.
    """
    current_version = await asyncio.to_thread(registry.find_version, f"{name}@{alias}")
    result = None
    if target.if_not_worse_on:
        candidate = await asyncio.to_thread(registry.get_version, f"{name}:{target.version}")
        reference = current_version or await asyncio.to_thread(registry.find_version, f"{name}@{DEFAULT_ALIAS}")
        if reference is None:
            message = f"{name} has no alias {alias} or {DEFAULT_ALIAS} to compare with. Leave if_not_worse_on out."
            raise InvalidInput(message, "if_not_worse_on")
        request = EvaluationRequest(
            file=target.if_not_worse_on,
            against=format_version_id(reference),
            **target.model_dump(include={"columns", "format", "include_trained_rows"}),
        )
        # A label that the candidate still has is compared like any other.
        candidate_labels = registry.get_manifest(candidate).spec.normalized_labels
        allowed_labels = list(map(normalize_label, target.allow_lost_labels))
        retired_labels = set(allowed_labels) - candidate_labels
        result = await evaluate_version(registry, inference, format_version_id(candidate), request, retired_labels)
        if regression := _describe_regression(result, allowed_labels):
            message = " ".join([f"{format_version_id(candidate)} {regression}.", *result["summary"]])
            raise Conflict(message, "if_not_worse_on")
    expected_version = current_version if result else None
    version = await asyncio.to_thread(registry.set_alias, name, alias, target.version, expected_version)
    return version, result
