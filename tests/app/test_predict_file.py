"""Tests of `finetune predict --file`. The output must keep every input cell, type and sheet, or not be written."""

import csv
import datetime
import gzip
import json
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from typer.testing import CliRunner

from app.cli.predict import predict as predict_command
from app.cli.predict_file import predict_file
from app.cli.prediction_summary import summarize_entry
from finetune.errors import InvalidInput
from tests.support.data_files import build_workbook, replace_in_zip

PREDICTION_COLUMNS = ["prediction", "prediction_score", "prediction_note"]
# A JSON object without its closing brace, which is how it appears before the added fields.
JSON_PREFIX = '{"text": "ten ten", "id": 1199, "ok": true, "none": null, "big": 12345678901234567890123, "price": 1.10'


@pytest.fixture
def run_prediction(service, classification_job, tmp_path):
    """A function that saves `content` as `input_name`, runs `predict_file` on it, and returns the output path.

    Without `output_name`, the input file is updated in place. `model_overrides` replaces fields of the model's details.
    """

    def predict_content(content, input_name, output_name=None, model="pets", model_overrides=None, **options):
        input_path = tmp_path / input_name
        input_path.write_bytes(content.encode() if isinstance(content, str) else content)
        output_path = tmp_path / (output_name or input_name)
        model_details = service.request("GET", f"/v1/models/{model}") | (model_overrides or {})
        predict_file(service, model_details, input_path, output_path, None, options, as_json=False)
        return output_path

    return predict_content


