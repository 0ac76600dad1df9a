"""Translation, and any other sequence-to-sequence mapping."""

from finetune.data.dataset import ExampleDataset
from finetune.data.language import get_language_name
from finetune.models.base import Backbone
from finetune.schemas.jobs import JobPlan
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks.seq2seq import Seq2SeqTask


class TranslationTask(Seq2SeqTask):
    """Uses T5's translation prefix if both columns are named after a language."""

    @classmethod
    def build_spec(
        cls, base_spec: TaskSpec, family: type[Backbone], plan: JobPlan, dataset: ExampleDataset
    ) -> TaskSpec:
        spec = super().build_spec(base_spec, family, plan, dataset)
        languages = [get_language_name(str(column)) for column in (dataset.columns.text, dataset.columns.target)]
        if family.uses_task_prefixes and all(languages):
            return spec.replace(prefix="translate {} to {}: ".format(*languages))
        return spec
