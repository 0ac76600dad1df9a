"""Tests for compressed files, zip archives and Arrow files."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import pyarrow as pa
import pytest

from finetune.data.readers import compression, unpack_file
from finetune.errors import InvalidInput
from finetune.schemas.jobs import FileFormat
from tests.support.data_files import build_csv, build_workbook, get_text_target_pairs

ROWS = [("Zoë's parcel is late", "post"), ("I want my money back", "refund")]
CSV = build_csv([("text", "label"), *ROWS]).encode()


def build_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_arrow(rows, open_writer=pa.ipc.new_stream):
    """Return an Arrow file with the class names in its metadata, as `datasets` saves them."""
    names = ["post", "refund"]
    features = '{"info": {"features": {"label": {"_type": "ClassLabel", "names": ["post", "refund"]}}}}'
    columns = {"text": [text for text, _ in rows], "label": [names.index(label) for _, label in rows]}
    table = pa.table(columns, metadata={"huggingface": features})
    buffer = io.BytesIO()
    with open_writer(buffer, table.schema) as writer:
        writer.write_table(table)
    return buffer.getvalue()


def build_tar():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("empty.csv"))
    return buffer.getvalue()


CONTAINER_CASES = {
    "gzip": gzip.compress(CSV),
    "bzip2": bz2.compress(CSV),
    "xz": lzma.compress(CSV),
    "zip": build_zip({"export/a.csv": CSV, "__MACOSX/export/._a.csv": b"\0", "README.md": "About"}),
    "workbook in a zip": build_zip({"a.xlsx": build_workbook(Data=[("text", "label"), *ROWS])}),
    "class directories": build_zip(
        {f"mail/{label}/1.txt": text for text, label in ROWS} | {"mail/.DS_Store": b"\0", "mail/notes.txt": "About"}
    ),
    "Arrow stream": build_arrow(ROWS),
    "Arrow file": build_arrow(ROWS, pa.ipc.new_file),
    "saved dataset": build_zip(
        {f"data-0000{index}-of-00002.arrow": build_arrow([row]) for index, row in enumerate(ROWS)}
        | {"state.json": "{}"}
    ),
}


@pytest.mark.parametrize("content", CONTAINER_CASES.values(), ids=CONTAINER_CASES)
def test_dataset_reads_container(read_dataset, content):
    dataset = read_dataset(content, "data")
    assert get_text_target_pairs(dataset) == ROWS
    assert get_text_target_pairs(read_dataset(content, "data", file_format=dataset.report.format)) == ROWS


@pytest.mark.parametrize(
    ("members", "candidates"),
    [
        ({"test.csv": CSV, "train.csv": CSV}, ["test.csv", "train.csv"]),
        ({f"{split}/{label}/1.txt": text for text, label in ROWS for split in ("test", "train")}, ["test", "train"]),
    ],
)
def test_dataset_error_lists_members_that_can_be_set(read_dataset, members, candidates):
    with pytest.raises(InvalidInput) as error:
        read_dataset(build_zip(members))
    assert f"{candidates}. Set format.member" in str(error.value)
    for member in candidates:
        assert get_text_target_pairs(read_dataset(build_zip(members), file_format=FileFormat(member=member))) == ROWS


INVALID_CASES = {
    "gzip ratio": (gzip.compress(b"a" * (2 << 20)), "compression ratio"),
    "zip ratio": (build_zip({"a.csv": b"a" * (2 << 20)}), "compression ratio"),
    "truncated gzip": (gzip.compress(CSV)[:-12], "corrupt or encrypted"),
    "truncated Arrow": (build_arrow(ROWS)[:-30], "corrupt Arrow"),
    "no data": (build_zip({"README": "About"}), "no data file"),
    "tar": (build_tar(), "a tar archive"),
}


@pytest.mark.parametrize(("content", "message"), INVALID_CASES.values(), ids=INVALID_CASES)
def test_dataset_error_names_cause_for_invalid_container(read_dataset, monkeypatch, content, message):
    monkeypatch.setattr(compression, "_MIN_RATIO_CHECK_BYTES", 1 << 20)
    with pytest.raises(InvalidInput, match=message):
        read_dataset(content)


@pytest.mark.parametrize("open_writer", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("is_dictionary", [False, True])
def test_arrow_size_is_checked_before_decompression(read_dataset, monkeypatch, open_writer, is_dictionary):
    def build_file(text):
        texts = pa.array([text, "other"])
        table = pa.table({"text": texts.dictionary_encode() if is_dictionary else texts, "label": ["a", "b"]})
        buffer = io.BytesIO()
        with open_writer(buffer, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_table(table)
        return buffer.getvalue()

    monkeypatch.setattr(compression, "_MIN_RATIO_CHECK_BYTES", 1 << 20)
    assert get_text_target_pairs(read_dataset(build_file("short"))) == [("short", "a"), ("other", "b")]
    # With a corrupt Zstandard signature, decompression would raise a different error.
    content = build_file("a" * (2 << 20)).replace(b"\x28\xb5\x2f\xfd", b"\0\0\0\0")
    with pytest.raises(InvalidInput, match="compression ratio"):
        read_dataset(content)


@pytest.mark.parametrize("content", [CSV, gzip.compress(CSV), build_zip({"a": CSV})], ids=["plain", "gzip", "zip"])
def test_unpack_file_returns_content_and_its_size(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    source = unpack_file(tmp_path / "file", "file")
    with source.open("rb") as stream:
        assert (stream.read(), compression.get_size(source)) == (CSV, len(CSV))
