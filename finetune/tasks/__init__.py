"""The task registry, which does not import torch.

A task is a `TaskDefinition` (columns, parsing, route, head and defaults) and a `Task` (tokenization, loss, metrics and
predictions). Other packages use those two interfaces, and never test which task they have.
"""

from finetune.schemas import Architecture, TaskName
from finetune.tasks.definitions.base import TaskDefinition
from finetune.tasks.definitions.classification import ClassificationDefinition
from finetune.tasks.definitions.generation import GenerationDefinition
from finetune.tasks.definitions.multilabel import MultilabelDefinition
from finetune.tasks.definitions.question_answering import QuestionAnsweringDefinition
from finetune.tasks.definitions.regression import RegressionDefinition
from finetune.tasks.definitions.summarization import SummarizationDefinition
from finetune.tasks.definitions.token_classification import TokenClassificationDefinition
from finetune.tasks.definitions.translation import TranslationDefinition

# The first task of an architecture is its default.
TASKS: dict[TaskName, TaskDefinition] = {
    definition.name: definition
    for definition in (
        ClassificationDefinition(),
        MultilabelDefinition(),
        RegressionDefinition(),
        TokenClassificationDefinition(),
        QuestionAnsweringDefinition(),
        GenerationDefinition(),
        SummarizationDefinition(),
        TranslationDefinition(),
    )
}


def list_task_names(architecture: Architecture) -> tuple[TaskName, ...]:
    """Return the tasks that a base model with `architecture` can be trained for, starting with its default."""
    return tuple(name for name, definition in TASKS.items() if definition.architecture == architecture)
