"""Request and response schemas of the model registry endpoints."""

from typing import Self

from pydantic import BaseModel, Field, model_validator

from finetune.schemas import MAX_INT32, NAME_PATTERN, Interval, Precision, Schema, TaskName
from finetune.schemas.jobs import Columns, FileFormat, ShortText


class MetricCoverage(BaseModel):
    """The row counts and confidence intervals of a job's or a model's `metrics`."""

    evaluation_rows: int | None = None
    metric_rows: dict[str, int] | None = Field(None, description="The number of rows that each metric covers.")
    intervals: dict[str, Interval] | None = Field(None, description="Each metric's 95% confidence interval.")
    unmeasured_labels: list[str] | None = Field(None, description="Labels with no validation rows.")


class EvaluationRequest(Schema):
    file: ShortText
    against: ShortText | None = Field(None, description="A second version to compare with.")
    columns: Columns = Columns()
    format: FileFormat = FileFormat()
    include_trained_rows: bool = False


class AliasTarget(Schema):
    version: int = Field(ge=1, le=MAX_INT32)
    if_not_worse_on: ShortText | None = Field(
        None, description="A labelled file for comparison with the alias's current version."
    )
    allow_lost_labels: list[str] = Field([], max_length=10_000, description="Labels that the version may lack.")
    columns: Columns = Columns()
    format: FileFormat = FileFormat()
    include_trained_rows: bool = False

    @model_validator(mode="after")
    def _require_file_for_options(self) -> Self:
        options = self.model_dump(exclude_defaults=True, exclude={"version"})
        if options and not self.if_not_worse_on:
            raise ValueError(f"{next(iter(options))} needs if_not_worse_on")
        return self


class ImportRequest(Schema):
    name: str = Field(pattern=NAME_PATTERN)
    source: ShortText | None = Field(None, description="A Hub id, or a directory under FINETUNE_MODEL_DIR.")
    revision: ShortText | None = None
    file: ShortText | None = Field(None, description="An uploaded zip archive, instead of `source`.")
    base: ShortText | None = Field(None, description="Overrides the base model named in an adapter's config.")
    task: TaskName | None = None
    labels: list[ShortText] | None = Field(
        None, max_length=10_000, description="Label names, in the order of the head's outputs."
    )
    pairs: bool = Field(False, description="Whether the model takes text pairs.")
    prefix: str | None = Field(None, max_length=512, description="The task prefix for a T5 model's inputs.")
    precision: Precision = "fp32"

    @model_validator(mode="after")
    def _require_one_source(self) -> Self:
        if (self.source is None) == (self.file is None):
            raise ValueError("exactly one of source and file is required")
        return self
