"""Writer for Parquet."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from finetune.data.writers.annotations import Annotations


def extend_parquet(annotations: Annotations, path: Path) -> None:
    """Copy the input with its schema and metadata, and append the new columns."""
    added_rows = [values for _, values in annotations.rows]
    table = pq.read_table(annotations.path)
    for index, name in enumerate(annotations.names):
        table = table.append_column(name, pa.array([values[index] for values in added_rows]))
    pq.write_table(table, path)
