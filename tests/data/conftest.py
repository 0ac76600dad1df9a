import pytest

from finetune.data.dataset import ExampleDataset
from finetune.schemas.jobs import Columns, FileFormat
from finetune.tasks import TASKS
from finetune.tasks.detection import CandidateTasks


def write_content(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.fixture(scope="module")  # Hypothesis rejects function-scoped fixtures.
def read_dataset(tmp_path_factory):
    """A factory for a dataset of one training file and an optional validation file."""
    directory = tmp_path_factory.mktemp("files")

    def read_dataset(content, name="data.csv", task=None, validation=None, file_format=None, **columns):
        training_file = (write_content(directory / "training", content), name)
        validation_file = (write_content(directory / "validation", validation), name) if validation else None
        tasks = (task,) if task else TASKS
        return ExampleDataset(
            [training_file], validation_file, file_format or FileFormat(), Columns(**columns), CandidateTasks(tasks)
        )

    return read_dataset


@pytest.fixture
def open_dataset(tmp_path):
    """A factory for a dataset of any number of training files, which passes `options` to `ExampleDataset`."""

    def open_dataset(*contents, name="data.csv", tasks=TASKS, columns=None, file_format=None, **options):
        files = [(write_content(tmp_path / str(index), content), name) for index, content in enumerate(contents)]
        return ExampleDataset(
            files, None, file_format or FileFormat(), columns or Columns(), CandidateTasks(tasks), **options
        )

    return open_dataset
