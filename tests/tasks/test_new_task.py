"""Adds a task to a copy of the source tree, and uses it through a live service."""

import shutil
from pathlib import Path

import pytest

import finetune
from tests.support.data_files import build_csv
from tests.support.server import Service

DEFINITION_SOURCE = """
from finetune.data.columns import parse_column_names
from finetune.data.row_parser import RowParser
from finetune.data.numbers import parse_number
from finetune.tasks.definitions.base import EncoderDefinition


class PercentageRowParser(RowParser):
    def _parse_target(self, cell, column_index):
        return parse_number(super()._parse_target(cell, column_index).removesuffix("%"), ".")


class PercentageDefinition(EncoderDefinition):
    name = "percentage"
    class_path = "finetune.tasks.percentage:PercentageTask"
    route = "classify"
    pipeline_tag = "text-classification"
    row_parser_class = PercentageRowParser
    target_names = parse_column_names("discount")
    main_metric = "loss"
    comparison_metric = "mae"
    is_comparison_metric_minimized = True
    usage_template = "regression.py.jinja"

    def matches_columns(self, mapping):
        return all(str(value).endswith("%") for value in mapping.sampled_values[mapping.target[0]])

    def get_output_names(self, spec):
        return ["percentage"]
"""
TASK_SOURCE = """
from finetune.tasks.regression import RegressionTask


class PercentageTask(RegressionTask):
    def build_prediction(self, item, row, output, options):
        value = min(max(float(output[0]), 0), 100)
        return {"value": value, "text": f"{value:.0f}%"}
"""


def insert_after(path, anchor, addition):
    source = path.read_text(encoding="utf-8")
    assert source.count(anchor) == 1
    path.write_text(source.replace(anchor, anchor + addition), encoding="utf-8")


def write_extended_package(directory):
    """Create a `finetune` package in `directory` that also has the percentage task."""
    package = directory / "finetune"
    package.mkdir(parents=True)
    for path in Path(finetune.__file__).parent.iterdir():
        if path.name in ("tasks", "schemas"):
            shutil.copytree(path, package / path.name)
        else:
            (package / path.name).symlink_to(path)  # A link shares Numba's cache of the compiled kernels.

    (package / "tasks/definitions/percentage.py").write_text(DEFINITION_SOURCE)
    (package / "tasks/percentage.py").write_text(TASK_SOURCE)
    registry_path = package / "tasks/__init__.py"
    import_statement = "from finetune.tasks.definitions.percentage import PercentageDefinition\n"
    insert_after(registry_path, "import TaskDefinition\n", import_statement)
    insert_after(registry_path, "TranslationDefinition(),", " PercentageDefinition(),")
    insert_after(package / "schemas/__init__.py", '"translation",', ' "percentage",')


def test_new_task_is_detected_trained_and_served(tmp_path, checkpoints):
    write_extended_package(tmp_path / "source")
    service = Service(tmp_path / "home", model_dir=checkpoints)
    service.environment["PYTHONPATH"] = f"{tmp_path / 'source'}:{Path(finetune.__file__).parent.parent}"
    discounts = {"fruit": "10%", "stripes": "80%"}
    rows = [(f"{word} {word} {index}", discount) for index in range(50) for word, discount in discounts.items()]
    with service:
        job = service.train(
            build_csv([("text", "discount"), *rows]),
            model="tiny-bert",
            suffix="discounts",
            precision="fp32",
            hyperparameters={"max_steps": 80, "learning_rate": 3e-3},
        )
        predictions = service.classify("discounts", ["fruit fruit 1", "stripes stripes 1"])["data"]
        card = service.http.get("/v1/models/discounts/card").text
    assert (job["task"], job["beats_baseline"]) == ("percentage", True)
    assert [int(prediction["text"].removesuffix("%")) for prediction in predictions] == pytest.approx([10, 80], abs=10)
    assert "A model for percentage" in card
