"""Schemas of a job request, the resolved plan that it expands into, and the data report."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictInt, model_validator

from finetune.schemas import MAX_INT32, NAME_PATTERN, FrozenSchema, Json, LongText, Precision, Schema, TaskName, Tuning

ShortText = Annotated[str, Field(min_length=1, max_length=512)]
Metadata = Annotated[dict[ShortText, Annotated[str, Field(max_length=512)]], Field(max_length=16)]
Column = ShortText | Annotated[StrictInt, Field(ge=0)]
MAX_TARGET_COLUMNS = 1000
DecimalMark = Literal[".", ","]


class Columns(Schema):
    """The dataset columns by role. Each column is a header name or a zero-based index."""

    text: Column | Annotated[list[Column], Field(min_length=1, max_length=100)] | None = None
    text_pair: Column | None = Field(None, exclude_if=lambda column: column is None)
    target: Column | Annotated[list[Column], Field(max_length=MAX_TARGET_COLUMNS)] | None = Field(
        None, description="An empty list means that there is no target: the model is trained on plain text."
    )


class FileFormat(Schema):
    encoding: ShortText | None = None
    delimiter: str | None = Field(None, pattern=r'^[^"\r\n]$')
    header: bool | None = None
    sheet: Column | None = Field(None, description="For a workbook: the sheet's name or zero-based index.")
    key: ShortText | None = Field(None, description="For a JSON object: the key that holds the rows.")
    member: ShortText | None = Field(
        None,
        description="For a zip archive: the data file, or the directory that holds the class directories.",
        exclude_if=lambda member: member is None,
    )
    label_separator: ShortText | None = None
    decimal: DecimalMark | None = None


class Hyperparameters(Schema):
    """Training hyperparameters. Omitted or "auto" values are derived from the task and the dataset size."""

    n_epochs: int | None = Field(None, ge=1, le=1000)
    max_steps: int | None = Field(None, ge=1, le=MAX_INT32)
    batch_size: int | None = Field(None, ge=1, le=65536)
    learning_rate: float | None = Field(None, gt=0)
    learning_rate_multiplier: float | None = Field(None, gt=0, le=1000)
    warmup_ratio: float | None = Field(None, ge=0, le=1)
    weight_decay: float | None = Field(None, ge=0, le=1)
    max_length: int | None = Field(None, ge=8)
    lora_rank: int | None = Field(None, ge=1, le=256)
    patience: int | None = Field(None, ge=1, le=1000)
    refit: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _replace_auto_with_none(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: None if value == "auto" else value for key, value in values.items()}


class SearchRequest(Schema):
    minutes: float = Field(
        30, gt=0, le=10_080, description="The time budget, counted from submission. It extends until a trial succeeds."
    )
    models: list[ShortText] = Field(
        [], max_length=16, description="Base models to try. Defaults to `model`, or to several that suit the data."
    )
    max_trials: int = Field(30, ge=1, le=200)


class JobRequest(Schema):
    training_file: ShortText | Annotated[list[ShortText], Field(min_length=1, max_length=100)] | None = None
    teacher: ShortText | None = Field(
        None, description="A classifier to distil. Its files and columns are the defaults."
    )
    unlabelled_file: ShortText | None = Field(None, description="Additional texts for the teacher to label.")
    validation_file: ShortText | None = None
    task: TaskName | None = None
    model: ShortText | None = None
    revision: ShortText | None = Field(None, description="A branch, tag or commit of a Hub model.")
    columns: Columns = Columns()
    format: FileFormat = FileFormat()
    suffix: str | None = Field(None, pattern=NAME_PATTERN, description="The name to register the result under.")
    tuning: Tuning | None = None
    precision: Precision | Literal["auto"] = "auto"
    long_text: LongText = "window"
    devices: int = Field(
        1, ge=1, le=16, description="The number of GPUs, or of CPU processes, for data-parallel training."
    )
    seed: int = Field(0, ge=0, le=MAX_INT32)
    hyperparameters: Hyperparameters = Hyperparameters()
    search: SearchRequest | None = None
    metadata: Metadata | None = None

    @model_validator(mode="after")
    def _require_training_data(self) -> Self:
        if self.teacher is None and (self.training_file is None or self.unlabelled_file):
            raise ValueError("unlabelled_file needs a teacher" if self.training_file else "training_file is required")
        return self

    @model_validator(mode="before")
    @classmethod
    def _normalize_openai_request(cls, values: Any) -> Any:
        """Accept requests from OpenAI clients, which send nulls and may nest hyperparameters under `method`."""
        if not isinstance(values, dict):
            return values
        values = {key: value for key, value in values.items() if value is not None}
        if values.pop("integrations", None):
            raise ValueError("integrations are not supported")
        method = values.pop("method", {"type": "supervised"})
        if not isinstance(method, dict) or method.get("type") != "supervised":
            raise ValueError("the only method is supervised")
        sections = [section for section in (values, method.get("supervised")) if isinstance(section, dict)]
        overrides = [section.get("hyperparameters") or {} for section in sections]
        if all(isinstance(override, dict) for override in overrides):
            values["hyperparameters"] = {key: value for override in overrides for key, value in override.items()}
        return values


class TrainingConfig(Schema):
    """The resolved hyperparameters of a training run."""

    n_epochs: int
    max_steps: int | None
    batch_size: int
    learning_rate: float
    warmup_ratio: float
    weight_decay: float
    max_length: int
    lora_rank: int | None
    patience: int
    refit: bool


class BaseModelRef(Schema):
    """A base model checkpoint, pinned to a Hub commit or to the content hash of a local directory."""

    id: str
    revision: str
    license: str | None = None
    on_hub: bool = True


class DataFile(Schema):
    id: str
    filename: str
    sha256: str


class SearchPlan(Schema):
    minutes: float
    max_trials: int
    metric: str
    candidates: list[tuple[BaseModelRef, TrainingConfig]]
    fixed: list[str]  # hyperparameters that the request set


class JobPlan(Schema):
    """The fully resolved configuration of a job."""

    name: str
    task: TaskName
    base: BaseModelRef
    parent: str | None  # the version that training continues from
    training_files: list[DataFile]
    validation_file: DataFile | None
    columns: Columns
    format: FileFormat
    labels: list[str] | None
    tuning: Tuning
    precision: Precision | Literal["auto"]
    long_text: LongText = "window"
    devices: int = 1
    search: SearchPlan | None = None
    is_trial: bool = False
    teacher: str | None = None
    unlabelled_file: DataFile | None = None
    seed: int
    recipe: TrainingConfig

    @property
    def files(self) -> list[DataFile]:
        return [*self.training_files, *filter(None, [self.validation_file, self.unlabelled_file])]


class RowCounts(FrozenSchema):
    read: int = 0
    used: int = 0
    skipped: int = 0
    excluded: int = Field(
        0,
        description="The skipped rows that are rejected, not annotated or a total. Omitted if there are none.",
        exclude_if=lambda count: count == 0,
    )
    training: int = 0
    validation: int = 0
    truncated: int | None = None  # `truncated` and `windowed` are set after tokenization
    windowed: int | None = None

    @property
    def unusable(self) -> int:
        """The skipped rows that count toward the limit."""
        return self.skipped - self.excluded


class SkippedRow(FrozenSchema):
    file: str
    line: int
    reason: str


class TargetRange(FrozenSchema):
    min: float
    max: float
    mean: float
    std: float


class TokenLengthStatistics(FrozenSchema):
    median: int
    p95: int
    max: int
    total: int


class DataReport(FrozenSchema):
    """Statistics and warnings about a job's dataset."""

    rows: RowCounts = Field(default_factory=RowCounts)
    format: FileFormat = FileFormat()
    schema_name: str | None = Field(None, description="The recognized schema of the first file, such as Label Studio.")
    columns: list[str] = Field([], description="All column names of the first file.")
    labels: dict[str, int] = {}
    target_range: TargetRange | None = None
    examples: list[Json] = []
    duplicates: int = Field(0, description="Rows with the same input and target as another row.")
    conflicts: int = Field(0, description="Inputs that occur with different targets.")
    overlap: int = Field(0, description="Validation rows whose input is also in training.")
    input_tokens: TokenLengthStatistics | None = None
    target_tokens: TokenLengthStatistics | None = None
    estimated_seconds: int | None = Field(None, description="The estimated training time on the responding machine.")
    skipped: list[SkippedRow] = Field([], description="The first 1,000 skipped rows.")
    warnings: list[str] = []

    def add_warnings(self, warnings: Iterable[str]) -> Self:
        """Return a copy with `warnings` appended."""
        return self.replace(warnings=[*self.warnings, *warnings])
