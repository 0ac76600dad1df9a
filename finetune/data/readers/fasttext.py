"""Reader for fastText files, in which each line has a text and words such as `__label__billing`."""

import re
from collections.abc import Iterator

from finetune.data.readers.text import TextFile
from finetune.data.table import ExportSchema, Record, Table, build_record
from finetune.schemas.jobs import FileFormat

_LABEL_PATTERN = re.compile(r"(?<!\S)__label__([^\s,]+)[ \t]*,?")


def is_fasttext(file: TextFile) -> bool:
    """Return whether most of the first lines have a label, and the first line is not a header."""
    lines = file.first_lines
    is_labelled = [bool(_LABEL_PATTERN.search(line)) for line in lines]
    return sum(is_labelled) > len(lines) / 2 and (is_labelled[0] or not re.search("[\t,;|]", lines[0]))


def read_fasttext(file: TextFile) -> Table:
    def iter_records() -> Iterator[Record]:
        for line_number, line in enumerate(file.iter_lines(), 1):
            if line.strip():
                yield build_record(line_number, [_LABEL_PATTERN.sub("", line).strip(), _LABEL_PATTERN.findall(line)])

    schema = ExportSchema("fastText", may_be_unlabelled=True)
    return Table(file.name, ["text", "label"], FileFormat(encoding=file.encoding), iter_records, schema=schema)
