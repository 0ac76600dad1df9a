"""The `TaskSpec` fields that depend only on the base model."""

from typing import Any

from finetune.models.base import Backbone
from finetune.schemas import TaskName
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks import TASKS


def build_base_spec(task: TaskName, family: type[Backbone], config: Any, tokenizer: Any) -> TaskSpec:
    """Return the default spec of `task` for a base model, given its transformers `config` and `tokenizer`."""
    definition = TASKS[task]
    spec = TaskSpec(
        task=task,
        max_length=min(definition.default_max_length, family.get_position_limit(config)),
        prefix=definition.task_class.prefix if family.uses_task_prefixes else "",
        end_token=tokenizer.eos_token_id,
    )
    return definition.task_class.apply_base_settings(spec, config, tokenizer)
