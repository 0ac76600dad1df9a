"""The definition of translation, and of any other sequence-to-sequence mapping."""

from finetune.data.columns import parse_column_names
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks.definitions.base import Seq2SeqDefinition


class TranslationDefinition(Seq2SeqDefinition):
    name = "translation"
    class_path = "finetune.tasks.translation:TranslationTask"
    pipeline_tag = "translation"
    target_names = parse_column_names("translation")

    def describe_length_limit(self, spec: TaskSpec) -> str:
        return (
            f"The maximum input length is {spec.max_length} tokens. A longer input is rejected, unless `long_text` is "
            "`truncate`."
        )
