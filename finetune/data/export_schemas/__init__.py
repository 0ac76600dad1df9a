"""Adapters for the schemas that labelling tools and other trainers export.

An adapter recognizes its schema by a table's structure, and returns None for any other table. It converts the tool's
annotations to plain columns, marks the rows that must not be learned, and describes the columns in an `ExportSchema`.
"""

from finetune.data.export_schemas import argilla, chat, label_studio, simple, token_rows
from finetune.data.table import Table

_ADAPTERS = (
    label_studio.adapt_tasks,
    label_studio.adapt_flat_export,
    argilla.adapt_records,
    argilla.adapt_legacy_records,
    simple.adapt_prodigy,
    simple.adapt_doccano,
    simple.adapt_spacy,
    simple.adapt_jira,
    simple.adapt_google_forms,
    simple.adapt_translations,
    simple.adapt_multi_hot,
    chat.adapt_conversations,
    token_rows.adapt_token_rows,
)


def apply_export_schema(table: Table) -> Table:
    """Return the result of the first adapter that recognizes `table`, or else `table`."""
    if table.schema.name:
        return table
    return next(filter(None, (adapt(table) for adapt in _ADAPTERS)), table)
