"""Builders for data files in each supported format, and sample data that several test modules use."""

import csv
import io
import json
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq


def build_csv(rows, **options):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n"} | options).writerows(rows)
    return buffer.getvalue()


def build_json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def build_workbook(**sheets):
    """Return an .xlsx file with a sheet of rows for each keyword argument."""
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def replace_in_zip(content, old, new):
    """Return the zip archive `content` with the bytes `old` replaced by `new` in every member."""
    source = zipfile.ZipFile(io.BytesIO(content))
    buffer = io.BytesIO()
    assert any(old in source.read(name) for name in source.namelist())
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in source.namelist():
            archive.writestr(name, source.read(name).replace(old, new))
    return buffer.getvalue()


def build_parquet(records):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), buffer)
    return buffer.getvalue()


def make_texts(count, template="where is my order number {}"):
    return [template.format(number) for number in range(count)]


def label_texts(texts, labels):
    """Return (text, label) pairs, cycling through `labels`."""
    return [(text, labels[index % len(labels)]) for index, text in enumerate(texts)]


def get_text_target_pairs(dataset):
    return [(example.input.text, example.target) for example in dataset.iter_examples()]


ORDER_TEXTS = make_texts(1200)
PARCEL_TEXTS = make_texts(30, "you have not sent parcel {}")
NER_TEXT = "Ada King left Leeds"
NER_SPANS = [(0, 8, "PER"), (14, 19, "LOC")]
NER_EXPECTED = ("token_classification", NER_TEXT, NER_SPANS)
NER_TAGS = ["B-PER", "I-PER", "O", "B-LOC"]
NER_ENTITIES = [{"start": start, "end": end, "label": label} for start, end, label in NER_SPANS]
LABEL_SETS = [["bill", "card"], ["card"], ["bill", "loan"], [], ["card", "loan"], ["loan"], ["bill"]] * 2
QA_INPUT = {"question": "Where?", "context": "Money went to one town, then one more."}
SQUAD_QUESTION = {"question": "Where?", "answers": [{"text": "one", "answer_start": 29}]}
SQUAD_DOCUMENT = {"data": [{"paragraphs": [{"context": QA_INPUT["context"], "qas": [SQUAD_QUESTION]}]}]}
CHAT_MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
# Each case is (file content, task, first input, first target).
TASK_CASES = {
    "conll": ("-DOCSTART- O\n\nAda NNP B-PER\nKing NNP I-PER\nleft VBD O\nLeeds NNP B-LOC\n", *NER_EXPECTED),
    "conll in bioes": ("Ada\tB-PER\r\nKing\tE-PER\r\nleft\tO\r\nLeeds\tS-LOC\r\n\t\r\n", *NER_EXPECTED),
    "tokens and tags": (build_json_lines({"tokens": NER_TEXT.split(), "ner_tags": NER_TAGS}), *NER_EXPECTED),
    "spans": (build_json_lines({"text": NER_TEXT, "entities": NER_ENTITIES}), *NER_EXPECTED),
    "spans as lists": (build_json_lines({"text": NER_TEXT, "label": NER_SPANS}), *NER_EXPECTED),
    "label lists": (
        build_json_lines(*({"text": "t", "labels": labels} for labels in LABEL_SETS)),
        "multilabel",
        "t",
        LABEL_SETS[0],
    ),
    "joined labels": (
        build_csv([("text", "tags"), *(("t", "; ".join(labels)) for labels in LABEL_SETS)]),
        "multilabel",
        "t",
        LABEL_SETS[0],
    ),
    "labels from pandas": (
        build_csv([("text", "labels"), *(("t", labels) for labels in LABEL_SETS)]),
        "multilabel",
        "t",
        LABEL_SETS[0],
    ),
    "one column per label": (
        "text,bill,card,loan\nt u,1,1,0\nv w,0,1,0\nx y,0,0,1\n",
        "multilabel",
        "t u",
        LABEL_SETS[0],
    ),
    "labels with commas": (
        'text,label\nt,"Bills, late"\nu,Cards\nv,Cards\nw,Cards\n',
        "classification",
        "t",
        "Bills, late",
    ),
    "scores": ("text,score\na b c,0.5\nd e f,0.7\n", "regression", "a b c", 0.5),
    "integer ratings": ("text,rating\n" + "a b c,5\nd e f,1\n" * 3, "classification", "a b c", "5"),
    "label and score columns": ("text,label,score\na b c,x,0.5\nd e f,y,0.7\n", "classification", "a b c", "x"),
    "pairs with no header": (
        "A cat sits.,A cat rests.,4.5\nIt rains.,Men run.,0.2\nWe eat.,We dine.,4.8\n",
        "regression",
        "A cat sits.",
        4.5,
    ),
    "answers": (build_json_lines(QA_INPUT | {"answer": "one"}), "question_answering", "Where?", (14, 17, "")),
    "squad": (json.dumps(SQUAD_DOCUMENT), "question_answering", "Where?", (29, 32, "")),
    "languages": ("en,de\nGood day.,Guten Tag.\nThank you.,Danke sehr.\n", "translation", "Good day.", "Guten Tag."),
    "instructions": (
        build_json_lines({"instruction": "Greet", "input": "Ada", "output": "Hi"}),
        "generation",
        "instruction: Greet\ninput: Ada",
        "Hi",
    ),
    "subject and body": (
        "subject,body,label\nLate,It is late.,a\n",
        "classification",
        "subject: Late\nbody: It is late.",
        "a",
    ),
    "chat": (build_json_lines({"messages": CHAT_MESSAGES}), "generation", "Hi", "Hello"),
}
