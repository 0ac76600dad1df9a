"""The definition of summarization."""

from finetune.data.columns import parse_column_names
from finetune.tasks.definitions.base import Seq2SeqDefinition


class SummarizationDefinition(Seq2SeqDefinition):
    name = "summarization"
    class_path = "finetune.tasks.summarization:SummarizationTask"
    route = "summarize"
    pipeline_tag = "summarization"
    target_names = parse_column_names("summary highlights tldr")
