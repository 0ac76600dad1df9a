"""Tests for the file readers: format and encoding detection, malformed rows, and limits."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.data.examples import clean_text
from finetune.data.readers.header_detection import build_table
from finetune.data.statistics import describe_excess_skips
from finetune.data.table import Record
from finetune.errors import InvalidInput
from finetune.schemas.jobs import FileFormat
from tests.support.data_files import build_csv, build_parquet, build_workbook, get_text_target_pairs, replace_in_zip

PAIRS = [
    ("The café was cheap, quick; and clean.", "NA"),
    ('She said "never again" and left.', "None"),
    ("First line\nsecond line of a review.", "007"),
    ("Très bon, à bientôt.", "7"),
    ("It broke on the first day.", "NA"),
    ("Nothing to add, really.", "None"),
]
CSV_CONTENT = build_csv([("text", "label"), *PAIRS])
JSON_LINES = "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in PAIRS)
RECORDS = [{"text": text, "label": label} for text, label in PAIRS]
WORKBOOK = build_workbook(
    Reviews=[("text", "label"), *((text, 7.0 if label == "7" else label) for text, label in PAIRS)]
)
FORMAT_CASES = {
    "excel": WORKBOOK,
    "excel with incorrect dimensions": replace_in_zip(WORKBOOK, b'ref="A1:B7"', b'ref="A1:A1"'),
    "excel with escaped carriage returns": replace_in_zip(WORKBOOK, b"line\nsecond", b"line_x000D_\nsecond"),
    "excel with notes and a title": build_workbook(
        Notes=[["Read me"]], Data=[["March"], [], ("Text", "Label"), *PAIRS]
    ),
    "parquet": build_parquet(RECORDS),
    "json": json.dumps(RECORDS),
    "json, indented, in utf-16": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-16"),
    "json under a key": json.dumps({"version": 2, "classes": ["a"], "data": RECORDS}),
    "json by columns": json.dumps(
        {key: {str(index): record[key] for index, record in enumerate(RECORDS)} for key in RECORDS[0]}
    ),
    "sep directive": "sep=;\n" + build_csv([("text", "label"), *PAIRS], delimiter=";"),
    "title with a comma": "Reviews, March 2024\n" + CSV_CONTENT,
    "csv": CSV_CONTENT,
    **{encoding: CSV_CONTENT.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")},
    "semicolons": build_csv([("text", "label"), *PAIRS], delimiter=";"),
    "tabs": build_csv([("text", "label"), *PAIRS], delimiter="\t"),
    "crlf": CSV_CONTENT.replace("\n", "\r\n"),
    "bare cr": CSV_CONTENT.replace("\n", "\r"),
    "title": "Reviews for March\n\n" + CSV_CONTENT,
    "padded title": "Reviews for March,\n,\n" + CSV_CONTENT,
    "no header": build_csv(PAIRS),
    "no header, label first": build_csv([pair[::-1] for pair in PAIRS]),
    "empty rows and columns": build_csv([(*row, "", "") for row in [("text", "label"), ("", ""), *PAIRS]]) + "\n\n",
    "uppercase and padded header": build_csv([(" TEXT ", "Label "), *PAIRS]),
    "unknown column names": build_csv([("Customer note", "Bucket"), *PAIRS]),
    "index column": build_csv([("", "text", "label"), *((index, *pair) for index, pair in enumerate(PAIRS))]),
    "json lines": JSON_LINES,
    "json lines with a bom": JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
}


@pytest.mark.parametrize("content", FORMAT_CASES.values(), ids=FORMAT_CASES)
def test_readers_yield_same_examples_for_every_format(read_dataset, content):
    dataset = read_dataset(content, task="classification")
    assert get_text_target_pairs(dataset) == PAIRS
    assert dataset.report.labels == {"007": 1, "7": 1, "NA": 2, "None": 2}


CELL_STRATEGY = st.text(
    st.characters(exclude_categories=["Cs", "Cc"], include_characters='\n\t,;"'), max_size=30
).filter(clean_text)


@given(
    st.lists(st.tuples(CELL_STRATEGY, CELL_STRATEGY), min_size=1, max_size=8),
    st.sampled_from([*",;", "jsonl", "json", "parquet"]),
)
def test_readers_round_trip_arbitrary_cells(read_dataset, rows, layout):
    records = [{"text": text, "target": target} for text, target in rows]
    content = {
        "jsonl": "\n".join(json.dumps(record, ensure_ascii=False) for record in records),
        "json": json.dumps(records),
        "parquet": build_parquet(records),
    }.get(layout) or build_csv([("text", "target"), *rows], delimiter=layout)
    dataset = read_dataset(content, task="summarization", file_format=FileFormat(encoding="utf-8"))
    assert get_text_target_pairs(dataset) == [(clean_text(text), clean_text(target)) for text, target in rows]


@given(st.sampled_from(list(FORMAT_CASES.values())), st.integers(0, 10**6), st.binary(max_size=8), st.integers(0, 40))
def test_readers_raise_only_invalid_input_for_corrupt_file(read_dataset, content, offset, inserted, removed_count):
    content = content.encode() if isinstance(content, str) else content
    offset %= len(content)
    try:
        read_dataset(content[:offset] + inserted + content[offset + removed_count :])
    except InvalidInput as error:
        assert str(error).endswith((".", "?"))


MALFORMED_LINES = {
    "data.csv": ['"stray" quote,a', "too,many,cells", "no label,", ",a", "text,label", "failed lookup,#N/A"],
    "data.jsonl": ["{broken", "7", '{"text": "no label"}', '{"text": ["a list"], "label": "a"}'],
}


@given(st.sampled_from(list(MALFORMED_LINES)), st.data())
def test_readers_skip_only_malformed_rows(read_dataset, name, data):
    malformed_lines = data.draw(st.lists(st.none() | st.sampled_from(MALFORMED_LINES[name]), max_size=12))
    is_csv = name == "data.csv"
    file_lines = ["text,label"] if is_csv else []
    expected_examples = []
    expected_skipped = []
    for malformed_line in [None, *malformed_lines]:
        line = len(file_lines) + 1
        text = f"row {line}"
        file_lines.append(malformed_line or (f"{text},a" if is_csv else json.dumps({"text": text, "label": "a"})))
        if malformed_line:
            expected_skipped.append(line)
        else:
            expected_examples.append((line, text, "a"))
    dataset = read_dataset("\n".join(file_lines), name, task="classification")
    assert [
        (example.line, example.input.text, example.target) for example in dataset.iter_examples()
    ] == expected_examples
    assert [row.line for row in dataset.report.skipped] == expected_skipped
    assert dataset.report.rows.read == len(malformed_lines) + 1


def test_read_delimited_reports_line_and_reason_of_skipped_rows(read_dataset):
    report = read_dataset('text,label\n"two\nlines",a\nno label,\nspills, over,b\ntext,label\nfine,b\n').report
    assert (report.rows.read, report.rows.used, report.rows.skipped) == (5, 2, 3)
    assert [(row.line, row.reason[:16]) for row in report.skipped] == [
        (4, "'label' is empty"),
        (5, "the row has more"),
        (6, "the row repeats "),
    ]
    assert "3 of 5 rows" in describe_excess_skips(report)


def test_read_delimited_keeps_literal_quotes_in_tsv(read_dataset):
    rows = [('"Great, he said', "pos"), ("a 5 inch screen", "neg"), ('it is 12"', "pos")]
    assert (
        get_text_target_pairs(
            read_dataset("text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows), "data.tsv")
        )
        == rows
    )


def test_read_json_preserves_number_text_and_reports_malformed_lines(read_dataset):
    labels = ["1", '"1"', "1.0", "true", "null", "[1]", '"\\ud800"']
    lines = [f'{{"text": "a\u2028b", "label": {label}}}' for label in labels] + ["{broken"]
    report = read_dataset("\n".join(lines), task="classification").report
    assert report.labels == {"1": 2, "1.0": 1, "true": 1}
    assert [row.line for row in report.skipped] == [5, 6, 7, 8]


POLISH = ["Przesyłka nie dotarła, proszę o zwrot pieniędzy", "Zamówiłem dwie książki i dostałem tylko jedną"]
RUSSIAN = ["Посылка так и не пришла, верните деньги", "Я заказал две книги, а получил только одну"]
LEGACY_TEXTS = {
    "cp1250": POLISH,
    "iso8859-2": POLISH,
    "cp1251": RUSSIAN,
    "koi8-r": RUSSIAN,
    "cp1252": ["It’s a naïve “fix” for £5", "The piñata was à la carte"],
    "cp1253": ["Το δέμα δεν έφτασε ποτέ", "Παρήγγειλα δύο βιβλία και πήρα μόνο ένα"],
    "cp1254": ["Siparişim hâlâ gelmedi, lütfen paramı iade edin", "Kargo çok yavaştı ve ürün kırık çıktı"],
    "big5": ["房間很乾淨，早餐也很豐富，下次還會再來。", "我的包裹到現在還沒有收到。"],
    "euc-jp": ["注文した商品がまだ届いていません。", "返金をお願いできますか。"],
    "utf-16-le": ["Plain words", *POLISH],
    "utf-16-be": ["Plain words", *RUSSIAN],
}


@pytest.mark.parametrize(("encoding", "texts"), LEGACY_TEXTS.items(), ids=LEGACY_TEXTS)
def test_text_file_detects_encoding(read_dataset, encoding, texts):
    rows = [(text, "a") for text in texts]
    assert get_text_target_pairs(read_dataset(build_csv([("text", "label"), *rows]).encode(encoding))) == rows


@pytest.mark.parametrize("index", [0, 700, 2000])
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_text_file_reports_line_of_invalid_utf8(read_dataset, index, line_end):
    rows = [f"café {number},a".encode() for number in range(2000)]
    rows.insert(index, "naïve,b".encode("cp1252"))
    with pytest.raises(InvalidInput, match=f"as utf-8: line {index + 2} has the byte 0xEF"):
        read_dataset(line_end.join([b"text,label", *rows]))


def test_text_file_rejects_uncertain_encoding_and_names_best_guess(read_dataset):
    with pytest.raises(InvalidInput, match=r"probably \S+. Set format.encoding"):
        read_dataset("text,label\nMąka,a\n".encode("cp1250"))


def test_text_file_detects_encoding_from_end_of_large_file(read_dataset):
    rows = [("plain words " * 1000, "a")] * 100 + [("房间很干净，早餐也很丰富，下次还会再来。", "好评")] * 3
    assert get_text_target_pairs(read_dataset(build_csv([("text", "label"), *rows]).encode("gb18030")))[-1] == rows[-1]


def test_open_table_detects_text_layout_from_whole_file(open_dataset):
    long_lines = "".join(f"{'word ' * 4000}{number}\n" for number in range(60))
    assert open_dataset(long_lines + "\nLast\nparagraph.\n", name="a.txt").report.rows.used == 2
    comments = "# sentence\n" * 300
    assert open_dataset(comments + "Ada B-PER\nleft O\n\n" * 700).task == "token_classification"


def test_read_parquet_decodes_class_labels_in_list_features(read_dataset):
    label = {"_type": "ClassLabel", "names": ["PER", "LOC"]}
    text = {"_type": "Value", "dtype": "string"}
    features = {"text": text, "aliases": [text], "label": label, "topics": [label], "spans": [{"label": label}]}
    row = {"text": "Ada", "aliases": ["A"], "label": 1, "topics": [1, 0], "spans": [{"start": 0, "end": 3, "label": 0}]}
    table = pa.Table.from_pylist([row], metadata={"huggingface": json.dumps({"info": {"features": features}})})
    buffer = io.BytesIO()
    pq.write_table(table, buffer)
    for target, expected in {"label": "LOC", "topics": ["LOC", "PER"], "spans": [(0, 3, "PER")]}.items():
        assert get_text_target_pairs(read_dataset(buffer.getvalue(), target=target)) == [("Ada", expected)]


def test_read_excel_rejects_excessive_compression_ratio(read_dataset):
    with pytest.raises(InvalidInput, match=r"compression ratio of .* exceeds the limit"):
        read_dataset(replace_in_zip(WORKBOOK, b"<sheetData>", b"<sheetData>" + b" " * (70 << 20)))


def test_read_excel_requires_sheet_if_ambiguous(read_dataset):
    workbook = build_workbook(March=[("text", "label"), *PAIRS[:3]], April=[("text", "label"), *PAIRS[3:]])
    with pytest.raises(InvalidInput, match=r"\['March', 'April'\]. Set format.sheet"):
        read_dataset(workbook)
    dataset = read_dataset(workbook, file_format=FileFormat(sheet="april"))
    assert (get_text_target_pairs(dataset), dataset.report.format.sheet) == (PAIRS[3:], "April")


def test_build_table_does_not_copy_rows_per_column():
    class CountingCells(list):
        copied_count = 0

        def __getitem__(self, index):
            result = super().__getitem__(index)
            CountingCells.copied_count += len(result) if isinstance(index, slice) else 1
            return result

    rows = [Record(line, CountingCells(f"name {line} {index}" for index in range(500))) for line in range(10)]
    table = build_table("wide.csv", rows.__iter__, FileFormat(), None, set(), "delimited")
    assert table.columns == list(rows[0].cells)
    assert CountingCells.copied_count < 3 * 500 * 10


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (bytes(range(256)), {}, "not a text file"),
        (b"PK\x03\x04" + bytes(range(256)), {}, "not a readable .xlsx"),
        (" \n", {}, "is empty"),
        ("text,label\n", {"task": "classification"}, "no rows"),
        ('text,label\nfine,a\n"open,b\nlost,a\n', {}, "quote mark on line 3"),
        (CSV_CONTENT, {"text": "body"}, r"no column 'body'. Its columns are \['text', 'label'\]"),
        ("text,label,category\nhello,a,b\n", {}, r"Several columns .* \['label', 'category'\]"),
        ('text,score\na b c,"8,20"\nd e f,"3,5"\n', {}, "two labels or a number. Set task"),
        ("text,score,team\na b c,0.5,x\nd e f,0.7,y\ng h i,0.2,x\n", {}, r"\['score', 'team'\]. Set columns.target"),
        ("text;price\na b c;1,250\nd e f;900\n", {"task": "regression"}, "Set format.decimal"),
        ('{"train": [{"text": "a"}], "test": [{"text": "b"}]}', {}, r"\['train', 'test'\]. Set format.key"),
        ("[" * 100_000, {"name": "a.json"}, "nested over 32"),
        ('[{"text": "a", "label": "b"}, {"text": ', {}, "neither JSON nor JSON Lines"),
        (b"\xd0\xcf\x11\xe0 and so on", {}, "Save it as .xlsx"),
        (b"PAR1\x15 and so on", {}, "corrupt Parquet"),
        (CSV_CONTENT.encode("cp1252"), {"file_format": FileFormat(encoding="utf-8")}, "cannot be read as utf-8"),
        (CSV_CONTENT, {"file_format": FileFormat(encoding="hex")}, "cannot be read as hex"),
        (CSV_CONTENT, {"validation": "text,label\nnew one,novel\n"}, r"\['novel'\] are only in the validation file"),
    ],
)
def test_dataset_error_names_cause_for_invalid_file(read_dataset, content, options, message):
    with pytest.raises(InvalidInput, match=message):
        read_dataset(content, **options)
