"""Deduplication of uploaded files."""

import io
from concurrent.futures import ThreadPoolExecutor

from finetune.store.storage import Storage
from finetune.store.uploads import add_file


def test_add_file_deduplicates_concurrent_uploads_unless_original_is_corrupt(tmp_path):
    storage = Storage(tmp_path)
    storage.run_migrations()

    def upload_file(_=None):
        return storage.files_directory / add_file(storage, io.BytesIO(b"content"), "a.csv", "fine-tune").id

    with ThreadPoolExecutor(4) as pool:
        paths = list(pool.map(upload_file, range(8)))
    assert len(set(paths)) == 8
    assert len({path.stat().st_ino for path in paths}) == 1
    paths[0].write_bytes(b"damaged")
    assert upload_file().read_bytes() == b"content"
    assert list(storage.work_directory.iterdir()) == []
    storage.engine.dispose()
