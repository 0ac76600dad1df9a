"""Rendering of model cards in the Hugging Face Hub format."""

import json
import re
from importlib import metadata
from typing import Any

import jinja2
from huggingface_hub import EvalResult, ModelCardData

from finetune.models.base import Backbone
from finetune.schemas.jobs import BaseModelRef, DataReport, JobPlan
from finetune.schemas.manifest import Manifest
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks import TASKS


def _escape_markdown(value: object) -> str:
    """Escape user text so that Markdown renders it literally, on one line."""
    text = " ".join(str(value).split())
    return re.sub(r"[\\`*\[\]<>|&~]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"\\{match[0]}", text)


def _format_python_literal(value: object) -> str:
    """Format `value` as a Python literal, with backticks escaped so that it cannot close a code fence."""
    return json.dumps(value, ensure_ascii=False).replace("`", "\\u0060")


def _build_example_input(spec: TaskSpec) -> object:
    return "Your text" if len(spec.input_names) == 1 else dict.fromkeys(spec.input_names, "Your text")


def _render_template(template_name: str, **context: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader("model_cards", ""), jinja2.PackageLoader("finetune.tasks")]),
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"escape_markdown": _escape_markdown, "python_literal": _format_python_literal}
    return environment.get_template(template_name).render(context)


def _build_usage_context(
    family: type[Backbone], manifest: Manifest, export_format: str | None = None
) -> dict[str, Any]:
    definition = TASKS[manifest.spec.task]
    head_spec = definition.build_head_spec(manifest.spec)
    return {
        "task": definition,
        "head": head_spec,
        "spec": manifest.spec,
        "base": manifest.base,
        "auto_class": family.get_hf_spec(head_spec).auto_class.__name__,
        "export_format": export_format or ("adapter" if manifest.tuning == "lora" else "merged"),
    }


def render_export_card(
    stored_card: str, model_id: str, family: type[Backbone], manifest: Manifest, export_format: str
) -> str:
    """Replace the usage section of `stored_card` with the code that loads the `export_format` export."""
    context = _build_usage_context(family, manifest, export_format)
    usage = _render_template("usage.md.jinja", model_id=model_id, **context)
    # Stored cards contain this heading, so it must not change in the template.
    usage_heading = usage.splitlines()[0]
    description = stored_card.partition(f"\n{usage_heading}\n")[0].rstrip()
    if export_format != "adapter":
        library = "onnx" if export_format == "onnx" else "transformers"
        description = re.sub(r"^library_name: \w+$", f"library_name: {library}", description, count=1, flags=re.M)
    return f"{description}\n\n{usage}\n"


def render_import_card(model_id: str, family: type[Backbone], origin: BaseModelRef, manifest: Manifest) -> str:
    """Render the card of a version imported from `origin`."""
    pipeline_tag = TASKS[manifest.spec.task].pipeline_tag
    front_matter = ModelCardData(base_model=manifest.base.id, license=origin.license, pipeline_tag=pipeline_tag)
    context = {"model_id": model_id, "origin": origin, "manifest": manifest} | _build_usage_context(family, manifest)
    return _render_template("import.md.jinja", front_matter=front_matter.to_yaml(), **context)


def render_version_card(
    model_id: str, family: type[Backbone], plan: JobPlan, report: DataReport, manifest: Manifest, run: dict[str, Any]
) -> str:
    """Render the card of a trained version. `run` has the step count, duration, precision and device."""
    data_hash = plan.training_files[0].sha256
    front_matter = ModelCardData(
        model_name=model_id,
        base_model=plan.base.id,
        base_model_revision=plan.base.revision,
        license=plan.base.license,
        library_name="peft" if plan.tuning == "lora" else "transformers",
        pipeline_tag=TASKS[plan.task].pipeline_tag,
        eval_results=[
            EvalResult(TASKS[plan.task].pipeline_tag, "private", f"sha256:{data_hash}", name, round(value, 4))
            for name, value in manifest.assessment.metrics.items()
        ],
    )
    return _render_template(
        "version.md.jinja",
        front_matter=front_matter.to_yaml(),
        model_id=model_id,
        plan=plan,
        report=report,
        evaluation=manifest.assessment,
        run=run,
        example=json.dumps(_build_example_input(manifest.spec)).replace("'", "\\u0027").replace("`", "\\u0060"),
        **_build_usage_context(family, manifest),
        libraries={name: metadata.version(name) for name in ("finetune-service", "torch", "transformers", "peft")},
    )