def read_csv(path, **options):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, **options))


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_predict_command(service, *arguments):
    cli = typer.Typer()
    cli.command()(predict_command)
    result = CliRunner().invoke(cli, [*map(str, arguments), "--url", service.url], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_predict_file_copies_input_rows_and_escapes_formulas(run_prediction, capsys):
    content = 'id;Text;note\n007;ten ten;=1+1\n-5;;"line\nbreak"\n3;two two;"café; @x"\n'.encode("cp1252")
    assert [row[:4] for row in read_csv(run_prediction(content, "in.csv", "out.csv"), delimiter=";")] == [
        ["id", "Text", "note", "prediction"],
        ["007", "ten ten", "'=1+1", "10"],
        ["-5", "", "line\nbreak", ""],
        ["3", "two two", "café; @x", "<b>2</b>|"],
    ]
    assert "1 row has no prediction" in capsys.readouterr().err
    cell = openpyxl.load_workbook(run_prediction(content, "in.csv", "out.xlsx")).active["C2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")


def test_predict_file_reads_compressed_export_and_keeps_its_fields(run_prediction):
    tasks = [{"data": {"text": text}, "annotations": []} for text in ("ten ten", "two two")]
    content = gzip.compress(json.dumps(tasks).encode())
    rows = json.loads(run_prediction(content, "in.json.gz", "out.json").read_text())
    assert [list(row) for row in rows] == [["data", "annotations", *PREDICTION_COLUMNS]] * 2
    assert rows[0]["prediction"] == "10"
    with pytest.raises(InvalidInput, match="in place"):
        run_prediction(content, "in.json.gz")


def test_predict_file_continues_after_rejected_row(service, generation_job, tmp_path):
    (tmp_path / "in.csv").write_text(f"prompt\nping\n{'la ' * 1100}\ntick\n")
    stdout = run_predict_command(service, "echoes", "--file", tmp_path / "in.csv", "--json")
    first_row, rejected_row, last_row = map(json.loads, stdout.splitlines())
    assert (first_row["prediction"], last_row["prediction"]) == ("pong", "tock 茶🙂 tock")
    assert "line 3" in rejected_row["prediction_note"]
    assert "1024" in rejected_row["prediction_note"].replace(",", "")
    assert "".join(service.stream("echoes", "tick")) == last_row["prediction"]


def test_predict_file_drops_final_assistant_message(run_prediction, generation_job):
    row = {"messages": [{"role": "user", "content": "ping"}, {"role": "assistant", "content": "wrong"}]}
    assert read_json_lines(run_prediction(json.dumps(row), "in.jsonl", model="echoes"))[0]["prediction"] == "pong"


def test_predict_file_in_place_preserves_every_csv_line(run_prediction):
    lines = ["Export of March", "", "text,phone", '"ten ten",+44 20', '"two" two,@x', "ten ten,a,spilled", "ten ten"]
    output_lines = run_prediction("\r\n".join(lines), "in.csv").read_bytes().decode("utf-8-sig").split("\r\n")
    assert [output_line[: len(line)] for line, output_line in zip(lines, output_lines, strict=True)] == lines
    assert output_lines[:3] == [*lines[:2], "text,phone,," + ",".join(PREDICTION_COLUMNS)]
    rows = list(csv.reader(output_lines[3:]))
    assert [row[3] for row in rows] == ["10", "", "", "10"]
    assert rows[1][5].startswith("line 5: the row is malformed")


def test_predict_file_copies_malformed_and_extra_cells(run_prediction):
    content = 'text,note,note\nten ten,a,b\n"two" two,c,d\nten ten,e,f,g\n'
    assert read_csv(run_prediction(content, "in.csv", "out.csv"))[2][:3] == ['"two" two', "c", "d"]
    rows = read_json_lines(run_prediction(content, "in.csv", "out.jsonl"))
    assert [(row["note"], row["note_2"], row.get("extra_cells")) for row in rows] == [
        ("a", "b", None),
        ("c", "d", None),
        ("e", "f", ["g"]),
    ]


def test_predict_file_selects_format_by_output_extension(run_prediction):
    content = "text\tid\nten ten\t1\n"
    assert read_csv(run_prediction(content, "in.tsv", "out.csv"))[1][:3] == ["ten ten", "1", "10"]
    assert json.loads(run_prediction(content, "in.tsv", "out.json").read_text())[0]["prediction"] == "10"


def test_predict_file_preserves_json_types_and_malformed_lines(run_prediction):
    content = f'{JSON_PREFIX}}}\n{{"text": "broken\n{{"text": "two two", "late": [{{"a": 1}}]}}\n'
    first_line, malformed_line, last_line = run_prediction(content, "in.jsonl").read_text().splitlines()
    assert first_line.startswith(f'{JSON_PREFIX}, "prediction": "10"')
    assert malformed_line == '{"text": "broken'
    assert last_line.startswith('{"text": "two two", "late": [{"a": 1}], "prediction"')
    assert read_json_lines(run_prediction(content, "in.jsonl", "out.jsonl"))[1]["extra_cells"] == ['{"text": "broken']
    rows = list(openpyxl.load_workbook(run_prediction(content, "in.jsonl", "out.xlsx")).active.values)
    assert rows[1][:6] == ("ten ten", 1199, True, None, "12345678901234567890123", 1.1)


def test_predict_file_preserves_other_keys_of_json_document(run_prediction):
    output = run_prediction(f'{{"version": 2.0, "data": [{JSON_PREFIX}}}, 7]}}', "in.json").read_text()
    assert output.startswith(f'{{"version": 2.0, "data": [{JSON_PREFIX}, "prediction": "10"')
    assert json.loads(output)["data"][1] == 7


@pytest.mark.parametrize("output_name", ["in.xlsx", "out.xlsx"])
def test_predict_file_preserves_workbook_sheets_types_and_formulas(run_prediction, tmp_path, output_name):
    day = datetime.datetime(2024, 3, 1)
    rows = [["March"], [], ["text", "day", "total"], ["two two", day, 424242], ["#N/A", True, 7]]
    content = build_workbook(Data=rows, Notes=[["Keep me", 1.5]])
    content = replace_in_zip(content, b"<v>424242</v>", b"<f>1+1</f><v>2</v>")
    (tmp_path / "original").write_bytes(content)
    output_path = run_prediction(content, "in.xlsx", output_name, format={"sheet": "Data"})

    output_rows = list(openpyxl.load_workbook(output_path, data_only=True, read_only=True)["Data"].values)
    assert [row[:4] for row in output_rows[2:]] == [
        ("text", "day", "total", "prediction"),
        ("two two", day, 2, "<b>2</b>|"),
        ("#N/A", True, 7, None),
    ]
    assert output_rows[4][5] == "line 5: the input is the spreadsheet error #N/A"
    sheet = openpyxl.load_workbook(output_path)["Data"]
    assert (sheet["A1"].value, sheet["C4"].value) == ("March", "=1+1")
    with zipfile.ZipFile(tmp_path / "original") as original, zipfile.ZipFile(output_path) as output:
        changed_members = [name for name in original.namelist() if original.read(name) != output.read(name)]
    assert changed_members == ["xl/worksheets/sheet2.xml"]


def test_predict_file_preserves_parquet_schema(run_prediction, tmp_path):
    table = pa.table({"text": ["ten ten"], "id": pa.array([7], pa.int8()), "day": [datetime.date(2024, 3, 1)]})
    pq.write_table(table, tmp_path / "original")
    output_table = pq.read_table(run_prediction((tmp_path / "original").read_bytes(), "in.parquet"))
    assert output_table.drop_columns(PREDICTION_COLUMNS).equals(table)
    assert output_table["prediction"].to_pylist() == ["10"]


@pytest.mark.parametrize(
    ("content", "input_name", "output_name", "message"),
    [
        ("ten ten\n", "in.txt", "in.txt", "Write to another file"),
        ('{"text": ["ten ten"], "id": [1]}', "in.json", "in.json", "Write to another file"),
        ("text\nten ten\n", "in.csv", "out.xls", "must end in one of"),
        ("text\nten ten\n", "in.csv", "out.parquet", "only from Parquet"),
        (f"text,note\nten ten,{'a' * 40_000}\n", "in.csv", "out.xlsx", "Row 2 has a cell of over 32,767"),
    ],
    ids=["plain text", "json by columns", "unknown suffix", "parquet from csv", "long cell"],
)
def test_predict_file_rejects_lossy_output(run_prediction, tmp_path, content, input_name, output_name, message):
    with pytest.raises(InvalidInput, match=message):
        run_prediction(content, input_name, output_name)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {input_name: content}


def test_predict_file_defaults_to_training_columns_and_format(run_prediction):
    overrides = {"columns": {"text": 1, "target": 0}, "format": {"header": False}}
    output_path = run_prediction("two two,ten ten\nten ten,two two\n", "in.csv", "out.csv", model_overrides=overrides)
    assert [row[2] for row in read_csv(output_path)] == ["prediction", "10", "<b>2</b>|"]


def test_predict_file_does_not_use_target_column_as_input(run_prediction):
    overrides = {"columns": {"text": "text", "target": "label"}}
    with pytest.raises(InvalidInput, match="Choose with --column"):
        run_prediction("label\nzebra\n", "in.csv", "out.csv", model_overrides=overrides)


def test_predict_reports_rows_below_min_score(service, run_prediction, capsys):
    rows = read_csv(run_prediction("text\nten two\nfruit stripes\n", "in.csv", "out.csv", min_score=1))
    assert [(row[1], row[3]) for row in rows[1:]] == [("", "no prediction reaches min_score")] * 2
    assert "2 rows have no prediction" in capsys.readouterr().err
    stdout = run_predict_command(service, "pets", "ten two", "--set", "min_score=1")
    assert stdout.endswith("\tno prediction reaches min_score\n")


def test_summarize_entry_adds_note_for_unreadable_input():
    entry = {"label": None, "score": 0.99, "truncated": False, "unreadable": True}
    assert summarize_entry(entry, None) == ("", 0.99, ["the base model cannot read most of the input"], True)
