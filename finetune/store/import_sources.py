"""Retrieval of the files of an imported model from an uploaded zip, FINETUNE_MODEL_DIR or the Hub."""

import hashlib
import shutil
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from finetune.errors import InvalidInput
from finetune.schemas.jobs import BaseModelRef
from finetune.schemas.manifest import MANIFEST_FILE
from finetune.schemas.registry import ImportRequest
from finetune.store.base_files import METADATA_FILES, WEIGHT_FILES, filter_names
from finetune.store.base_models import BaseModelStore
from finetune.store.database import get_row
from finetune.store.hub import download_files
from finetune.store.storage import Storage
from finetune.store.tables import File

_ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]
_ALLOWED_FILES = [*METADATA_FILES, *WEIGHT_FILES, *_ADAPTER_FILES, MANIFEST_FILE]
_MAX_COMPRESSION_RATIO = 10  # zip bomb limit; weights are nearly incompressible


def _extract_zip(storage: Storage, file_id: str, output_directory: Path) -> BaseModelRef:
    with storage.open_session() as session:
        file = get_row(session, File, file_id, "file")
    try:
        with zipfile.ZipFile(storage.files_directory / file.id) as archive:
            # Of members with the same basename, the shallowest is used. Only allowed basenames become paths.
            deepest_first = sorted(archive.infolist(), key=lambda member: -member.filename.count("/"))
            members = {PurePosixPath(member.filename).name: member for member in deepest_first}
            names = filter_names(list(members), _ALLOWED_FILES)
            uncompressed_bytes = sum(members[name].file_size for name in names)
            if uncompressed_bytes > _MAX_COMPRESSION_RATIO * file.bytes + (64 << 20):
                raise InvalidInput(f"{file.filename} unpacks to over {_MAX_COMPRESSION_RATIO} times its size.", "file")
            for name in names:
                with archive.open(members[name]) as source, (output_directory / name).open("wb") as destination:
                    shutil.copyfileobj(source, destination)
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise InvalidInput(f"{file.filename} is not a readable zip ({error}).", "file") from error
    return BaseModelRef(id=file.filename, revision=file.sha256[:40], on_hub=False)


def fetch_source(
    storage: Storage, base_models: BaseModelStore, request: ImportRequest, output_directory: Path
) -> BaseModelRef:
    """Copy the model's files into the new `output_directory`, and return a reference to their origin."""
    output_directory.mkdir()
    if request.source is None:
        origin = _extract_zip(storage, request.file or "", output_directory)
    elif local_directory := base_models.find_local_directory(request.source):
        digest = hashlib.sha256()
        for name in filter_names([path.name for path in local_directory.iterdir()], _ALLOWED_FILES):
            with shutil.copyfile(local_directory / name, output_directory / name).open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
        origin = BaseModelRef(id=request.source, revision=digest.hexdigest()[:40], on_hub=False)
    else:
        origin, sizes = base_models.resolve_on_hub(request.source, request.revision)
        download_files(origin, filter_names(sizes, _ALLOWED_FILES), output_directory)
    names = [path.name for path in output_directory.iterdir()]
    if "adapter_config.json" in names:
        required_patterns = [["adapter_model.safetensors"]]
    else:
        required_patterns = [["config.json"], WEIGHT_FILES]
    if not all(filter_names(names, patterns) for patterns in required_patterns):
        expected_files = "adapter_config.json and adapter_model.safetensors, or config.json and model.safetensors"
        raise InvalidInput(f"{origin.id} needs {expected_files}. Other weight formats can execute code.", "source")
    return origin
